"""Finds and hooks the user's own model, also inside DistributedDataParallel or `torch.compile`."""

from typing import Any

from torch import nn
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


def callable_parts(module: nn.Module) -> list[nn.Module]:
    """Returns the module, or its members if it is a container such as a ModuleList."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        return [module]
    return [part for child in module.children() for part in callable_parts(child)]
