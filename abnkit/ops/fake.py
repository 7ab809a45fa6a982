"""The shapes and dtypes of the ops' results, for the meta device and for tracing."""

from typing import Any

import torch
from torch import Tensor

from abnkit._torch_private import data_dependent_size
from abnkit.ops.layout import outer_and_inner
from abnkit.ops.packing import Blocks


def moments(x: Tensor) -> Tensor:
    return x.new_empty((3, x.size(1)), dtype=torch.float64)


def forward(x: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    keep_limit, capacity = arguments[-2:]
    outer, inner = outer_and_inner(x)
    kept_channels = 0 if keep_limit is None else capacity
    if kept_channels is None:
        kept_channels = data_dependent_size(x)
    return (
        x.new_empty((4, x.size(1)), dtype=torch.float64),
        x.new_empty((outer, kept_channels, inner)),
        x.new_empty(x.size(1), dtype=torch.int32),
    )


def pure_forward(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    olds = arguments[4:8] if arguments[8] else [None] * 4  # only training updates them
    running = (x.new_empty(0) if old is None else torch.empty_like(old) for old in olds)
    return torch.empty_like(x), *forward(x, *arguments), *running


def backward_sums(grad: Tensor, saved: Tensor, *_: Any) -> Tensor:
    return moments(saved)


def backward(
    grad: Tensor, saved: Tensor, residual: Tensor | None, *arguments: Any
) -> tuple[Tensor | None, ...]:
    wanted, *dtypes = arguments[-3:]
    return (
        torch.empty_like(saved) if wanted[0] else None,
        torch.empty_like(saved) if wanted[1] and residual is not None else None,
        *(
            None if dtype is None else saved.new_empty(saved.size(1), dtype=dtype)
            for dtype in dtypes
        ),
    )


def rebuild(x: Tensor, *_: Any) -> Tensor:
    return torch.empty_like(x)


def pack(x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    blocks, activation = Blocks.of(x), arguments[-2]
    return (
        torch.empty_like(x),
        torch.empty_like(x, dtype=torch.uint8),
        x.new_empty(blocks.ranges_shape(), dtype=torch.float32),
        x.new_empty(blocks.sides_shape(activation), dtype=torch.uint8),
    )


def unpack(codes: Tensor, *arguments: Any) -> Tensor:
    return torch.empty_like(codes, dtype=arguments[-1])


packed_sums = backward_sums


def packed_backward(grad: Tensor, codes: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(unpack(codes, grad.dtype) if is_wanted else None for is_wanted in arguments[-1])
