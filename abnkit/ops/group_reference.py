"""Implements the ops of groups.py in plain PyTorch. `statistics_of` and `output` have gradients."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from abnkit.ops import formulas, packing, reference
from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.formulas import per_channel


def statistics_of(x: Tensor, samples: int, groups: int, eps: float) -> Tensor:
    size = x.size(1) // groups * math.prod(x.shape[2:])
    if samples == 0:
        return x.new_zeros((2, 0, groups), dtype=torch.float64)
    moments = formulas.moments(x.reshape(x.size(0) // samples, samples * groups, size))
    return torch.stack(formulas.batch_statistics(moments, eps)).view(2, samples, groups)


def affine_of(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, slope: Tensor | None
) -> Tensor:
    ones = x.new_ones(x.size(1), dtype=torch.float64)
    rows = [ones if weight is None else weight, ones * 0 if bias is None else bias, slope]
    return torch.stack([row.double() for row in rows if row is not None])


def as_table(affine: Tensor) -> Tensor:
    """Returns a table for BatchNorm's 8-bit ops, which read only its weight and bias."""
    return affine.repeat(2, 1)


def output(
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    affine: Tensor,
    activation: int,
    param: float,
) -> Tensor:
    """Returns the layer's output, in float32 or float64."""
    _, y = _normalise(x, residual, statistics, affine)
    if len(affine) == 3:
        return torch.where(y > 0, y, y * per_channel(affine[2], y))
    return ACTIVATIONS[activation].value(y, param)


def gradients(
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    affine: Tensor,
    scales: Tensor | None,
    activation: int,
    param: float,
    training: bool,
) -> tuple[Tensor | None, ...]:
    """Returns the gradients of x, residual, weight, bias and slope, in float32 or float64."""
    grad_slope = None
    if scales is not None:
        operands = x, residual, as_table(affine), scales, None
        normalised, grad_y = reference.recover(grad, *operands, activation, param)
    else:
        normalised, y = _normalise(x, residual, statistics, affine)
        grad = grad.to(y.dtype)
        if len(affine) == 3:
            grad_y = torch.where(y > 0, grad, grad * per_channel(affine[2], y))
            grad_slope = formulas.channel_sum(torch.where(y > 0, 0, grad * y))
        else:
            grad_y = ACTIVATIONS[activation].backward(grad, y, param)
    _, grad_bias, grad_weight = formulas.gradient_sums(normalised, grad_y)
    direct = grad_y * per_channel(affine[0], normalised)
    if training and x.numel() > 0:
        along = normalised * _group_mean(direct * normalised, statistics)
        direct = direct - _group_mean(direct, statistics) - along
    return direct * _spread(statistics[1], normalised), grad_y, grad_weight, grad_bias, grad_slope


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    slope: Tensor | None,
    groups: int,
    eps: float,
    activation: int,
    param: float,
    writes: bool,
) -> tuple[Tensor | None, Tensor, Tensor]:
    tables = statistics_of(x, x.size(0), groups, eps), affine_of(x, weight, bias, slope)
    return rebuild(x, residual, *tables, activation, param) if writes else None, *tables


def rebuild(
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    affine: Tensor,
    activation: int,
    param: float,
) -> Tensor:
    return torch.empty_like(x).copy_(output(x, residual, statistics, affine, activation, param))


def write(x: Tensor, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
    *operands, out, bits = arguments
    result, codes, scales = pack(x, *operands) if bits else (rebuild(x, *operands), None, None)
    out.copy_(result)
    return scales, codes


def pack(
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    affine: Tensor,
    activation: int,
    param: float,
) -> tuple[Tensor, ...]:
    normalised, y = _normalise(x, residual, statistics, affine)
    scales, codes = packing.encode(normalised, y, x, activation)
    return torch.empty_like(x).copy_(ACTIVATIONS[activation].value(y, param)), codes, scales


def backward(
    grad: Tensor,
    x: Tensor,
    residual: Tensor | None,
    statistics: Tensor,
    affine: Tensor,
    scales: Tensor | None,
    activation: int,
    param: float,
    training: bool,
    wanted: Sequence[bool],
    *dtypes: torch.dtype | None,
) -> tuple[Tensor | None, ...]:
    found = gradients(grad, x, residual, statistics, affine, scales, activation, param, training)
    is_coded = scales is not None
    inputs = zip(found, (wanted[0], wanted[1] and (residual is not None or is_coded)), strict=False)
    full_size = partial(torch.empty_like, x, dtype=grad.dtype if is_coded else x.dtype)
    parameters = zip(found[2:], dtypes, strict=True)
    return (
        *(full_size().copy_(g) if wants and g is not None else None for g, wants in inputs),
        *(g.to(dtype, copy=True) if dtype and g is not None else None for g, dtype in parameters),
    )


def _normalise(
    x: Tensor, residual: Tensor | None, statistics: Tensor, affine: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the normalised input, and the activation's input."""
    wide, mean, inv_std = x.to(formulas.wide_dtype(x.dtype)), statistics[0], statistics[1]
    centre = mean.detach().to(wide.dtype)
    normalised = (wide - _spread(centre, wide)) * _spread(inv_std, wide)
    normalised = normalised + _spread((centre - mean) * inv_std, wide)
    y = normalised * per_channel(affine[0], wide) + per_channel(affine[1], wide)
    return normalised, y if residual is None else y + residual.to(x.dtype)


def _spread(by_group: Tensor, like: Tensor) -> Tensor:
    """Turns a (samples, groups) tensor into one that broadcasts over `like`."""
    (samples, groups), channels = by_group.shape, like.size(1)
    by_channel = by_group.to(like.dtype).unsqueeze(2).expand(samples, groups, channels // groups)
    return by_channel.reshape(samples, channels, *[1] * (like.dim() - 2))


def _group_mean(values: Tensor, statistics: Tensor) -> Tensor:
    samples, groups = statistics.shape[1:]
    means = values.reshape(values.size(0) // samples, samples, groups, -1).mean((0, 3))
    return _spread(means, values)
