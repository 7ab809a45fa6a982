"""Checks that the numbers which `revert` and `fold` store in 16 bits keep their meaning."""

from typing import Any

import torch
from torch import Tensor

from abnkit.nn.statistics import statistics_of

_TOLERANCE = 0.01  # above bfloat16's rounding, so only a lack of range exceeds it


def statistics_fit(norm: Any) -> bool:
    """Whether the norm's running statistics fit in the dtype of its weight."""
    (mean, var, *_), weight = statistics_of(norm), norm.weight
    if weight is None or mean is None or var is None or not _is_narrow(weight):
        return True
    rounded = var.to(weight.dtype).to(var.dtype)
    same = torch.allclose(rounded + norm.eps, var + norm.eps, _TOLERANCE, atol=0, equal_nan=True)
    return same and torch.equal(mean.to(weight.dtype).isinf(), mean.isinf())


def merged_fit(weight: Tensor, bias: Tensor, deviation: Tensor, like: Tensor) -> bool:
    """Whether a convolution's float64 parameters fit in the dtype of `like`.

    Each rounding error is multiplied by the norm's `deviation`, which gives its effect on the
    output. So a channel that training has switched off may underflow.
    """
    if not _is_narrow(like):
        return True
    error = (weight.to(like.dtype) - weight) * deviation
    close = error.norm() <= _TOLERANCE * (weight * deviation).norm()
    return bool(close and bias.to(like.dtype).isfinite().all())


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.element_size() < 4 and not tensor.is_meta
