"""Declares the two scatter ops that every backend provides, and the traceable ops over them.

`src` is (P, C), `index` is int64 (P), and `reduction` is an index into REDUCTIONS. A backend takes
contiguous tensors. Its kernels drop every point that is out of range, and `abnkit::scatter` raises
an error for such a point before it calls them.

scatter(...) -> out, counts
    `out` is (size, C). `counts`, int64 (size), is the number of points in each voxel.

scatter_backward(...) -> grad_src
    The mean needs `counts`, the maximum needs `src`, and the sum needs neither.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.ops import scatter_reference
from abnkit.ops.backends import is_capturing
from abnkit.ops.families import OpFamily
from abnkit.ops.schemas import define_traceable_ops
from abnkit.ops.self_check import scatter_cases

SCHEMAS = {
    "scatter": "(Tensor src, Tensor index, SymInt size, int reduction) -> (Tensor, Tensor)",
    "scatter_backward": (
        "(Tensor grad, Tensor index, Tensor? counts, Tensor? src, int reduction) -> Tensor"
    ),
}


class ScatterKernels(NamedTuple):
    scatter: Callable[..., tuple[Tensor, Tensor]]
    scatter_backward: Callable[..., Tensor]


_REFERENCE = ScatterKernels(scatter_reference.scatter, scatter_reference.scatter_backward)
FAMILY = OpFamily("scatter", SCHEMAS, ScatterKernels, _REFERENCE, scatter_cases)


def _check_range(index: Tensor, size: int) -> None:
    if index.numel() == 0:
        return
    extremes = torch.stack(index.aminmax())
    if is_capturing(index.device):
        scatter_reference.rows_of(extremes, size)  # the host cannot read it, so the GPU checks it
        return
    lowest, highest = extremes.tolist()
    if lowest < -1 or highest >= size:
        point = int(((index < -1) | (index >= size)).nonzero()[0])
        raise IndexError(
            f"abnkit.scatter: index[{point}] is {int(index[point])}, which is out of range for "
            f"size {size}. An index is at least 0 and less than size, or -1 to drop the point"
        )


def _scatter(src: Tensor, index: Tensor, size: int, reduction: int) -> tuple[Tensor, Tensor]:
    _check_range(index, size)
    return FAMILY.on(src.device).scatter(src.contiguous(), index.contiguous(), size, reduction)


def _scatter_backward(
    grad: Tensor, index: Tensor, counts: Tensor | None, src: Tensor | None, reduction: int
) -> Tensor:
    dense = (None if t is None else t.contiguous() for t in (grad, index, counts, src))
    return FAMILY.on(grad.device).scatter_backward(*dense, reduction)


def _fake_scatter(src: Tensor, index: Tensor, size: int, reduction: int) -> tuple[Tensor, Tensor]:
    return src.new_empty((size, src.size(1))), index.new_empty((size,))


def _fake_scatter_backward(grad: Tensor, index: Tensor, *_: Any) -> Tensor:
    return grad.new_empty((index.size(0), grad.size(1)))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    src, index, _, ctx.reduction = inputs
    counts = output[1] if ctx.reduction == scatter_reference.MEAN else None
    ctx.save_for_backward(index, counts, src if ctx.reduction == scatter_reference.MAX else None)


def _gradient(ctx: Any, grad: Tensor, _: Tensor | None) -> tuple[Tensor | None, ...]:
    # Grad mode is on under create_graph, and only the reference's backward is differentiable.
    kernels = _REFERENCE if torch.is_grad_enabled() else TRACEABLE
    return kernels.scatter_backward(grad, *ctx.saved_tensors, ctx.reduction), None, None, None


_FAKES = _fake_scatter, _fake_scatter_backward
TRACEABLE = ScatterKernels(*define_traceable_ops(SCHEMAS, (_scatter, _scatter_backward), _FAKES))
torch.library.register_autograd("abnkit::scatter", _gradient, setup_context=_save)
