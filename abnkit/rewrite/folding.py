"""Defines `fold`, which merges BatchNorms into their convolutions for inference."""

import copy
from collections import OrderedDict
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.functional.layer import scale_of
from abnkit.nn import ABN
from abnkit.nn.statistics import STOCK_FORWARDS
from abnkit.rewrite.converting import Module, check_model
from abnkit.rewrite.forwards import why_left_alone
from abnkit.rewrite.narrowing import merged_fit
from abnkit.rewrite.pairs import find_pairs
from abnkit.rewrite.reverting import has_abnkits_forward, revert
from abnkit.rewrite.stock import AddActivate, activation_module, set_class

_RANKS = {nn.BatchNorm1d: 1, nn.BatchNorm2d: 2, nn.BatchNorm3d: 3}


def fold(model: Module) -> Module:
    """Returns a copy in eval mode, made of stock modules, with norms merged into convolutions.

    A norm is merged where the model's code shows that it is the only reader of a convolution, and
    reads nothing else. The others stay. `model` may be converted or not, and is not changed.
    """
    check_model("fold", model)
    folded = copy.deepcopy(model).eval()
    for conv, norm, takes_residual in find_pairs(folded):
        rest = _remainder(norm, takes_residual) if _fits(conv, norm) else None
        if rest is not None and (merged := _merged(conv, norm)):
            conv.weight, conv.bias = merged
            set_class(norm, type(rest))
            vars(norm).clear()
            vars(norm).update(vars(rest))
    return revert(folded).eval()


def _fits(conv: Any, norm: Any) -> bool:
    mean, var = (getattr(norm, key, None) for key in ("running_mean", "running_var"))
    # A model's own `train` may keep a norm in training.
    if mean is None or var is None or norm.training or why_left_alone(norm) is not None:
        return False
    if nn.utils.parametrize.is_parametrized(norm):
        return False
    ranks = {rank for kind, rank in _RANKS.items() if isinstance(norm, kind)}
    return conv.out_channels == len(mean) and ranks <= {len(conv.kernel_size)}


def _remainder(norm: Any, with_residual: bool) -> nn.Module | None:
    """Returns a module for what the layer does besides normalising, or None if that is unknown."""
    if isinstance(norm, ABN):
        activation = activation_module(norm._options(False))
        rest = AddActivate(activation) if with_residual else activation
        return rest if has_abnkits_forward(norm) else None
    if type(norm).forward in STOCK_FORWARDS:
        return nn.Identity()
    origin = f"{type(norm).forward.__module__}.{type(norm).forward.__qualname__}"
    if origin == "timm.layers.norm_act.BatchNormAct2d.forward":
        return nn.Sequential(OrderedDict(drop=norm.drop, act=norm.act))
    return None


@torch.no_grad()
def _merged(conv: Any, norm: Any) -> tuple[nn.Parameter, nn.Parameter] | None:
    """Returns a new weight and bias, or None if their dtype cannot hold them.

    The old ones are not changed, since another layer may share them.
    """
    gain = scale_of(norm.weight, norm._options(False)) if isinstance(norm, ABN) else norm.weight
    deviation = torch.sqrt(norm.running_var.double() + norm.eps)
    scale = (1 if gain is None else gain) / deviation
    bias = ((0 if conv.bias is None else conv.bias) - norm.running_mean.double()) * scale
    bias = bias + (0 if norm.bias is None else norm.bias)
    old = conv.weight
    weight = old * _along_outputs(conv, scale)
    if not merged_fit(weight, bias, _along_outputs(conv, deviation), like=old):
        return None
    return (
        nn.Parameter(torch.empty_like(old).copy_(weight), old.requires_grad),
        nn.Parameter(bias.to(old.dtype), old.requires_grad),
    )


def _along_outputs(conv: Any, values: Tensor) -> Tensor:
    """Shapes one value for each output channel so that they can multiply the weight."""
    if conv.transposed:  # (groups * in, out / groups, ...)
        rows = len(conv.weight) // conv.groups
        values = values.view(conv.groups, -1).repeat_interleave(rows, dim=0)
    return values.view(len(conv.weight), -1, *[1] * len(conv.kernel_size))
