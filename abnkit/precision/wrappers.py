"""Reaches the user's own model inside DistributedDataParallel and `torch.compile`."""

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit.nn import DataParallel
from abnkit.precision._private import compiled_original


def inner_module(model: nn.Module) -> nn.Module | None:
    if isinstance(model, DistributedDataParallel | nn.DataParallel | DataParallel):
        inner: nn.Module = model.module
        return inner
    return compiled_original(model)


def unwrapped(model: nn.Module) -> nn.Module:
    inner = inner_module(model)
    return model if inner is None else unwrapped(inner)


def callable_parts(module: nn.Module) -> list[nn.Module]:
    """Returns the module, or its members if it is a container such as a ModuleList."""
    if type(module).forward is not nn.Module.forward or "forward" in vars(module):
        return [module]
    return [part for child in module.children() for part in callable_parts(child)]
