"""Every use of PyTorch's private interface. tests/test_torch_private.py pins each one."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack, unpack


def in_backward() -> bool:
    """Whether autograd is running on this thread, as it is while a checkpoint recomputes."""
    return backward_id() != -1


def backward_id() -> int:
    """A number for each backward pass."""
    return torch._C._current_graph_task_id()


def after_backward(callback: Callable[[], Any]) -> None:
    """Runs `callback` at the end of the backward pass that is running."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def saved_tensor_hooks() -> Hooks | None:
    """The innermost ones."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def in_custom_function() -> bool:
    """Whether an autograd function's forward is running, as in a reentrant checkpoint."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_function_transform() -> bool:
    """Whether `torch.func` or forward-mode differentiation is active."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is true under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """None unless it is ordinary memory. No `TorchFunctionMode` sees the question."""
    with torch._C.DisableTorchFunction():
        is_plain = torch._C._has_storage(tensor) and not tensor.is_nested
        return tensor.untyped_storage() if is_plain and not is_wrapper(tensor) else None


def is_wrapper(tensor: Tensor) -> bool:
    """Whether `torch.func` or a vectorized Jacobian made it, to stand for other tensors."""
    functorch = torch._C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def is_parameter(tensor: Tensor) -> bool:
    """Or a view of one, which is what FullyShardedDataParallel gives a module."""
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def function_modes() -> list[Any]:
    """This thread's `TorchFunctionMode`s, outermost first."""
    count = torch._C._len_torch_function_stack()
    return [torch._C._get_function_stack_at(index) for index in range(count)] if count else []


def set_function_modes(modes: Sequence[Any]) -> None:
    for _ in range(torch._C._len_torch_function_stack()):
        torch._C._pop_torch_function_stack()
    for mode in modes:
        torch._C._push_on_torch_function_stack(mode)


def is_mutating_extension(function: Any) -> bool:
    """Whether it is a `torch.ops` op that is not PyTorch's own and says that it writes."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        return any(is_mutating_extension(getattr(function, name)) for name in function.overloads())
    is_op = isinstance(function, torch._ops.OpOverload)
    return is_op and function.namespace != "aten" and function._schema.is_mutable


def saved_tensor_hooks_allowed() -> bool:
    return bool(torch._C._autograd._saved_tensors_hooks_is_enabled())  # type: ignore[attr-defined]


def version(tensor: Tensor) -> int:
    """How often the tensor was modified in place."""
    return tensor._version


def data_dependent_size(fake: Tensor) -> "int | torch.SymInt":
    """A size that only the real op knows, for a fake op's result. 0 where there are no symbols.

    The public `new_dynamic_size` breaks the graph unless the user asked for `fullgraph=True`.
    """
    shape_env = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    if shape_env is None:
        return 0
    size: torch.SymInt = shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def never_compiled(function: Function) -> Function:
    """`torch.compiler.disable`, but it imports the compiler at the first call, not right now."""
    return cast(Function, _disable_dynamo(function))


def replace_module_call(call: Callable[..., Any]) -> Any:
    """Makes every module's `__call__` run `call`, and returns what it ran before."""
    before = nn.Module._call_impl
    nn.Module._call_impl = call  # type: ignore[method-assign]
    return before


def is_replica(module: object) -> bool:
    """Whether a DataParallel made this module."""
    return getattr(module, "_is_replica", False)


def in_data_parallel_thread() -> bool:
    """Whether `nn.DataParallel` started this thread, for a function that has no module to ask."""
    target = getattr(threading.current_thread(), "_target", None)
    return getattr(target, "__module__", None) == "torch.nn.parallel.parallel_apply"


def is_compiled(module: nn.Module) -> bool:
    """Whether `module` calls compiled code, which stays bound to it in any shallow copy."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def replica_of(root: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """A shallow copy of the tree, with `tensors[id(t)]` for each parameter and buffer `t`."""
    copies = {id(module): module._replicate_for_data_parallel() for module in root.modules()}
    for module in root.modules():
        for table, new in (("_modules", copies), ("_parameters", tensors), ("_buffers", tensors)):
            entries = getattr(module, table).items()
            swapped = {name: None if old is None else new[id(old)] for name, old in entries}
            vars(copies[id(module)])[table] = swapped
    return cast(nn.Module, copies[id(root)])
