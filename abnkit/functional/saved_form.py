"""Whether a call that saves its input leaves backward the bit mask of ops/packing.py."""

from torch import Tensor

from abnkit.functional.call import LayerCall, Options
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.backends import Backend
from abnkit.ops.packing import can_pack

_SIDE_GIVES_SLOPE = frozenset(CODES[a.name] for a in ACTIVATIONS if a.straight and a.kink)


def bits_to_save(call: LayerCall, backend: Backend) -> int:
    """Returns 1 if a bit for each value is saved in place of the residual, and else 0."""
    has_sides = call.residual is not None and call.options.activation in _SIDE_GIVES_SLOPE
    return int(has_sides and backend.saves_sides and can_pack(call.x))


def residual_to_save(residual: Tensor | None, options: Options, bits: int) -> Tensor | None:
    """Returns None where backward can find the activation's slope without the residual."""
    return None if bits or options.adds_last else residual
