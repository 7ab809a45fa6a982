"""Wraps the private parts of PyTorch that this package uses. test_private.py checks each one."""

import os
import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch.autograd.graph import _engine_run_backward
from torch.library import _scoped_library as scoped_library
from torch.nn.modules.batchnorm import _NormBase as BatchNormBase
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils._python_dispatch import _disable_current_modes as without_modes
from torch.utils._pytree import tree_leaves, tree_map

__all__ = ["BatchNormBase", "scoped_library", "tree_leaves", "tree_map", "without_modes"]

RUN_BACKWARD = _engine_run_backward.__code__
BACKWARD_NAME = _engine_run_backward.__name__  # `torch.autograd.backward` and `grad` call it.
APPLY = "_apply"  # Every cast or move of a module goes through this method.
BUFFERS = "_buffers"  # This attribute holds a module's own buffers.

current_node = torch._C._current_autograd_node
current_backward_pass = torch._C._current_graph_task_id
next_node_number = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
unobserved = torch._C._DisableTorchDispatch


class DispatchMode(TorchDispatchMode):
    """Sees every op below autograd and autocast. Use it with the compiler turned off."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # The wrapper that keeps the compiler out would add microseconds to every op.


class BackgroundMode(TorchDispatchMode):
    """A dispatch mode that hooks turn on and off, in place of a `with` block.

    Compiled code stays compiled under it.
    """

    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def start(self) -> None:
        """Turns the mode on, unless another is on, whose `__exit__` would pop this one."""
        if not torch._C._len_torch_dispatch_stack():
            torch._C._push_on_torch_dispatch_stack(self)

    def stop(self) -> bool:
        """Turns it off, and returns whether it was on. Any other modes stay on."""
        if not (modes := _get_current_dispatch_mode_stack()) or self not in modes:
            return False
        for mode in reversed([torch._C._pop_torch_dispatch_stack(None) for _ in modes]):
            if mode is not self:
                torch._C._push_on_torch_dispatch_stack(mode)
        return True


def _stop_background_modes() -> None:
    for mode in _get_current_dispatch_mode_stack():
        if isinstance(mode, BackgroundMode):
            mode.stop()


# The forked workers of a DataLoader would inherit the mode, and nothing would turn it off there.
os.register_at_fork(after_in_child=_stop_background_modes)


def node_number(node: Any) -> int:
    """Returns what `next_node_number` was on the node's thread, just before the node was made."""
    return int(node._sequence_nr())


def schema_of(op: Any) -> Any:
    """Returns the op's schema, or None for a higher-order op such as `torch.cond`."""
    return getattr(op, "_schema", None)


def is_composite(op: Any) -> bool:
    """Tells whether the op is made of others. A mode sees such an op only under inference_mode."""
    return bool(op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd))


def has_memory(tensor: torch.Tensor) -> bool:
    """Tells whether it has a storage. `torch.func`'s wrappers and autograd's zeros have none."""
    return torch._C._has_storage(tensor) and not tensor._is_zerotensor()


def run_op(op: Any, args: Any, kwargs: Any, calls_others: bool = True) -> Any:
    """Runs an op from inside a mode. Modes turn autocast off, so this restores it for inner ops."""
    if not calls_others:
        return op(*args, **kwargs)
    keys = (torch._C.DispatchKey.AutocastCPU, torch._C.DispatchKey.AutocastCUDA)
    with torch.overrides.enable_reentrant_dispatch():
        on = [key for key in keys if not torch._C._dispatch_tls_is_dispatch_key_excluded(key)]
    with ExitStack() as stack:
        for key in on:
            if not op.has_kernel_for_dispatch_key(key):
                stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
        return op(*args, **kwargs)


def autocast_ops(device: str) -> set[str]:
    """Returns PyTorch's own ops for which autocast on "CPU" or "CUDA" has a rule."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key(f"Autocast{device}")
    return {name.removeprefix("aten::") for name in names if name.startswith("aten::")}


def below_cpu_autocast() -> Any:
    """Turns autocast off in a block, without touching its cache of cast weights."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutocastCPU, True)


def compiled_original(module: torch.nn.Module) -> torch.nn.Module | None:
    """Returns the module that `torch.compile` was given, if it returned `module`."""
    return module._modules.get("_orig_mod")


def tensor_tables(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the dicts that hold a module's own parameters and buffers."""
    return module._parameters, module._buffers


def remove_forward_hooks(module: torch.nn.Module, keys: set[int]) -> None:
    """Removes hooks by their ids. A handle would not know the dicts of a copied module."""
    for name, hooks in vars(module).items():
        if name.startswith(("_forward_hooks", "_forward_pre_hooks")):
            for key in keys & hooks.keys():
                del hooks[key]


def call_in_progress(module: torch.nn.Module) -> tuple[Any, Any] | None:
    """Returns the arguments and keywords of the module's innermost running call."""
    frame: Any = sys._getframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_impl" and frame.f_locals.get("self") is module:
            return frame.f_locals["args"], frame.f_locals["kwargs"]
        frame = frame.f_back
    return None


def flattened(tensors: list[torch.Tensor]) -> torch.Tensor:
    """Joins tensors of one dtype and device into a new vector, in one call."""
    flat: torch.Tensor = torch._C._nn.flatten_dense_tensors(tensors)
    return flat.clone() if len(tensors) == 1 else flat


def norms_of(tensors: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
    """Returns each tensor's norm in at least float32, with a few kernel launches in all."""
    return torch._foreach_norm(tensors, 2, torch.float32 if tensors[0].itemsize == 2 else None)


def is_sharded_unit(module: torch.nn.Module) -> bool:
    """Tells whether either version of FSDP gathers this module's weights."""
    return getattr(module, "_is_fsdp_managed_module", False) is True


def flattened_parameters(flat: Any) -> list[torch.Tensor]:
    """Returns the parameters inside one of FSDP's flat parameters, under `use_orig_params`."""
    return list(flat._params or ())
