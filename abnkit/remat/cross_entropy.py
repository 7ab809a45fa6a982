"""Computes cross-entropy under a budget with one tensor of the logits' size, and not four.

Forward and backward both call PyTorch's own op, on one slice of the logits at a time. Backward
writes the gradient over the logits if nothing else can read them any more.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abnkit.ops.layout import is_dense
from abnkit.remat import engine

SLICES = 16
_LEAST_BYTES = 2**20  # smaller logits are not worth the extra calls
_NONE, _MEAN = 0, 1  # the dispatcher's codes for reductions


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: int,
    smoothing: float,
) -> Tensor | None:
    """The engine calls this in place of `F.cross_entropy`. It returns None to leave it to stock."""
    if logits.dim() < 2 or logits.nbytes < _LEAST_BYTES or not logits.requires_grad:
        return None
    has_indices = (
        target.dtype == torch.int64 and target.shape == logits.shape[:1] + logits.shape[2:]
    )
    if not has_indices or (weight is not None and weight.requires_grad):
        return None
    losses: Tensor = torch.ops.abnkit.class_losses(logits, target, weight, ignore_index, smoothing)
    if reduction == _NONE:
        return losses
    wide = torch.promote_types(losses.dtype, torch.float32)
    total = losses.sum(dtype=wide)
    if reduction == _MEAN:
        counts = target != ignore_index
        weights = counts if weight is None else torch.where(counts, weight[target * counts], 0)
        total = total / weights.sum(dtype=wide)
    return total.to(losses.dtype)


class _ClassLosses(torch.autograd.Function):
    """Gives the loss at each position, as `reduction="none"` does."""

    @staticmethod
    def forward(
        ctx: Any,
        logits: Tensor,
        target: Tensor,
        weight: Tensor | None,
        ignore_index: int,
        smoothing: float,
    ) -> Tensor:
        ctx.save_for_backward(logits, target, weight)
        ctx.options = {"ignore_index": ignore_index, "label_smoothing": smoothing}
        ctx.autocast = _same_autocast(logits.device.type)
        losses = [
            F.cross_entropy(part, labels, weight, reduction="none", **ctx.options)
            for part, labels in _slices([logits], [target])
        ]
        return torch.cat(losses, _longest(target))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        is_differentiated = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_differentiated):
            return _logits_gradient(ctx, grad, is_differentiated), None, None, None, None


def _logits_gradient(ctx: Any, grad: Tensor, is_differentiated: bool) -> Tensor:
    logits, target, weight = ctx.saved_tensors

    def gradient(part: Tensor, labels: Tensor, grad: Tensor) -> Tensor:
        with torch.enable_grad(), ctx.autocast():
            losses = F.cross_entropy(part, labels, weight, reduction="none", **ctx.options)
        return torch.autograd.grad(losses, part, grad, create_graph=is_differentiated)[0]

    if is_differentiated or not engine.library.is_plain(grad):
        return gradient(logits, target, grad)
    logits = logits.detach()
    ctx.maybe_clear_saved_tensors()
    is_spent = is_dense(logits) and engine.library.is_sole_owner(logits)
    result: Tensor = logits if is_spent else torch.empty_like(logits)
    for part, out, labels, grad_part in _slices([logits, result], [target, grad]):
        out.copy_(gradient(part.detach().requires_grad_(), labels, grad_part))
    return result


def _same_autocast(device: str) -> Callable[[], Any]:
    device = "cpu" if device == "meta" else device
    dtype, is_on = torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
    return partial(torch.autocast, device, dtype, is_on)


def _longest(target: Tensor) -> int:
    return max(range(target.dim()), key=target.size)


def _slices(by_class: list[Tensor], by_position: list[Tensor]) -> Iterator[tuple[Tensor, ...]]:
    """Cuts all of them alike. The tensors of `by_class` have the classes as dimension 1."""
    dim = _longest(by_position[0])
    parts = [tensor.chunk(SLICES, dim + (dim > 0)) for tensor in by_class]
    return zip(*parts, *(tensor.chunk(SLICES, dim) for tensor in by_position), strict=True)


# As one op, it is recorded as one step, and the engine sees none of the slices.
_library = torch.library.Library("abnkit", "FRAGMENT")
_library.define(
    "class_losses(Tensor logits, Tensor target, Tensor? weight, int ignore_index, float smoothing)"
    " -> Tensor"
)
_library.impl("class_losses", _ClassLosses.apply, "Autograd")
