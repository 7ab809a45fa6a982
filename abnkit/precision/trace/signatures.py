"""Describes what each op reads and writes, from its schema and a few exceptions."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.precision._private import schema_of
from abnkit.precision.trace.scans import can_scan

_ALLOCATING = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize(_as)?_")
_FILLING = re.compile(
    r"(_foreach_)?(copy|fill|zero|normal|uniform|bernoulli|random|exponential|geometric)_"
)
# These read only their first argument's shape.
_SHAPED_LIKE = re.compile(r".*_like|new_.*")
# Their other results are workspace, with infinities or unset values in normal use.
_FIRST_RESULT_ONLY = re.compile(r"(?!.*backward)(.*attention.*|.*ctc_loss)")
_WORKSPACE = ("kept", "log_alpha", "logsumexp", "reserve", "workspace")
# BatchNorm's schemas do not declare that it writes to these.
STATISTICS = ("running_mean", "running_var")
# Kernels that call matrix products, which autocast then changes. A custom op may do so too.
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
    """A tensor that an op read or wrote. `item` is its place in a list."""

    name: str
    item: int | None
    tensor: Tensor


@dataclass(frozen=True)
class Signature:
    name: str  # such as "aten.add_"
    family: str  # such as "add", for its in-place and foreach forms too
    read: tuple[Slot, ...]
    written: tuple[Slot, ...]
    results: tuple[Slot, ...]
    reads_all_it_writes: bool
    is_view: bool
    allocates: bool
    is_collective: bool
    is_pointwise: bool
    is_abnkit: bool
    calls_others: bool
    can_run_again: bool  # on other values, with no effect but its one result
    by_item: bool  # each item of its lists is a call of its own


@cache
def signature_of(op: Any) -> Signature | None:
    if (schema := schema_of(op)) is None:
        return None
    namespace, name = schema.name.split("::")
    is_abnkit = namespace.partition("_")[0] == "abnkit"  # each build has a namespace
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

    # Under inference_mode `to` arrives whole, and its schema says that it may return a view.
    fresh = [i for i, r in enumerate(schema.returns) if r.alias_info is None or name == "to"]
    if _FIRST_RESULT_ONLY.fullmatch(name) or (is_abnkit and name == "pure_forward"):
        fresh = fresh[:1]
    elif is_abnkit and name == "forward":
        fresh = []
    by_item = name.startswith(("_foreach_", "_fused_", "_amp_foreach_"))
    return Signature(
        name=f"{'abnkit' if is_abnkit else namespace}.{name}",
        family=family,
        read=tuple(read),
        written=tuple(written),
        results=tuple(Slot(i, schema.returns[i].name or "output") for i in fresh),
        reads_all_it_writes=set(written) <= set(read),
        is_view=not (fresh or written)
        or torch.Tag.inplace_view in op.tags
        or name == "_unsafe_view",
        allocates=_ALLOCATING.fullmatch(name) is not None,
        is_collective=namespace in _COLLECTIVES,
        is_pointwise=torch.Tag.pointwise in op.tags or family in CASTS,
        is_abnkit=is_abnkit,
        calls_others=name in _CALL_OTHERS or not (is_abnkit or namespace == "aten"),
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


def overwritten_among(
    written: list[Value], signature: Signature, args: Any, kwargs: Any
) -> list[Tensor]:
    """Returns the inputs that an op writes over, including one that is also passed as `out`."""
    if signature.reads_all_it_writes:
        return [value.tensor for value in written]
    addresses = {value.tensor.data_ptr() for value in written}
    read = tensors_in(signature.read, args, kwargs)
    return [value.tensor for value in read if value.tensor.data_ptr() in addresses]
