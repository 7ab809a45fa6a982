"""Implements the ops of scatter.py in plain PyTorch, for autograd, export and vmap too."""

import torch
from torch import Tensor

REDUCTIONS = ("sum", "mean", "max")  # as in kernels/common/scatter.h
SUM, MEAN, MAX = range(3)


def rows_of(index: Tensor, size: int) -> Tensor:
    """Returns each point's row, in a table whose first row collects the dropped points.

    `gather` refuses an index that is out of range, on any device, and the host does not wait.
    """
    return torch.arange(size + 1, device=index.device).gather(0, index + 1)


def scatter(src: Tensor, index: Tensor, size: int, reduction: int) -> tuple[Tensor, Tensor]:
    rows = rows_of(index, size)
    counts = _totals(torch.ones_like(rows), rows, size)[1:]
    if reduction == MAX:
        out = torch.where(counts[:, None] > 0, _peaks(src, rows, size)[1:], 0)
    else:
        out = _totals(src.double(), rows, size)[1:]
        out = out / counts.clamp(min=1)[:, None] if reduction == MEAN else out
    return out.to(src.dtype, copy=True), counts.clone()


def scatter_backward(
    grad: Tensor, index: Tensor, counts: Tensor | None, src: Tensor | None, reduction: int
) -> Tensor:
    size = grad.size(0)
    rows = rows_of(index, size)
    shares = grad.double()
    if counts is not None:
        shares = shares / counts.clamp(min=1)[:, None]
    shares = torch.cat([shares.new_zeros(1, grad.size(1)), shares])
    if src is None:
        return shares[rows].to(grad.dtype)
    wins = (src >= _peaks(src.detach(), rows, size)[rows]) | src.isnan()
    ties = _totals(wins.long(), rows, size).clamp(min=1)
    return torch.where(wins, (shares / ties)[rows], 0).to(grad.dtype)


def _totals(values: Tensor, rows: Tensor, size: int) -> Tensor:
    # Unlike index_add, this adds float64 in a fixed order on a GPU too.
    return values.new_zeros(size + 1, *values.shape[1:]).index_put((rows,), values, accumulate=True)


def _peaks(src: Tensor, rows: Tensor, size: int) -> Tensor:
    # Torch's backward counts ties in the dtype of src, hence float64. It also counts the table's
    # initial value if that equals the maximum, hence NaN.
    wide = torch.where(rows[:, None] > 0, src, 0).double()
    table = wide.new_full((size + 1, src.size(1)), torch.nan)
    return table.scatter_reduce(0, rows[:, None].expand_as(src), wide, "amax", include_self=False)
