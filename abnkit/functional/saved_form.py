"""Whether a call that saves its input leaves backward one of the forms of ops/packing.py."""

from torch import Tensor

from abnkit.functional.call import LayerCall, Options
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.backends import Backend
from abnkit.ops.packing import can_pack
from abnkit.remat.scope import Scope

_SIDE_GIVES_SLOPE = frozenset(CODES[a.name] for a in ACTIVATIONS if a.straight and a.kink)


def bits_to_save(call: LayerCall, scope: Scope | None, backend: Backend) -> int:
    """8 in place of the input, 1 in place of the residual, or 0 for the tensors themselves."""
    if scope is not None and scope.bits and can_pack(call.x):
        return 8
    has_sides = call.residual is not None and call.options.activation in _SIDE_GIVES_SLOPE
    return int(has_sides and backend.saves_sides and can_pack(call.x))


def residual_to_save(residual: Tensor | None, options: Options, bits: int) -> Tensor | None:
    """None where backward can find the activation's slope without it."""
    is_known = ACTIVATIONS[options.activation].straight if bits else options.adds_last
    return None if is_known else residual
