"""Implements the ops of schemas.py in plain PyTorch, for any device and with no compiler.

They give the kernels' results and save the same tensors for backward, but they are slower and
make full-size temporaries.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from abnkit.ops import formulas, packing
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.formulas import channel_sum, per_channel
from abnkit.ops.layout import as_three_dims
from abnkit.ops.schemas import (
    CONSTANT,
    FEWEST_TO_INVERT,
    GAIN_MARGIN,
    INVERTED,
    MARGINAL,
    NOT_FINITE,
    OVER_CAPACITY,
)

moments = formulas.moments


def forward(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    out: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    skipped: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: int,
    param: float,
    keep_limit: float | None,
    capacity: int | None,
    bits: int = 0,
) -> tuple[Tensor, Tensor, Tensor]:
    if moments is None and (training or keep_limit is not None):
        moments = formulas.moments(x)
    running = running_mean, running_var, batches, skipped
    table = statistics(x, weight, bias, moments, *running, training, momentum, eps)
    mean, inv_std, weight, bias = table
    y = formulas.pre_activation(x, residual, *table)

    slots = x.new_full((x.size(1),), INVERTED, dtype=torch.int32)
    order = slots.new_zeros(0 if keep_limit is None else capacity or 0)
    if keep_limit is not None and moments is not None and x.numel() > 0:
        deviation = _deviation(moments, mean)
        signal = deviation * inv_std * weight.abs()
        saturation = torch.zeros_like(mean)
        if activation == CODES["elu"]:
            saturation = _mean_square(torch.expm1(-y.clamp(max=0)))
        added = bias.abs() + (0 if residual is None else _mean_square(residual.to(y.dtype)).sqrt())
        noise = torch.sqrt(signal**2 + added**2 + saturation)
        slope = 1.0 if activation == CODES["identity"] else min(param, 1.0)
        # This is inversion_gain of kernels/common/channel.h.
        gain = (noise + torch.finfo(x.dtype).smallest_normal / slope) / signal
        if training:
            gain = gain.masked_fill(moments[0] < FEWEST_TO_INVERT, torch.inf)
        constant = (gain > keep_limit) & (deviation == 0) & (saturation <= keep_limit**2)
        slots, order = _assign_slots(gain.masked_fill(constant, 0), keep_limit, capacity)
        slots = slots.masked_fill(constant, CONSTANT)
    if bits == 8:
        kept, slots = _encode(x, y, table, activation)
    elif bits == 1:
        kept = packing.pack_mask(y, x, activation)
    else:
        kept = as_three_dims(x).index_select(1, order)
    out.copy_(ACTIVATIONS[activation].value(y, param))
    return table, kept, slots


def statistics(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    moments: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches: Tensor | None,
    skipped: Tensor | None,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    if training:
        moments = formulas.moments(x) if moments is None else moments
        mean, inv_std = formulas.batch_statistics(moments, eps)
        if running_mean is not None and running_var is not None:
            formulas.update_running(moments, running_mean, running_var, batches, skipped, momentum)
    else:
        assert running_mean is not None and running_var is not None
        mean, inv_std = running_mean.double(), torch.rsqrt(running_var.double() + eps)
    weight = torch.ones_like(mean) if weight is None else weight.double()
    bias = torch.zeros_like(mean) if bias is None else bias.double()
    return torch.stack([mean, inv_std, weight, bias])


def write(
    x: Tensor,
    residual: Tensor | None,
    table: Tensor,
    activation: int,
    param: float,
    out: Tensor,
    bits: int,
) -> tuple[Tensor | None, Tensor | None]:
    y = formulas.pre_activation(x, residual, *table)
    out.copy_(ACTIVATIONS[activation].value(y, param))
    if bits == 8:
        return _encode(x, y, table, activation)
    return packing.pack_mask(y, x, activation) if bits else None, None


def rebuild(
    x: Tensor,
    residual: Tensor | None,
    table: Tensor,
    activation: int,
    param: float,
) -> Tensor:
    y = formulas.pre_activation(x, residual, *table)
    return torch.empty_like(x).copy_(ACTIVATIONS[activation].value(y, param))


def pack(
    x: Tensor, residual: Tensor | None, table: Tensor, activation: int, param: float
) -> tuple[Tensor | None, ...]:
    out = torch.empty_like(x)
    scales, codes = write(x, residual, table, activation, param, out, bits=8)
    return out, codes, scales


def unpack(
    codes: Tensor,
    residual: Tensor | None,
    table: Tensor,
    scales: Tensor,
    activation: int,
    param: float,
    dtype: torch.dtype,
) -> Tensor:
    normalised, _ = packing.decode(codes, scales, activation)
    y = _affine(normalised, residual, table, dtype)
    return torch.empty_like(codes, dtype=dtype).copy_(ACTIVATIONS[activation].value(y, param))


def _encode(x: Tensor, y: Tensor, table: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    return packing.encode(formulas.pre_activation(x, None, table[0], table[1]), y, x, activation)


def _affine(
    normalised: Tensor, residual: Tensor | None, table: Tensor, dtype: torch.dtype
) -> Tensor:
    y = normalised * per_channel(table[2], normalised) + per_channel(table[3], normalised)
    return y if residual is None else y + residual.to(dtype)


def _assign_slots(gain: Tensor, limit: float, capacity: int | None) -> tuple[Tensor, Tensor]:
    """Returns each channel's slot, and each slot's channel."""
    wanted = gain > limit
    order = torch.where(wanted, gain, 0).argsort(descending=True, stable=True)
    rank = order.argsort()
    count = int(wanted.sum()) if capacity is None else capacity
    left_out = torch.where(gain > GAIN_MARGIN * limit, OVER_CAPACITY, MARGINAL)
    slots = torch.where(wanted, torch.where(rank < count, rank, left_out), INVERTED)
    slots = slots.masked_fill(gain.isnan(), NOT_FINITE)
    return slots.int(), order[:count]


def _deviation(batch: Tensor, mean: Tensor) -> Tensor:
    return torch.sqrt(batch[2] / batch[0] + (batch[1] - mean) ** 2)


def _mean_square(values: Tensor) -> Tensor:
    return channel_sum(values.square()) / (values.numel() // values.size(1))


def recover(
    grad: Tensor,
    saved: Tensor,
    residual: Tensor | None,
    table: Tensor,
    kept: Tensor | None,
    slots: Tensor | None,
    activation: int,
    param: float,
) -> tuple[Tensor, Tensor]:
    """Returns the normalised input, and the gradient of the activation's input."""
    act = ACTIVATIONS[activation]
    mean, inv_std, weight, bias = table

    def from_input(x: Tensor) -> tuple[Tensor, Tensor]:
        normalised = formulas.pre_activation(x, None, mean, inv_std)
        return normalised, formulas.pre_activation(x, residual, *table)

    if kept is not None and kept.dtype == torch.uint8:
        if saved.dtype == torch.uint8:
            normalised, off = packing.decode(saved, kept, activation)
        else:
            normalised = formulas.pre_activation(saved, None, mean, inv_std)
            off = packing.unpack_mask(kept, saved)
        y = _affine(normalised, residual, table, grad.dtype)
        if act.kink is not None:
            slope = act.kink.slope(off, y, param)
            is_gate = slope.dtype == torch.bool  # a ReLU stops even a gradient that is not finite
            return normalised, grad.float().where(slope, 0) if is_gate else grad.float() * slope
    elif kept is None or slots is None:
        normalised, y = from_input(saved)
    else:
        assert act.inverse is not None
        y = act.inverse(saved.to(formulas.wide_dtype(saved.dtype)), param)
        normalised = y if residual is None else y - residual.to(saved.dtype)
        normalised = (normalised - per_channel(bias, y)) / per_channel(weight, y)
        normalised = normalised.masked_fill(per_channel(slots, y) == CONSTANT, 0)
        if kept.size(1) > 0:
            x = torch.empty_like(saved)
            as_three_dims(x).copy_(kept.index_select(1, slots.clamp(min=0)))
            is_kept = (slots >= 0).view(-1, *[1] * (y.dim() - 2))
            kept_normalised, kept_y = from_input(x)
            normalised = torch.where(is_kept, kept_normalised, normalised)
            y = torch.where(is_kept, kept_y, y)
    return normalised, act.backward(grad.to(y.dtype), y, param)


def backward_sums(
    grad: Tensor,
    saved: Tensor,
    residual: Tensor | None,
    table: Tensor,
    kept: Tensor | None,
    slots: Tensor | None,
    activation: int,
    param: float,
) -> Tensor:
    return formulas.gradient_sums(
        *recover(grad, saved, residual, table, kept, slots, activation, param)
    )


def backward(
    grad: Tensor,
    saved: Tensor,
    residual: Tensor | None,
    table: Tensor,
    kept: Tensor | None,
    slots: Tensor | None,
    activation: int,
    param: float,
    sums: Tensor | None,
    training: bool,
    wanted: Sequence[bool],
    weight_dtype: torch.dtype | None,
    bias_dtype: torch.dtype | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
    normalised, grad_y = recover(grad, saved, residual, table, kept, slots, activation, param)
    local = formulas.gradient_sums(normalised, grad_y)
    grad_x = grad_residual = grad_weight = grad_bias = None
    dtype = grad.dtype if saved.dtype == torch.uint8 else saved.dtype
    if wanted[0]:
        joined = (local if sums is None else sums) if training else None
        direct = formulas.input_gradient(normalised, grad_y, table, joined)
        grad_x = torch.empty_like(saved, dtype=dtype).copy_(direct)
    if wanted[1] and (residual is not None or (kept is not None and kept.dtype == torch.uint8)):
        grad_residual = torch.empty_like(saved, dtype=dtype).copy_(grad_y)
    if weight_dtype is not None:
        grad_weight = local[2].to(weight_dtype, copy=True)
    if bias_dtype is not None:
        grad_bias = local[1].to(bias_dtype, copy=True)
    return grad_x, grad_residual, grad_weight, grad_bias
