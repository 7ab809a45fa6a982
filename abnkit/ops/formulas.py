"""Computes BatchNorm with plain, differentiable PyTorch operations, on any layout."""

import torch
from torch import Tensor


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """Returns the dtype that arithmetic and running statistics use for tensors of `dtype`."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.dim() - 2))


def channel_sum(x: Tensor) -> Tensor:
    return x.sum([0, *range(2, x.dim())]).double()


def moments(x: Tensor) -> Tensor:
    """Returns float64 (3, C): each channel's count, mean, and sum of squared deviations."""
    wide = x.to(wide_dtype(x.dtype))
    count = x.new_full((x.size(1),), x.numel() // x.size(1), dtype=torch.float64)
    divisor = count.clamp(min=1)
    centre = (channel_sum(wide.detach()) / divisor).to(wide.dtype)
    deviation = wide - per_channel(centre, wide)
    excess = channel_sum(deviation) / divisor
    m2 = (channel_sum(deviation * deviation) - count * excess * excess).clamp(min=0)
    return torch.stack([count, centre + excess, m2])


def batch_statistics(batch: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Returns the mean and inv_std, given the result of `moments`."""
    count, mean, m2 = batch
    inv_std = torch.rsqrt(m2 / count.clamp(min=1) + eps)
    # An overflowed variance would give 0, and with it a finite, wrong output.
    return mean, torch.where(m2.isfinite(), inv_std, torch.nan)


def pre_activation(
    x: Tensor,
    residual: Tensor | None,
    mean: Tensor,
    inv_std: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Tensor:
    """Returns `weight * (x - mean) * inv_std + bias + residual`, in float32 or float64."""
    wide = x.to(wide_dtype(x.dtype))
    centre = mean.detach().to(wide.dtype)
    scale = inv_std if weight is None else inv_std * weight
    shift = (centre - mean) * scale
    if bias is not None:
        shift = shift + bias
    y = (wide - per_channel(centre, wide)) * per_channel(scale, wide) + per_channel(shift, wide)
    return y if residual is None else y + residual.to(x.dtype)


def gradient_sums(normalised: Tensor, grad_y: Tensor) -> Tensor:
    """Returns float64 (3, C): the count, and the gradients of bias and weight."""
    total = channel_sum(grad_y)
    count = torch.full_like(total, grad_y.numel() // grad_y.size(1))
    return torch.stack([count, total, channel_sum(grad_y * normalised)])


def input_gradient(
    normalised: Tensor, grad_y: Tensor, table: Tensor, sums: Tensor | None
) -> Tensor:
    """Returns grad_x. Without `sums` the statistics are constants, as in eval."""
    direct = grad_y
    if sums is not None:
        count, bias_sum, weight_sum = sums
        direct = direct - per_channel(bias_sum / count, grad_y)
        direct = direct - normalised * per_channel(weight_sum / count, grad_y)
    return direct * per_channel(table[1] * table[2], grad_y)


def update_running(
    batch: Tensor,
    running_mean: Tensor,
    running_var: Tensor,
    batches: Tensor | None,
    skipped: Tensor | None,
    momentum: float | None,
) -> None:
    """Updates the channels whose `batch` moments are finite. It never waits for the device."""
    count, mean, m2 = batch.detach()
    unbiased = m2 / (count - 1)
    largest = torch.finfo(running_var.dtype).max
    finite = (mean.abs() <= largest) & (unbiased <= largest)
    present = count > 0
    share: Tensor | float = 1.0 if momentum is None else momentum
    if momentum is None and batches is not None:
        seen = batches if skipped is None else batches - skipped[:-1]
        share = 1 / (seen.clamp(min=0) + 1).double()
    for running, value in ((running_mean, mean), (running_var, unbiased)):
        blended = (1 - share) * running.double() + share * value
        running.copy_(torch.where(finite & present, blended, running))
    if batches is not None:
        batches.add_(present[0])
    if skipped is not None:
        left_out = present & ~finite
        skipped.add_(torch.cat([left_out, left_out.any().view(1)]))
