"""Finds and hooks the user's own model, also inside DistributedDataParallel or `torch.compile`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from abnkit.nn import DataParallel
from abnkit.precision._private import compiled_original


def check_is_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} takes an nn.Module, got {type(model).__name__}")


def unwrapped(model: nn.Module) -> nn.Module:
    if isinstance(model, DistributedDataParallel | nn.DataParallel | DataParallel):
        return unwrapped(model.module)
    inner = compiled_original(model)
    return model if inner is None else unwrapped(inner)


def hook_call(module: nn.Module, before: Any, after: Any) -> list[RemovableHandle]:
    """Runs `before` first in each call of the module, and `after` at its end, even on an error."""
    first = module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
    return [first, module.register_forward_hook(after, always_call=True)]


class Tap(torch.autograd.Function):
    """Passes a tensor through one function, and its gradient through another.

    It sees the gradient of this one use of the tensor, where a hook would see the sum of all uses.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, on_forward: Any, on_backward: Any) -> Any:
        ctx.on_backward = on_backward
        ctx.set_materialize_grads(False)
        return on_forward(tensor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Any, None, None]:
        return None if grad is None else ctx.on_backward(grad), None, None


def callable_parts(module: nn.Module) -> list[nn.Module]:
    """Returns the module, or its members if it is a container such as a ModuleList."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        return [module]
    return [part for child in module.children() for part in callable_parts(child)]
