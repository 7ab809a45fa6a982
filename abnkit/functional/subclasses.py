"""Runs a layer on tensor subclasses, such as MONAI's MetaTensor, as a PyTorch function would."""

from collections.abc import Callable
from types import NoneType
from typing import Any

from torch import Tensor, nn
from torch.overrides import handle_torch_function, has_torch_function

from abnkit._torch_private import has_own_dispatch

PLAIN_TYPES = frozenset({NoneType, Tensor, nn.Parameter})


def is_subclass(tensor: Any) -> bool:
    """Returns whether it is a subclass with ordinary memory, which the kernels can read."""
    is_other = type(tensor) not in PLAIN_TYPES and issubclass(type(tensor), Tensor)
    return is_other and not has_own_dispatch(tensor)


def run_on_subclasses(run: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """Calls `run` on the tensors as plain ones, and lets the subclass wrap the result."""

    def activated_norm(*given: Any) -> Tensor:
        return run(*(Tensor.as_subclass(t, Tensor) if is_subclass(t) else t for t in given))

    present = [tensor for tensor in tensors if tensor is not None]
    if not has_torch_function(present):
        return activated_norm(*tensors)
    out: Tensor = handle_torch_function(activated_norm, present, *tensors)
    return out
