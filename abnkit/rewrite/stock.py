"""Defines stock modules for abnkit's layers whose arguments no `torch.nn` class takes."""

import torch.nn.functional as F
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit.functional.call import Options
from abnkit.ops.activations import ACTIVATIONS

_MODULES = {
    "identity": nn.Identity,
    "relu": nn.ReLU,
    "relu6": nn.ReLU6,
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "hardswish": nn.Hardswish,
    "mish": nn.Mish,
}


def activation_module(options: Options) -> nn.Module:
    name = ACTIVATIONS[options.activation].name
    sloped = {"leaky_relu": nn.LeakyReLU, "elu": nn.ELU}.get(name)
    return _MODULES[name]() if sloped is None else sloped(options.param)


def set_class(module: nn.Module, new: type) -> None:
    """Replaces a module in place, since a plain list or another parent may hold it too."""
    object.__setattr__(module, "__class__", new)


@pickled_stably
class AddActivate(nn.Module):
    """Computes `act(x + residual)`, which is all that is left of an `ABN` after `fold`."""

    def __init__(self, act: nn.Module) -> None:
        super().__init__()
        self.act = act

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        out: Tensor = self.act(x if residual is None else x + residual.to(x.dtype))
        return out


@pickled_stably
class NormAddActivate(nn.Module):
    """Computes an `ABN` in stock operations, under the same keys. `revert` makes it.

    Not a `_BatchNorm`: `convert_sync_batchnorm` replaces those and drops the activation.
    """

    _version = 2  # as BatchNorm's

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        mean, var, share = self.running_mean, self.running_var, self.momentum
        if self.training and not self.track_running_stats:
            mean, var = None, None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            share = 1 / float(self.num_batches_tracked) if share is None else share
        by_batch = self.training or mean is None
        y = F.batch_norm(x, mean, var, self.weight, self.bias, by_batch, share or 0.0, self.eps)
        out: Tensor = self.act(y if residual is None else y + residual.to(y.dtype))
        return out

    act: nn.Module
    weight: Tensor | None
    bias: Tensor | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    track_running_stats: bool
    momentum: float | None
    eps: float


@pickled_stably
class GroupNormAddActivate(nn.Module):
    """Computes a `GroupNormAct` or `InstanceNormAct` in stock operations, under the same keys."""

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        groups = getattr(self, "num_groups", self.num_features)
        y = F.group_norm(x, groups, self.weight, self.bias, self.eps)
        out: Tensor = self.act(y if residual is None else y + residual.to(y.dtype))
        return out

    act: nn.Module
    weight: Tensor | None
    bias: Tensor | None
    num_features: int
    eps: float
