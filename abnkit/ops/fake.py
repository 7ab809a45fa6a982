"""Gives the shapes and dtypes of the ops' results, for the meta device and for tracing."""

from typing import Any

import torch
from torch import Tensor

from abnkit._torch_private import data_dependent_size
from abnkit.ops.layout import outer_and_inner
from abnkit.ops.packing import octets_shape


def moments(x: Tensor) -> Tensor:
    return x.new_empty((3, x.size(1)), dtype=torch.float64)


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _results(x, *arguments[14:])


def statistics(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((4, x.size(1)), dtype=torch.float64)


def write(x: Tensor, *arguments: Any) -> tuple[Tensor | None, Tensor | None]:
    bits = arguments[-1]
    return _octets(x) if bits else None, _codes(x) if bits == 8 else None


def pure_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    olds = arguments[4:8] if arguments[8] else [None] * 4  # only training updates them
    running = (x.new_empty(0) if old is None else torch.empty_like(old) for old in olds)
    return torch.empty_like(x), *_results(x, *arguments[13:]), *running


def _results(
    x: Tensor, keep_limit: float | None, capacity: int | None, bits: int = 0
) -> tuple[Tensor, Tensor, Tensor]:
    table = statistics(x)
    slots = x.new_empty(x.size(1), dtype=torch.int32)
    if bits:
        return table, _octets(x), _codes(x) if bits == 8 else slots
    outer, inner = outer_and_inner(x)
    known = 0 if keep_limit is None else capacity
    kept_channels = data_dependent_size(x) if known is None else known
    return table, x.new_empty((outer, kept_channels, inner)), slots


def _octets(x: Tensor) -> Tensor:
    return x.new_empty(octets_shape(x), dtype=torch.uint8)


def _codes(x: Tensor) -> Tensor:
    return torch.empty_like(x, dtype=torch.uint8)


def backward_sums(grad: Tensor, saved: Tensor, *_: Any) -> Tensor:
    return moments(saved)


def backward(grad: Tensor, saved: Tensor, residual: Tensor | None, *arguments: Any) -> Any:
    kept = arguments[1]
    adds = residual is not None or (kept is not None and kept.dtype == torch.uint8)
    return _gradients(grad, saved, adds, *arguments[-3:])


def group_forward(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    slope, groups, writes = arguments[3], arguments[4], arguments[-1]
    return (
        torch.empty_like(x) if writes else None,
        x.new_empty((2, x.size(0), groups), dtype=torch.float64),
        x.new_empty((2 if slope is None else 3, x.size(1)), dtype=torch.float64),
    )


def group_backward(grad: Tensor, x: Tensor, residual: Tensor | None, *arguments: Any) -> Any:
    return _gradients(grad, x, residual is not None or x.dtype == torch.uint8, *arguments[-4:])


def _gradients(grad: Tensor, saved: Tensor, adds: bool, wanted: Any, *dtypes: Any) -> Any:
    full = grad.dtype if saved.dtype == torch.uint8 else saved.dtype
    return (
        torch.empty_like(saved, dtype=full) if wanted[0] else None,
        torch.empty_like(saved, dtype=full) if wanted[1] and adds else None,
        *(None if kind is None else saved.new_empty(saved.size(1), dtype=kind) for kind in dtypes),
    )


def rebuild(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def pack(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(x), _codes(x), _octets(x)


def unpack(codes: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(codes, dtype=arguments[-1])
