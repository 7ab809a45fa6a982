"""Describes what each op reads and writes, from its schema and a few exceptions."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.precision._private import is_composite, schema_of
from abnkit.precision.trace.scans import can_scan

_ALLOCATING = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?_")
_FILLING = re.compile(
    r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential|geometric)_"
)
# These ops read only the shape of their first argument.
_SHAPED_LIKE = re.compile(r".*_like|new_.*")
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


@dataclass(frozen=True)
class Signature:
    name: str  # An example is "aten.add_".
    family: str = ""  # An example is "add", which covers the in-place and foreach forms too.
    read: tuple[Slot, ...] = ()
    written: tuple[Slot, ...] = ()
    results: tuple[Slot, ...] = ()
    is_view: bool = False
    allocates: bool = False
    is_collective: bool = False
    is_pointwise: bool = False
    is_abnkit: bool = False
    calls_others: bool = False
    can_run_again: bool = False  # It has no effect but its one result.
    by_item: bool = False  # It treats each item of its lists separately, as foreach ops do.

    @property
    def is_opaque(self) -> bool:
        """Nothing can be followed through a collective, or through an op such as `torch.cond`."""
        return self.is_collective or not self.family

    def feeds(self, given: Value, result: Value) -> bool:
        """Tells whether this input is used for this result."""
        return not self.by_item or given.item in (None, result.item)

    def results_in(self, returned: Any, wanted: Callable[[Any], bool] = can_scan) -> list[Value]:
        several = returned if type(returned) is tuple else (returned,)
        return tensors_in(self.results, several, {}, wanted)


@cache
def signature_of(op: Any) -> Signature:
    if (schema := schema_of(op)) is None:
        return Signature(str(op))
    namespace, name = schema.name.split("::")
    is_abnkit = namespace.partition("_")[0] == "abnkit"  # Each build has its own namespace.
    family = name.removeprefix("_foreach_").strip("_")
    read, written = [], []
    for position, argument in enumerate(schema.arguments):
        slot = Slot(position, argument.name)
        declared = argument.alias_info is not None and argument.alias_info.is_write
        if declared or (slot.name in STATISTICS and "backward" not in name):
            written.append(slot)
        unread = (
            slot.name in _WORKSPACE
            or (declared and (argument.is_out or slot.name == "out"))
            or (position == 0 and (_FILLING.fullmatch(name) or _SHAPED_LIKE.fullmatch(name)))
        )
        if not unread:
            read.append(slot)

    # Under inference_mode `to` is not decomposed, and its schema says that it may return a view.
    fresh = [i for i, r in enumerate(schema.returns) if r.alias_info is None or name == "to"]
    if _FIRST_RESULT_ONLY.fullmatch(name) or (is_abnkit and name == "pure_forward"):
        fresh = fresh[:1]
    elif is_abnkit and name == "forward":
        fresh = []
    by_item = name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
    is_custom = not (is_abnkit or namespace == "aten")
    return Signature(
        name=f"{'abnkit' if is_abnkit else namespace}.{name}",
        family=family,
        read=tuple(read),
        written=tuple(written),
        results=tuple(Slot(i, schema.returns[i].name or "output") for i in fresh),
        is_view=not (fresh or written)
        or torch.Tag.inplace_view in op.tags
        or name == "_unsafe_view",
        allocates=_ALLOCATING.fullmatch(name) is not None,
        is_collective=namespace in _COLLECTIVES,
        is_pointwise=torch.Tag.pointwise in op.tags or family in CASTS,
        is_abnkit=is_abnkit,
        calls_others=name in _CALL_OTHERS or is_custom or is_composite(op),
        can_run_again=namespace == "aten"
        and len(schema.returns) == 1
        and not (by_item or torch.Tag.nondeterministic_seeded in op.tags),
        by_item=by_item,
    )


def arguments_in(slots: tuple[Slot, ...], args: Any, kwargs: Any) -> Iterator[tuple[str, Any]]:
    for position, name in slots:
        yield name, args[position] if position < len(args) else kwargs.get(name)


def tensors_in(
    slots: tuple[Slot, ...], args: Any, kwargs: Any, wanted: Callable[[Any], bool] = can_scan
) -> list[Value]:
    values = []
    for position, name in slots:
        argument: Any = args[position] if position < len(args) else kwargs.get(name)
        if wanted(argument):
            values.append(Value(name, None, argument))
        elif isinstance(argument, list | tuple):
            values += [Value(name, i, item) for i, item in enumerate(argument) if wanted(item)]
    return values
