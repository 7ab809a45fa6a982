"""Describes what each op reads and writes, from its schema and a few exceptions."""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.precision._private import is_composite, schema_of
from abnkit.precision.trace.scans import can_scan

_ALLOCATING = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?_")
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
_CALL_OTHERS = (
    "_transformer_encoder_layer_fwd",
    "_native_multi_head_attention",
    "affine_grid_generator",
)
CASTS = ("to_copy", "to", "copy")
_COLLECTIVES = ("c10d", "_c10d_functional", "c10d_functional")


class Slot(NamedTuple):
    position: int
    name: str


class Value(NamedTuple):
    """Holds a tensor that an op read or wrote. `item` is its index, if it was in a list."""

    name: str
    item: int | None
    tensor: Tensor


class Signature:
    def __init__(self, op: Any) -> None:
        schema, tags = schema_of(op), getattr(op, "tags", ())
        namespace, _, name = (schema.name if schema else f"::{op}").partition("::")
        arguments, returns = (schema.arguments, schema.returns) if schema else ((), ())
        self.is_abnkit = namespace.partition("_")[0] == "abnkit"  # Each build has a namespace.
        self.name = f"{'abnkit' if self.is_abnkit else namespace}.{name}"
        # The family of "aten.add_" is "add", and so is that of the foreach forms.
        self.family = name.removeprefix("_foreach_").strip("_")
        self.read: list[Slot] = []
        self.written: list[Slot] = []
        for position, argument in enumerate(arguments):
            slot = Slot(position, argument.name)
            declared = argument.alias_info is not None and argument.alias_info.is_write
            if declared or (slot.name in STATISTICS and "backward" not in name):
                self.written.append(slot)
            is_out = declared and (argument.is_out or slot.name == "out")
            is_template = position == 0 and _IGNORE_FIRST_INPUT.fullmatch(name)
            if not (is_out or is_template or slot.name in _WORKSPACE):
                self.read.append(slot)

        # Under inference_mode `to` is not decomposed, and its schema says it may return a view.
        fresh = [i for i, r in enumerate(returns) if r.alias_info is None or name == "to"]
        if _FIRST_RESULT_ONLY.fullmatch(name) or self.name == "abnkit.pure_forward":
            fresh = fresh[:1]
        elif self.name == "abnkit.forward":
            fresh = []
        self.results = [Slot(i, returns[i].name or "output") for i in fresh]
        only_reshapes = torch.Tag.inplace_view in tags or name == "_unsafe_view"
        self.is_view = only_reshapes or not (fresh or self.written)
        self.allocates = _ALLOCATING.fullmatch(name) is not None
        self.is_pointwise = torch.Tag.pointwise in tags or self.family in CASTS
        self.is_collective = namespace in _COLLECTIVES
        # Nothing can be followed through a collective, or through an op such as `torch.cond`.
        self.is_opaque = self.is_collective or schema is None
        is_custom = not (self.is_abnkit or namespace == "aten")
        self.calls_others = bool(schema) and (is_custom or name in _CALL_OTHERS or is_composite(op))
        # These ops treat each item of their lists separately.
        self.by_item = name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
        is_pure = not (self.by_item or torch.Tag.nondeterministic_seeded in tags)
        self.can_run_again = namespace == "aten" and len(returns) == 1 and is_pure

    def feeds(self, given: Value, result: Value) -> bool:
        """Tells whether this input is used for this result."""
        return not self.by_item or given.item in (None, result.item)

    def results_in(self, returned: Any, wanted: Callable[[Any], bool] = can_scan) -> list[Value]:
        several = returned if type(returned) is tuple else (returned,)
        return tensors_in(self.results, several, {}, wanted)


signature_of = cache(Signature)


def arguments_in(slots: list[Slot], args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    for position, name in slots:
        yield name, args[position] if position < len(args) else kwargs.get(name)


def tensors_in(
    slots: list[Slot], args: Any, kwargs: Any, wanted: Callable[[Any], bool] = can_scan
) -> list[Value]:
    values = []
    for position, name in slots:
        argument: Any = args[position] if position < len(args) else kwargs.get(name)
        if wanted(argument):
            values.append(Value(name, None, argument))
        elif isinstance(argument, list | tuple):
            values += [Value(name, i, item) for i, item in enumerate(argument) if wanted(item)]
    return values
