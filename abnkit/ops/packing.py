"""The format of an input that is kept in 8 bits, and its ops in plain PyTorch.

A tensor is (images, C, positions); with one position an image, as in (N, C), its rows are the
positions of a single image. Each image is cut into blocks of BLOCK positions.

codes    uint8, shaped and laid out as x
ranges   float32 (blocks, 2, C): `low` and `step`, so that x - mean is about low + code * step.
         A block that is not finite has a range that is not, so all of it reads as NaN.
sides    uint8 (runs, bytes): a bit for each value, lowest first, set where the pre-activation was
         off the activation's main piece. A run is contiguous in memory: one channel of an image if
         planar, else the channels of one position. It has no bytes if the activation has no kink.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from abnkit.ops import formulas
from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.formulas import per_channel
from abnkit.ops.layout import outer_and_inner

BLOCK = 256


class Blocks(NamedTuple):
    images: int
    channels: int
    positions: int
    planar: bool

    @classmethod
    def of(cls, x: Tensor) -> "Blocks":
        outer, inner = outer_and_inner(x)
        images = x.size(0) if outer * inner > x.size(0) else 1
        return cls(images, x.size(1), outer * inner // images, inner > 1)

    @property
    def per_image(self) -> int:
        return (self.positions + BLOCK - 1) // BLOCK

    @property
    def runs(self) -> tuple[int, int]:
        """Their number and length."""
        if self.planar:
            return self.images * self.channels, self.positions
        return self.images * self.positions, self.channels

    def ranges_shape(self) -> tuple[int, int, int]:
        return self.images * self.per_image, 2, self.channels

    def sides_shape(self, activation: int) -> tuple[int, int]:
        count, length = self.runs
        return count, 0 if ACTIVATIONS[activation].kink is None else (length + 7) // 8

    def as_runs(self, x: Tensor) -> Tensor:
        return (x if self.planar else x.movedim(1, -1)).reshape(self.runs)

    def by_position(self, x: Tensor) -> Tensor:
        """(images, positions, C)"""
        return x.movedim(1, -1).reshape(self.images, self.positions, self.channels)

    def spread(self, by_block: Tensor, like: Tensor) -> Tensor:
        """Each value's entry of a (blocks, C) tensor."""
        blocks = by_block.view(self.images, self.per_image, self.channels)
        by_position = blocks.repeat_interleave(BLOCK, dim=1)[:, : self.positions]
        return by_position.reshape(like.movedim(1, -1).shape).movedim(-1, 1)


def is_worth_packing(x: Tensor) -> bool:
    """Float64 is chosen for its digits, and on tiny planes the ranges outweigh the saving."""
    return x.dtype != torch.float64 and Blocks.of(x).positions * (x.element_size() - 1) >= 12


def pack(
    x: Tensor,
    residual: Tensor | None,
    table: Tensor,
    activation: int,
    param: float,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    blocks, act = Blocks.of(x), ACTIVATIONS[activation]
    y = formulas.pre_activation(x, residual, *table)
    centred = x.float() - per_channel(table[0], y)

    # The last position stands in for those that a last block lacks.
    places = torch.arange(blocks.per_image * BLOCK, device=x.device).clamp(max=blocks.positions - 1)
    cut = blocks.by_position(centred)[:, places].view(-1, BLOCK, blocks.channels)
    low, high = cut.amin(1), cut.amax(1)
    low = low.masked_fill(~cut.isfinite().all(1), -torch.inf)
    step = (high / 2 - low / 2) * (2 / 255)
    steps = (centred - blocks.spread(low, x)) / blocks.spread(step, x)
    codes = torch.empty_like(x, dtype=torch.uint8).copy_((steps + 0.5).nan_to_num(0).clamp(0, 255))

    count, size = blocks.sides_shape(activation)
    sides = codes.new_empty((count, size))
    if act.kink is not None:
        off = F.pad(blocks.as_runs(act.kink.is_off(y)), (0, -blocks.runs[1] % 8))
        sides.copy_((off.reshape(count, size, 8) * _bit_values(x)).sum(2))
    out = torch.empty_like(x).copy_(act.value(y, param))
    return out, codes, torch.stack([low, step], 1), sides


def unpack(
    codes: Tensor,
    residual: Tensor | None,
    table: Tensor,
    ranges: Tensor,
    activation: int,
    param: float,
    dtype: torch.dtype,
) -> Tensor:
    _, y = _decode(codes, residual, table, ranges, dtype)
    return torch.empty_like(codes, dtype=dtype).copy_(ACTIVATIONS[activation].value(y, param))


def packed_sums(grad: Tensor, codes: Tensor, *saved: Tensor | float | None) -> Tensor:
    return formulas.gradient_sums(*recover(grad, codes, *saved))  # type: ignore[arg-type]


def packed_backward(
    grad: Tensor,
    codes: Tensor,
    residual: Tensor | None,
    table: Tensor,
    ranges: Tensor,
    sides: Tensor,
    activation: int,
    param: float,
    sums: Tensor | None,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    normalised, grad_y = recover(grad, codes, residual, table, ranges, sides, activation, param)
    grad_x = formulas.input_gradient(normalised, grad_y, table, sums)
    return tuple(
        torch.empty_like(codes, dtype=grad.dtype).copy_(value) if is_wanted else None
        for value, is_wanted in zip((grad_x, grad_y), wanted, strict=True)
    )


def _bit_values(like: Tensor) -> Tensor:
    return 2 ** torch.arange(8, dtype=torch.uint8, device=like.device)


def _decode(
    codes: Tensor,
    residual: Tensor | None,
    table: Tensor,
    ranges: Tensor,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The normalised input, and the pre-activation."""
    low, step = (Blocks.of(codes).spread(part.contiguous(), codes) for part in ranges.unbind(1))
    centred, (mean, *rest) = low + codes * step, table
    remainder = mean - mean.float()
    addend = None if residual is None else residual.to(dtype)
    return (
        formulas.pre_activation(centred, None, remainder, rest[0]),
        formulas.pre_activation(centred, addend, remainder, *rest),
    )


def recover(
    grad: Tensor,
    codes: Tensor,
    residual: Tensor | None,
    table: Tensor,
    ranges: Tensor,
    sides: Tensor,
    activation: int,
    param: float,
) -> tuple[Tensor, Tensor]:
    """The normalised input, and the gradient before the activation."""
    blocks, act = Blocks.of(codes), ACTIVATIONS[activation]
    normalised, y = _decode(codes, residual, table, ranges, grad.dtype)
    if act.kink is None:
        return normalised, act.backward(grad.float(), y, param)
    off = torch.empty_like(codes, dtype=torch.bool)
    bits = (sides.unsqueeze(2) & _bit_values(sides)).flatten(1)
    blocks.as_runs(off).copy_(bits[:, : blocks.runs[1]] != 0)
    return normalised, grad.float() * act.kink.slope(off, y, param)
