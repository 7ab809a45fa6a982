"""Describes one call of an op, and remembers the inputs that the op overwrites."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from abnkit.precision.trace.cures import with_cure
from abnkit.precision.trace.findings import Finding, Kind, Operand
from abnkit.precision.trace.op_location import OpLocation
from abnkit.precision.trace.scans import Extent, can_scan
from abnkit.precision.trace.signatures import Signature, Value, arguments_in, tensors_in


@dataclass
class OpCall:
    op: Any
    signature: Signature
    args: Any
    kwargs: Any
    location: OpLocation
    loss_scale: float
    # These hold the range, and sometimes a copy, of each overwritten input, by the input's id.
    old_extents: dict[int, Extent] = field(default_factory=dict)
    old_values: dict[int, Tensor] = field(default_factory=dict)

    def inputs(self, wanted: Callable[[Any], bool] = can_scan) -> list[Value]:
        return tensors_in(self.signature.read, self.args, self.kwargs, wanted)

    def written(self, wanted: Callable[[Any], bool]) -> list[Value]:
        return tensors_in(self.signature.written, self.args, self.kwargs, wanted)

    def overwritten(self, wanted: Callable[[Any], bool]) -> list[Tensor]:
        """Returns the inputs that the op overwrites, including one that is also passed as `out`."""
        starts = {_start_of(value.tensor) for value in self.written(wanted)}
        return [x.tensor for x in self.inputs(wanted) if _start_of(x.tensor) in starts]

    def as_given(self, tensor: Tensor) -> Tensor:
        """Returns an input as it was before the op, if a copy of it was made."""
        return self.old_values.get(id(tensor), tensor)

    def numbers(self) -> list[tuple[str, float]]:
        found = arguments_in(self.signature.read, self.args, self.kwargs)
        # An integer is an operand in arithmetic, but a dimension or a flag in any other op.
        kinds = (float, int) if self.signature.is_pointwise else (float,)
        return [(name, value) for name, value in found if type(value) in kinds]

    def other_tensors(self) -> list[Value]:
        """Returns the inputs that the tracer does not scan, such as integers and float8."""
        return self.inputs(lambda x: isinstance(x, Tensor) and not can_scan(x))

    def finding(self, kind: Kind, inputs: list[Value], **rest: Any) -> Finding:
        location = self.location
        operands = [
            *(Operand.of_tensor(n, t, self.old_extents.get(id(t))) for n, _, t in inputs),
            *(Operand.of_number(name, number) for name, number in self.numbers()),
        ]
        head = (kind, self.signature.name, location.phase, location.module, location.source)
        scale = self.loss_scale if location.phase == "backward" else 1.0
        finding = Finding(*head, tuple(operands), node=location.node, loss_scale=scale, **rest)
        return with_cure(finding, self.signature.family)


def _start_of(tensor: Tensor) -> tuple[object, int]:
    """Stands in for `data_ptr`, which a converted model would take for a write."""
    return tensor.untyped_storage(), tensor.storage_offset()
