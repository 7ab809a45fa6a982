"""Merges the moments of a batch's parts.

Moments are float64 (3, C): each channel's count, mean, and sum of squared deviations (m2).
"""

import torch
from torch import Tensor


def merge(parts: Tensor) -> Tensor:
    """Merges (parts, 3, C) by Chan's formula, which loses no digits however large the mean."""
    counts, means, m2s = parts.unbind(1)
    count = counts.sum(0)
    mean = (counts * means).sum(0) / count.clamp(min=1)
    return torch.stack([count, mean, (m2s + counts * (means - mean).square()).sum(0)])


def to_sums_(moments: Tensor) -> Tensor:
    """Turns moments into the count, sum and sum of squares, which an all-reduce can add up.

    The variance that comes back is off by about 1e-16 * mean**2: 1e-8 at a mean of 1e4.
    """
    count, mean, m2 = moments
    m2.addcmul_(count * mean, mean)
    mean.mul_(count)
    return moments


def from_sums_(sums: Tensor) -> Tensor:
    count, total, squares = sums
    mean = total / count.clamp(min=1)
    # addcmul_ would round differently on processors that fuse it. clamp_ keeps a NaN.
    squares.sub_(total * mean).clamp_(min=0)
    total.copy_(mean)
    return sums
