"""Handles the two layouts that the kernels take, which together are called dense.

Planar is PyTorch's contiguous layout, (N, C, positions). Interleaved is channels-last, (rows, C).
"""

import torch
from torch import Tensor


def is_dense(x: Tensor) -> bool:
    if x.is_contiguous() or (x.dim() == 4 and x.is_contiguous(memory_format=torch.channels_last)):
        return True
    return x.movedim(1, -1).is_contiguous()


def dense(x: Tensor) -> Tensor:
    """Returns `x` if it is dense, and else a copy in the dense layout that is closer to its own."""
    if is_dense(x):
        return x
    if x.dim() > 2 and x.stride(1) == 1 and x.size(1) > 1:
        return x.movedim(1, -1).contiguous().movedim(-1, 1)
    return x.contiguous()


def outer_and_inner(x: Tensor) -> tuple[int, int]:
    """Returns the sizes before and after the channels, in memory order."""
    count = x.numel() // x.size(1)
    if count == 0:
        return 0, 1
    return (x.size(0), count // x.size(0)) if x.is_contiguous() else (count, 1)


def as_three_dims(x: Tensor) -> Tensor:
    """Views a dense tensor as (outer, channels, inner)."""
    outer, inner = outer_and_inner(x)
    in_memory_order = x if x.is_contiguous() else x.movedim(1, -1)
    return in_memory_order.view(outer, x.size(1), inner)


def kept_like(kept: Tensor, saved: Tensor) -> Tensor:
    """Returns the kept channels in `saved`'s layout, which a saved-tensor hook may have changed."""
    outer, inner = outer_and_inner(saved)
    if kept.size(0) == outer:
        return kept
    return kept.transpose(1, 2).reshape(outer, inner, kept.size(1)).transpose(1, 2).contiguous()
