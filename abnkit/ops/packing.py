"""Packs what backward needs into one or eight bits for each value, in plain PyTorch.

An octet is eight neighbouring values in memory, whichever channels they belong to. A value's bit
says on which side of the activation's kink it fell, so the kernels call these bits "sides".

With 1 bit, backward gets this in place of the residual:
mask     is uint8, with a byte for each octet. It holds the values' bits, lowest first.

With 8 bits, backward gets these in place of the input:
scales   is uint8, with a byte for each octet. It is the index of the first entry of `scale_table`
         that is as large as all the octet's normalised values.
codes    is uint8, with the shape and layout of x. The code `zero` means 0, and the `zero - 1` codes
         on either side reach to the scale. Code 0 means NaN, for a value that is not finite or too
         large. If the activation has a kink, `zero` is 64 and the top bit is the value's bit.
         Otherwise `zero` is 128.

The mask and the scales are (octets,) for a contiguous tensor and (octets, 1) for channels-last.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.layout import as_three_dims, outer_and_inner

OCTET = 8


def can_pack(x: Tensor) -> bool:
    """Returns whether `x` can be packed.

    Float64 is not, since its user wants precision. Nor is a contiguous tensor whose planes have 2
    to 7 values, which is less than an octet.
    """
    return x.dtype != torch.float64 and x.numel() > 0 and not 1 < outer_and_inner(x)[1] < OCTET


def can_pack_groups(x: Tensor) -> bool:
    """Returns `can_pack(x)`, unless a sample is tiny or starts in the middle of an octet."""
    positions = x.shape[2:].numel()
    is_whole = x.is_contiguous() or x.size(1) * positions % OCTET == 0
    return can_pack(x) and positions >= OCTET and is_whole


def octets_shape(x: Tensor) -> tuple[int, ...]:
    count = (x.numel() + OCTET - 1) // OCTET
    return (count,) if outer_and_inner(x)[1] > 1 else (count, 1)


def as_packed(saved: Tensor, mask_or_scales: Tensor) -> Tensor:
    """Restores the layout that `saved` was packed in, which an offloading hook may have changed."""
    if mask_or_scales.dim() == 1:
        return saved.contiguous()
    return saved.movedim(1, -1).contiguous().movedim(-1, 1)


def scale_table(device: torch.device) -> Tensor:
    """Returns 256 scales from 2^-84 to 2^87: 8 for each doubling from 2^-4 to 2^8, and else 1."""
    byte = torch.arange(256, dtype=torch.int32, device=device)
    return ((8 * byte - 7 * byte.clamp(80, 176) + 904) << 20).view(torch.float32)


def pack_mask(y: Tensor, x: Tensor, activation: int) -> Tensor:
    kink = ACTIVATIONS[activation].kink
    assert kink is not None
    bits = _as_octets(kink.is_off(y), x) * _bit_values(x)
    return bits.sum(1, dtype=torch.uint8).view(octets_shape(x))


def unpack_mask(mask: Tensor, x: Tensor) -> Tensor:
    """Returns a bool for each value of `x`."""
    return _from_octets(mask.view(-1, 1) & _bit_values(x) != 0, x)


def encode(normalised: Tensor, y: Tensor, x: Tensor, activation: int) -> tuple[Tensor, Tensor]:
    """Returns the scales and the codes."""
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
    """Returns the normalised input, and each value's bit if the activation has a kink."""
    zero = _zero(activation)
    levels = _as_octets(codes & (2 * zero - 1), codes).float()
    steps = (scale_table(codes.device) / (zero - 1))[scales.view(-1, 1).long()]
    return _from_octets(((levels - zero) * steps).where(levels > 0, torch.nan), codes), codes >= 128


def _zero(activation: int) -> int:
    return 128 if ACTIVATIONS[activation].kink is None else 64


def _bit_values(like: Tensor) -> Tensor:
    return 2 ** torch.arange(OCTET, dtype=torch.uint8, device=like.device)


def _as_octets(values: Tensor, x: Tensor) -> Tensor:
    """Returns the values as (octets, 8), in the order that `x` has in memory."""
    flat = (values if x.is_contiguous() else values.movedim(1, -1)).reshape(-1)
    return F.pad(flat, (0, -len(flat) % OCTET)).view(-1, OCTET)


def _from_octets(octets: Tensor, x: Tensor) -> Tensor:
    values = torch.empty_like(x, dtype=octets.dtype)
    as_three_dims(values).view(-1).copy_(octets.view(-1)[: x.numel()])
    return values
