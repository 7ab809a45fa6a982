"""Wraps the private parts of PyTorch that abnkit uses. tests/test_torch_private.py checks each."""

import threading
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, TypeVar, cast

import torch
from torch import _C, Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._device import DeviceContext

Function = TypeVar("Function", bound=Callable[..., Any])
Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]  # pack, unpack
BatchNorm = _BatchNorm


def in_backward() -> bool:
    """Returns whether backward is running on this thread, as while a checkpoint recomputes."""
    return backward_id() != -1


def running_node() -> Any:
    """Returns the autograd node whose backward is running on this thread."""
    return _C._current_autograd_node()


# Every call of a layer uses these, so they are aliases, which add no Python call.
saved_tensor_hooks: Callable[[], Hooks | None]  # the innermost ones
saved_tensor_hooks = partial(_C._autograd._top_saved_tensors_default_hooks, True)
backward_id = _C._current_graph_task_id  # a number for each backward pass, or -1 outside any
count_function_modes = _C._len_torch_function_stack

version: Callable[[Tensor], int] = attrgetter("_version")  # how often it was modified in place


def in_custom_function() -> bool:
    """Returns whether an autograd function's forward is running, as in a reentrant checkpoint."""
    return not _C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def in_function_transform() -> bool:
    """Returns whether `torch.func` or forward-mode differentiation is active."""
    return _C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_ordinary_eager() -> bool:
    """Returns whether no tracer, transform, dispatch mode or checkpoint's recomputation is on."""
    return not (
        _C._len_torch_dispatch_stack()
        or _C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or _C._is_tracing()
        or torch.compiler._is_exporting_flag
        or _C._current_graph_task_id() != -1
        or not (_C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())
    )


def only_sets_device(modes: Sequence[Any]) -> bool:
    """Returns whether these modes all come from `torch.set_default_device` or `with device`."""
    return all(type(mode) is DeviceContext for mode in modes)


def is_exporting() -> bool:
    """Replaces `torch.compiler.is_exporting`, which torch 2.11 sets under `torch.compile` too."""
    return torch.compiler._is_exporting_flag


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def storage_of(tensor: Tensor) -> torch.UntypedStorage | None:
    """Returns the tensor's storage, or None if it has no ordinary memory.

    No `TorchFunctionMode` sees the call.
    """
    with _C.DisableTorchFunction():
        if not _C._has_storage(tensor) or tensor.is_nested or is_wrapper(tensor):
            return None
        return tensor.untyped_storage()


def is_wrapper(tensor: Tensor) -> bool:
    """Returns whether the tensor is a wrapper from `torch.func` or a vectorized Jacobian."""
    functorch = _C._functorch
    return functorch.is_functorch_wrapped_tensor(tensor) or functorch.is_legacy_batchedtensor(
        tensor
    )


def is_parameter(tensor: Tensor) -> bool:
    """Returns whether it is a parameter or a view of one, which is what FSDP gives a module."""
    return isinstance(tensor if tensor._base is None else tensor._base, nn.Parameter)


def function_modes() -> list[Any]:
    """Lists this thread's `TorchFunctionMode`s, outermost first."""
    return [*map(_C._get_function_stack_at, range(count_function_modes()))]


def has_own_dispatch(tensor: Tensor) -> bool:
    """Returns whether its class defines `__torch_dispatch__`, as DTensor and fake tensors do."""
    return _C._dispatch_keys(tensor).has(_C.DispatchKey.Python)


def data_dependent_size(fake: Tensor) -> "int | torch.SymInt":
    """Returns a symbolic size that only the real op knows, or 0 if there are no symbolic shapes.

    The public `new_dynamic_size` breaks the graph unless the user asked for `fullgraph=True`.
    """
    shape_env = getattr(getattr(fake, "fake_mode", None), "shape_env", None)
    if shape_env is None:
        return 0
    size: torch.SymInt = shape_env.create_unbacked_symint()
    torch._check(size >= 0)
    return size


def never_compiled(function: Function) -> Function:
    """Does what `torch.compiler.disable` does, but imports the compiler only at the first call."""
    return cast(Function, _disable_dynamo(function))


def replace_module_call(call: Callable[..., Any]) -> Any:
    """Makes every module's `__call__` run `call`, and returns what it ran before."""
    before = nn.Module._call_impl
    nn.Module._call_impl = call  # type: ignore[method-assign]
    return before


def is_replica(module: object) -> bool:
    """Returns whether a DataParallel made this module."""
    return "_is_replica" in getattr(module, "__dict__", ())


def is_managed_by_a_wrapper(module: nn.Module) -> bool:
    """Returns whether FSDP, or DDP's mixed precision, swaps the module's parameters."""
    is_cast = hasattr(module._parameters.get("weight"), "_mp_param")
    return is_cast or "_is_fsdp_managed_module" in vars(module)


def in_data_parallel_thread() -> bool:
    """Returns whether `nn.DataParallel` started this thread."""
    target = getattr(threading.current_thread(), "_target", None)
    return getattr(target, "__module__", None) == "torch.nn.parallel.parallel_apply"


def is_compiled(module: nn.Module) -> bool:
    """Returns whether `module` calls compiled code, which stays bound to it in a copy."""
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def replica_of(root: nn.Module, tensors: Mapping[int, Tensor]) -> nn.Module:
    """Returns a shallow copy of the model, with `tensors[id(t)]` for each parameter and buffer."""
    copies = {id(module): module._replicate_for_data_parallel() for module in root.modules()}
    for module in root.modules():
        for table, new in (("_modules", copies), ("_parameters", tensors), ("_buffers", tensors)):
            entries = getattr(module, table).items()
            swapped = {name: None if old is None else new[id(old)] for name, old in entries}
            vars(copies[id(module)])[table] = swapped
    return cast(nn.Module, copies[id(root)])


def buffers_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's dict of buffers. `torch.compile` could not trace an `attrgetter`."""
    return module._buffers
