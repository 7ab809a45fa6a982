"""Works out which of an op's results are corrupted by an earlier op's inf or NaN.

Selections and pointwise ops are followed value by value. Where a pointwise op makes an overflow
finite again, it is run in float64 with a finite value there, to learn whether its answer was
right. Any other op spreads a wrong value to its whole result.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.precision._private import tree_map
from abnkit.precision.trace.marks import Candidate, Mark, Marks
from abnkit.precision.trace.op_call import CASTS, OpCall, Value
from abnkit.precision.trace.scans import can_scan, extent_of, has_values

# These ops only choose among the values of their data arguments.
_SELECT = {
    *("where", "masked_fill", "masked_select", "masked_scatter", "tril", "triu", "embedding"),
    *("index", "index_select", "index_put", "index_put_impl", "index_fill", "index_copy", "gather"),
    *("cat", "stack", "clone", "flip", "roll", "repeat", "constant_pad_nd"),
    *("slice_backward", "select_backward", "reshape", "contiguous", "flatten"),
}
_DATA = {"self", "other", "value", "values", "source", "tensors", "weight", "grad_output"}
_TAKE_MASKS = ("softmax", "attention", "logsumexp", "transformer")

Marked = list[tuple[Value, Marks]]  # It lists the inputs that earlier faults have reached.


class _AffectedInput(NamedTuple):
    """Holds an input, and the part of it that one candidate has corrupted."""

    value: Value
    given: Tensor  # These are its values before the op.
    where: Tensor
    floor: float

    @property
    def non_finite(self) -> Tensor:
        return self.where & ~self.given.isfinite()

    @property
    def wrong(self) -> Tensor:
        return self.where & self.given.isfinite()

    @property
    def like_a_mask(self) -> bool:
        return not (self.where & (self.given != -math.inf)).any()


def spread(call: OpCall, marked: Marked, result: Tensor) -> Marks:
    marks: Marks = {}
    signature, verdicts = call.signature, set()
    for candidate in sorted({x for _, on in marked for x in on}, key=lambda x: x.number):
        found = [(v, call.as_given(v.tensor), on[candidate]) for v, on in marked if candidate in on]
        if candidate.settled:  # One settled candidate is enough to explain an inf or NaN.
            explains = any(_is_non_finite(given) for _, given, _ in found)
            if candidate.is_fault not in verdicts and explains and _is_non_finite(result):
                verdicts.add(candidate.is_fault)
                marks[candidate] = Mark(None, 0.0)
            continue
        affected = [_AffectedInput(v, x, _union([m.where], x), m.floor) for v, x, m in found]
        if signature.can_run_again and signature.family in _SELECT and "out" not in call.kwargs:
            mark = _through_selection(call, affected, result)
        elif signature.can_run_again and signature.is_pointwise:
            mark = _through_pointwise(call, candidate, affected, result)
        else:
            mark = _through_any_op(call, candidate, affected, result)
        if mark.where is None or mark.where.any():
            marks[candidate] = mark
    return marks


def _through_selection(call: OpCall, affected: list[_AffectedInput], result: Tensor) -> Mark:
    """Finds the corrupted results of an op that only selects values.

    It runs the op on tensors that are 1 where the candidate's values are, and 0 elsewhere.
    """
    floor = min(part.floor for part in affected)
    choosers = [part.where for part in affected if part.value.name not in _DATA]
    if choosers and not call.signature.is_pointwise:
        return Mark(None, floor)
    corrupted = {id(part.value.tensor): part.where for part in affected}

    def indicator(data: Any) -> Any:
        if not isinstance(data, Tensor):
            return 0
        ones = torch.zeros_like(data, dtype=torch.float32)
        return ones.copy_(corrupted[id(data)]) if id(data) in corrupted else ones

    args, kwargs = list(call.args), dict(call.kwargs)
    for position, name in call.signature.read:
        if name in _DATA and position < len(args):
            args[position] = tree_map(indicator, args[position])
        elif name in _DATA and name in kwargs:
            kwargs[name] = indicator(kwargs[name])
    return Mark(_union([call.signature.op(*args, **kwargs) != 0, *choosers], result), floor)


def _through_pointwise(
    call: OpCall, candidate: Candidate, affected: list[_AffectedInput], result: Tensor
) -> Mark:
    floor, finite = min(part.floor for part in affected), result.isfinite()
    wrong = _union([part.wrong for part in affected], result)
    non_finite = _union([part.non_finite for part in affected], result)
    own = {id(part.value.tensor) for part in affected}
    inputs = call.inputs(has_values)
    others = [call.as_given(tensor) for _, _, tensor in inputs if id(tensor) not in own]
    if call.signature.family == "mul":  # A mask of zeros removes the wrong values.
        wrong &= ~_union([other == 0 for other in others], result)
    # Where a mask of -inf meets another input's NaN or +inf, that input is at fault.
    if all(part.like_a_mask for part in affected):
        non_finite &= ~_union([x.isnan() | (x == math.inf) for x in others], result)

    where, absorbed = wrong | (non_finite & ~finite), non_finite & finite
    if candidate.is_internal or not non_finite.any():
        return Mark(where, floor)
    if candidate.finding.kind != "overflow":  # Float64 would have given the same inf or NaN.
        is_garbage = not (can_scan(result) or result.dtype == torch.bool)
        return Mark(where | absorbed if is_garbage else where, floor)
    if any(tensor.is_complex() for tensor in (result, *(value.tensor for value in inputs))):
        return Mark(where | absorbed, floor)

    right = _without_overflow(call, affected).to(result.device).expand(result.shape)
    differs = right.to(result.dtype) != result
    if result.is_floating_point() and not candidate.may_be_a_mask:
        # Clamping to the dtype's range only hides the overflow.
        differs |= result.abs() >= floor / 2
    # The float64 result is still infinite where another op's overflow has met this one.
    sizes = right[non_finite & result.isinf()].double().abs()
    floor = float(sizes.nan_to_num(0, floor).min()) if sizes.numel() else floor
    return Mark(where | (absorbed & differs), floor)


def _without_overflow(call: OpCall, affected: list[_AffectedInput]) -> Tensor:
    """Runs the op in float64, with the smallest values that the infinities could stand for."""
    stand_ins = {}
    for part in affected:
        wide, floor = part.given.double(), part.floor
        finite = wide.nan_to_num(floor, floor, -floor)
        stand_ins[id(part.value.tensor)] = torch.where(part.where, finite, wide)
    if call.signature.family in CASTS:
        return next(iter(stand_ins.values()))

    def widened(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if value.is_floating_point() and id(value) in stand_ins:
            return stand_ins[id(value)]
        dtype = torch.float64 if value.is_floating_point() else value.dtype
        return call.as_given(value).to(dtype, copy=True)

    args, kwargs = tree_map(widened, (call.args, call.kwargs))
    right: Tensor = call.signature.op(*args, **kwargs)
    return right


def _through_any_op(
    call: OpCall, candidate: Candidate, affected: list[_AffectedInput], result: Tensor
) -> Mark:
    family = call.signature.family
    takes_masks = any(word in family for word in _TAKE_MASKS)
    floor = min(part.floor for part in affected) if takes_masks else 1.0
    nowhere = Mark(result.new_zeros((), dtype=torch.bool), floor)
    if any(part.wrong.any() for part in affected):
        return Mark(None, floor)
    is_mask = takes_masks and all(part.like_a_mask for part in affected)
    if is_mask and not all(extent_of(call.as_given(x)).high < math.inf for *_, x in call.inputs()):
        return nowhere  # Another input is at fault.
    if _is_non_finite(result):
        return Mark(~result.isfinite(), floor)
    # Arithmetic passes infinities on, so most ops with a finite result have not used them.
    is_single = len(call.signature.results) == 1
    counts = is_single and not can_scan(result)
    hides = counts or family.startswith("nan") or ("norm" in family and "backward" not in family)
    is_real = candidate.finding.kind == "overflow" and not candidate.is_internal
    # Only the main result counts, since a norm's statistics may be those of healthy channels.
    is_wrong = hides and is_real and (is_single or result.shape == call.args[0].shape)
    return Mark(None, floor) if is_wrong else nowhere


def _is_non_finite(tensor: Tensor) -> bool:
    return can_scan(tensor) and not extent_of(tensor).finite


def _union(parts: Sequence[Tensor | None], result: Tensor) -> Tensor:
    """Joins masks into one of the result's shape. As in a mark, None stands for all values."""
    union = torch.zeros_like(result, dtype=torch.bool)
    for part in parts:
        union |= True if part is None else part.to(union.device)
    return union
