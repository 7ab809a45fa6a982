"""Pools points into voxels."""

import operator
from typing import Literal

import torch
from torch import Tensor

from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.ops import scatter_reference
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.ops.scatter import TRACEABLE
from abnkit.ops.scatter_reference import REDUCTIONS


def scatter(
    src: Tensor, index: Tensor, size: int, reduce: Literal["sum", "mean", "max"] = "mean"
) -> Tensor:
    """Returns the sum, mean or maximum of the rows of `src` that share an index.

    Sums are taken in float64 and counts are integers, whatever the dtype. Results and gradients
    repeat bit for bit. Points that tie for a maximum share its gradient equally.

    Args:
        src: (P, C), in any float dtype.
        index: (P,), int64 or int32: each point's voxel, or -1 to drop the point.
        size: the number of voxels.

    Returns:
        (size, C), in the dtype of `src`, with zeros for empty voxels.

    Raises:
        IndexError: if an index is below -1, or not below `size`.
    """
    _check_tensors(src, index)
    if reduce not in REDUCTIONS:
        raise ValueError(f"abnkit.scatter: reduce must be 'sum', 'mean' or 'max', got {reduce!r}")
    run = scatter_reference.scatter if plain_ops_needed() else TRACEABLE.scatter
    return run(src, index.long(), _checked_size(size), REDUCTIONS.index(reduce))[0]


def _check_tensors(src: Tensor, index: Tensor) -> None:
    for name, tensor in (("src", src), ("index", index)):
        if not isinstance(tensor, Tensor):
            raise TypeError(f"abnkit.scatter: {name} must be a tensor, got {type(tensor).__name__}")
        if tensor.layout != torch.strided or tensor.is_nested:
            raise TypeError(f"abnkit.scatter: {name} is sparse or nested. Pass a dense tensor")
    if src.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"abnkit.scatter: src must be float16, bfloat16, float32 or float64, got {src.dtype}. "
            "Convert it with .float()"
        )
    if index.dtype not in (torch.int64, torch.int32):
        raise TypeError(
            f"abnkit.scatter: index must be int64 or int32, got {index.dtype}. "
            "Convert it with .long()"
        )
    if src.dim() != 2 or index.dim() != 1 or index.size(0) != src.size(0):
        raise ValueError(
            "abnkit.scatter: expected src of shape (P, C) and index of shape (P,), got "
            f"{tuple(src.shape)} and {tuple(index.shape)}"
        )
    if index.device != src.device:
        raise ValueError(
            f"abnkit.scatter: index is on {index.device}, but src is on {src.device}. "
            "Move one of them with .to()"
        )


def _checked_size(size: int) -> int:
    # A tracer's symbolic size must not be converted, or it would become a constant.
    if type(size) not in (int, torch.SymInt):
        if isinstance(size, bool) or not hasattr(size, "__index__"):
            raise TypeError(f"abnkit.scatter: size must be an integer, got {type(size).__name__}")
        size = operator.index(size)
    if size < 0:
        raise ValueError(f"abnkit.scatter: size must not be negative, got {size}")
    return size
