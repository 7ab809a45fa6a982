"""The two packed forms of what backward needs, in plain PyTorch.

An octet is eight neighbouring values in memory, whichever channels they belong to. A value's side
says whether its pre-activation was off the activation's main piece.

With 1 bit, in place of the residual:
sides    uint8, a byte for each octet: its values' sides, lowest bit first.

With 8 bits, in place of the input:
scales   uint8, a byte for each octet: the first of `scale_table` that covers its normalised values.
codes    uint8, shaped and laid out as x. The code `zero` is 0, and the `zero - 1` codes on either
         side reach to the scale. Code 0 is NaN, for a value that is not finite or that no scale
         covers. If the activation has a kink, `zero` is 64 and the top bit is the side; else 128.

Sides and scales are (octets,) for a planar tensor and (octets, 1) for an interleaved one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.layout import as_three_dims, outer_and_inner

OCTET = 8


def can_pack(x: Tensor) -> bool:
    """Float64 is chosen for its digits, and an octet may reach into two planes at most."""
    return x.dtype != torch.float64 and x.numel() > 0 and not 1 < outer_and_inner(x)[1] < OCTET


def can_pack_groups(x: Tensor) -> bool:
    """Each interleaved sample has to start an octet. Tiny ones are not worth a table each."""
    positions = x.shape[2:].numel()
    is_whole = x.is_contiguous() or x.size(1) * positions % OCTET == 0
    return can_pack(x) and positions >= OCTET and is_whole


def octets_shape(x: Tensor) -> tuple[int, ...]:
    count = (x.numel() + OCTET - 1) // OCTET
    return (count,) if outer_and_inner(x)[1] > 1 else (count, 1)


def as_packed(saved: Tensor, sides_or_scales: Tensor) -> Tensor:
    """`saved` in the layout that it was packed in, which a hook that offloaded it may have lost."""
    if sides_or_scales.dim() == 1:
        return saved.contiguous()
    return saved.movedim(1, -1).contiguous().movedim(-1, 1)


def scale_table(device: torch.device) -> Tensor:
    """From 2^-84 to 2^87: eight to an octave between 2^-4 and 2^8, and one to an octave outside."""
    byte = torch.arange(256, dtype=torch.int32, device=device)
    return ((8 * byte - 7 * byte.clamp(80, 176) + 904) << 20).view(torch.float32)


def pack_sides(y: Tensor, x: Tensor, activation: int) -> Tensor:
    kink = ACTIVATIONS[activation].kink
    assert kink is not None
    bits = _as_octets(kink.is_off(y), x) * _bit_values(x)
    return bits.sum(1, dtype=torch.uint8).view(octets_shape(x))


def sides_of(sides: Tensor, x: Tensor) -> Tensor:
    """A bool for each value of `x`."""
    return _from_octets(sides.view(-1, 1) & _bit_values(x) != 0, x)


def encode(normalised: Tensor, y: Tensor, x: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """The scales and the codes."""
    kink, zero, table = ACTIVATIONS[activation].kink, _zero(activation), scale_table(x.device)
    values = _as_octets(normalised, x)
    fits = values.abs() <= table[-1]
    scales = torch.searchsorted(table, values.abs().where(fits, 0).amax(1))
    steps = (values * ((zero - 1) / table)[scales, None]).round()
    codes = _from_octets((steps + zero).where(fits, 0).to(torch.uint8), x)
    if kink is not None:
        codes.add_(kink.is_off(y), alpha=128)
    return scales.to(torch.uint8).view(octets_shape(x)), codes


def decode(codes: Tensor, scales: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """The normalised input, and the sides if the activation has a kink."""
    zero = _zero(activation)
    levels = _as_octets(codes & (2 * zero - 1), codes).float()
    steps = (scale_table(codes.device) / (zero - 1))[scales.view(-1, 1).long()]
    return _from_octets(((levels - zero) * steps).where(levels > 0, torch.nan), codes), codes >= 128


def _zero(activation: int) -> int:
    return 128 if ACTIVATIONS[activation].kink is None else 64


def _bit_values(like: Tensor) -> Tensor:
    return 2 ** torch.arange(OCTET, dtype=torch.uint8, device=like.device)


def _as_octets(values: Tensor, x: Tensor) -> Tensor:
    """(octets, 8), in the order that `x` has in memory."""
    flat = (values if x.is_contiguous() else values.movedim(1, -1)).reshape(-1)
    return F.pad(flat, (0, -len(flat) % OCTET)).view(-1, OCTET)


def _from_octets(octets: Tensor, x: Tensor) -> Tensor:
    values = torch.empty_like(x, dtype=octets.dtype)
    as_three_dims(values).view(-1).copy_(octets.view(-1)[: x.numel()])
    return values
