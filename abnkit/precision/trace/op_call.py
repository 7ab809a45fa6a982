"""Describes one call of an op, with what its inputs were before it wrote over them."""

from typing import Any, NamedTuple

from torch import Tensor

from abnkit.precision.trace.cures import with_cure
from abnkit.precision.trace.findings import Finding, Kind, Operand
from abnkit.precision.trace.op_location import OpLocation
from abnkit.precision.trace.scans import Extent, can_scan
from abnkit.precision.trace.signatures import Signature, Value, arguments_in


class Before(NamedTuple):
    """Holds what is known of the inputs that an op writes over, by their ids."""

    extents: dict[int, Extent]
    unset: set[int]  # from torch.empty, and being filled piece by piece
    copies: dict[int, Tensor]  # only where the op meets a fault


NOTHING_OVERWRITTEN = Before({}, set(), {})


class OpCall(NamedTuple):
    op: Any
    signature: Signature
    args: Any
    kwargs: Any
    location: OpLocation
    loss_scale: float
    before: Before

    def as_given(self, tensor: Tensor) -> Tensor:
        return self.before.copies.get(id(tensor), tensor)

    def numbers(self) -> list[tuple[str, float]]:
        found = arguments_in(self.signature.read, self.args, self.kwargs)
        # A whole number is an operand in arithmetic, and a dimension or a flag anywhere else.
        kinds = (float, int) if self.signature.is_pointwise else (float,)
        return [(name, value) for name, value in found if type(value) in kinds]

    def other_tensors(self) -> list[Value]:
        found = arguments_in(self.signature.read, self.args, self.kwargs)
        return [Value(n, None, x) for n, x in found if isinstance(x, Tensor) and not can_scan(x)]

    def finding(self, kind: Kind, inputs: list[Value], **rest: Any) -> Finding:
        location = self.location
        operands = [
            *(Operand.of_tensor(n, t, self.before.extents.get(id(t))) for n, _, t in inputs),
            *(Operand.of_number(name, number) for name, number in self.numbers()),
        ]
        head = (kind, self.signature.name, location.phase, location.module, location.source)
        scale = self.loss_scale if location.phase == "backward" else 1.0
        finding = Finding(*head, tuple(operands), node=location.node, loss_scale=scale, **rest)
        return with_cure(finding, self.signature.family)
