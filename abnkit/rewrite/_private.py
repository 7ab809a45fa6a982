"""Holds this package's uses of PyTorch's private interface. Each has a test that pins it."""

import copy
import inspect
import sys
from types import CodeType
from typing import Any

import torch
from torch import Tensor, nn
from torch._prims_common import suggest_memory_format
from torch.nn.modules import module as _module

REPLICATE = "_replicate_for_data_parallel"

# `_call_impl` calls `forward`, through an inner function if the module has hooks.
_CALL = inspect.unwrap(nn.Module._call_impl).__code__
_CALLS = [_CALL, *(code for code in _CALL.co_consts if isinstance(code, CodeType))]
# This maps each function's code to its local variable that holds the module.
_CALLERS = dict.fromkeys(_CALLS, "self") | {nn.parallel.replicate.__code__: "module"}
_CALLERS |= {copy.copy.__code__: "x", copy.deepcopy.__code__: "x"}


def is_observed(module: nn.Module) -> bool:
    """Whether calling `module` does more than run its `forward`."""
    return bool(
        module._forward_hooks
        or module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or _has_global_hooks()
        or module._compiled_call_impl is not None
        or type(module).__call__ is not nn.Module._wrapped_call_impl  # torch.fx patches it too
        or type(module)._call_impl is not nn.Module._call_impl
    )


def _has_global_hooks() -> bool:
    return bool(
        _module._global_forward_hooks
        or _module._global_forward_pre_hooks
        or _module._global_backward_hooks
        or _module._global_backward_pre_hooks
    )


def module_that_calls() -> nn.Module | None:
    """Returns the module that is being called or copied, by looking at the caller's caller."""
    frame = sys._getframe(1).f_back
    name = None if frame is None else _CALLERS.get(frame.f_code)
    return None if frame is None or name is None else frame.f_locals.get(name)


def suggested_format(x: Tensor) -> torch.memory_format:
    return suggest_memory_format(x)


def children_of(module: nn.Module) -> dict[str, Any]:
    """Returns the module's own table of children, which has a shared child under each name."""
    return module._modules
