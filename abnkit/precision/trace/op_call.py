"""Describes what an op reads and writes, from its schema, and one call of that op."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.precision._private import is_composite, run_op, schema_of
from abnkit.precision.trace.findings import Finding, Kind, Operand, with_cure
from abnkit.precision.trace.op_location import OpLocation
from abnkit.precision.trace.scans import Extent, can_scan, extent_of

_ALLOCATING = re.compile(r"(new_)?empty(_like|_strided|_permuted)?")
# These ops fill their first argument, or read only its shape.
_IGNORE_FIRST_INPUT = re.compile(
    r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential|geometric)_"
    r"|.*_like|new_.*"
)
# The other results of these ops are workspace, which normally holds infinities or unset values.
_FIRST_RESULT_ONLY = re.compile(r"(?!.*backward)(.*attention.*|.*ctc_loss)")
_WORKSPACE = ("kept", "log_alpha", "logsumexp", "reserve", "workspace")
# BatchNorm's schemas do not declare that it writes to these.
STATISTICS = ("running_mean", "running_var")
# These kernels call matrix products, which autocast then changes. A custom op may do so too.
_CALL_OTHERS = re.compile(r"_transformer_encoder.*|_native_multi_head.*|affine_grid_generator")
CASTS = ("to_copy", "to", "copy")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")

Slot = tuple[int, str]  # It holds the position and the name of an argument or a result.


class Value(NamedTuple):
    """Holds a tensor that an op read or wrote. `item` is its index, if it was in a list."""

    name: str
    item: int | None
    tensor: Tensor


class Signature:
    def __init__(self, op: Any) -> None:
        self.op, schema, tags = op, schema_of(op), getattr(op, "tags", ())
        namespace, _, name = (schema.name if schema else f"::{op}").partition("::")
        arguments, returns = (schema.arguments, schema.returns) if schema else ((), ())
        self.is_abnkit = namespace.partition("_")[0] == "abnkit"  # Each build has a namespace.
        self.name = f"{'abnkit' if self.is_abnkit else namespace}.{name}"
        # The family of "aten.add_" is "add", and so is that of the foreach forms.
        self.family = name.removeprefix("_foreach_").strip("_")
        self.read: list[Slot] = []
        self.written: list[Slot] = []
        for position, argument in enumerate(arguments):
            declared = argument.alias_info is not None and argument.alias_info.is_write
            if declared or (argument.name in STATISTICS and "backward" not in name):
                self.written.append((position, argument.name))
            is_out = declared and (argument.is_out or argument.name == "out")
            is_template = position == 0 and _IGNORE_FIRST_INPUT.fullmatch(name)
            if not (is_out or is_template or argument.name in _WORKSPACE):
                self.read.append((position, argument.name))

        # Under inference_mode `to` is not decomposed, and its schema says it may return a view.
        fresh = [i for i, r in enumerate(returns) if r.alias_info is None or name == "to"]
        if _FIRST_RESULT_ONLY.fullmatch(name) or self.name == "abnkit.pure_forward":
            fresh = fresh[:1]
        elif self.name == "abnkit.forward":
            fresh = []
        self.results = [(i, returns[i].name or "output") for i in fresh]
        only_reshapes = torch.Tag.inplace_view in tags or name in ("_unsafe_view", "resize_")
        self.is_view = only_reshapes or not (fresh or self.written)
        self.allocates = _ALLOCATING.fullmatch(name) is not None
        self.is_pointwise = torch.Tag.pointwise in tags or self.family in CASTS
        self.is_collective = namespace in _COLLECTIVES
        # Nothing can be followed through a collective, or through an op such as `torch.cond`.
        self.is_opaque = self.is_collective or schema is None
        is_custom = _CALL_OTHERS.fullmatch(name) or not (self.is_abnkit or namespace == "aten")
        self.calls_others = bool(schema and (is_custom or is_composite(op)))
        # These ops treat each item of their lists separately.
        self.by_item = name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        self.is_random = torch.Tag.nondeterministic_seeded in tags
        is_pure = not (self.by_item or self.is_random)
        self.can_run_again = namespace == "aten" and len(returns) == 1 and is_pure

    def run(self, args: Any, kwargs: Any) -> Any:
        """Runs the op from a mode. New memory is zeroed, since its garbage might look like NaN."""
        returned = run_op(self.op, args, kwargs, self.calls_others)
        return returned.zero_() if self.allocates and can_scan(returned) else returned

    def feeds(self, given: Value, result: Value) -> bool:
        """Tells whether this input is used for this result."""
        return not self.by_item or given.item in (None, result.item)

    def results_in(self, returned: Any, wanted: Callable[[Any], bool] = can_scan) -> list[Value]:
        several = returned if type(returned) is tuple else (returned,)
        return tensors_in(self.results, several, {}, wanted)


signature_of = cache(Signature)


def arguments_in(slots: list[Slot], args: Any, kwargs: Any) -> list[tuple[str, Any]]:
    return [(name, args[i] if i < len(args) else kwargs.get(name)) for i, name in slots]


def tensors_in(
    slots: list[Slot], args: Any, kwargs: Any, wanted: Callable[[Any], bool] = can_scan
) -> list[Value]:
    values = []
    for name, argument in arguments_in(slots, args, kwargs):
        if wanted(argument):
            values.append(Value(name, None, argument))
        elif isinstance(argument, list | tuple):
            values += [Value(name, i, item) for i, item in enumerate(argument) if wanted(item)]
    return values


@dataclass
class OpCall:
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
        written = [value.tensor for value in self.written(wanted)]
        if all(slot in self.signature.read for slot in self.signature.written):
            return written
        storages = {tensor.untyped_storage() for tensor in written}
        return [x.tensor for x in self.inputs(wanted) if x.tensor.untyped_storage() in storages]

    def as_given(self, tensor: Tensor) -> Tensor:
        """Returns an input as it was before the op, if a copy of it was made."""
        return self.old_values.get(id(tensor), tensor)

    def extent_of(self, tensor: Tensor) -> Extent:
        return self.old_extents.get(id(tensor)) or extent_of(tensor)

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
