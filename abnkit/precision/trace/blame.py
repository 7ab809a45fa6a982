"""Decides whether an op is the cause of its non-finite results, or only passed them on.

An op whose inputs were finite is a suspect, and its results carry its name downstream. It is
excused if they turn out to be a mask, or are thrown away by a selection such as `torch.where`.
"""

import math
import re
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.precision.trace.cures import with_cure
from abnkit.precision.trace.findings import Finding, Kind, Operand, module_label
from abnkit.precision.trace.op_location import OpLocation
from abnkit.precision.trace.scans import Extent, can_scan, extent_of
from abnkit.precision.trace.signatures import Signature, Value, arguments_in, tensors_in
from abnkit.precision.trace.storage_states import StorageStates
from abnkit.precision.trace.suspects import Suspect, Suspects

_CASTS = ("to_copy", "to", "copy")
_LOGS = ("log", "log2", "log10")
_MAKE_MASKS = (*_CASTS, *_LOGS, "log1p", "add", "sub", "rsub", "mul", "div", "where")
_TAKE_MASKS = ("softmax", "attention", "logsumexp", "logaddexp", "transformer")
_SELECT = (
    *("where", "masked_fill", "nan_to_num", "index_put", "index", "masked_select"),
    *("clamp", "clamp_min", "clamp_max", "maximum", "minimum"),
)
_DIVIDE = ("div", "addcdiv", "reciprocal", "rsqrt", "pow", *_LOGS)
_SAYS_INFINITY = re.compile(r"(?<![a-z])inf(inity)?(?![a-z])", re.IGNORECASE)
_HAVE_POLES = ("log1p", "atanh", "logit")


class Before(NamedTuple):
    """What is known of the inputs that an op writes over, by their ids."""

    extents: dict[int, Extent]
    unset: set[int]  # from torch.empty, and being filled piece by piece
    infinite: Tensor | None  # where a pointwise op's input was


NOTHING_OVERWRITTEN = Before({}, set(), None)


class OpCall(NamedTuple):
    signature: Signature
    args: Any
    kwargs: Any
    location: OpLocation
    loss_scale: float
    before: Before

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
        finding = Finding(
            *(
                kind,
                self.signature.name,
                location.phase,
                location.module,
                location.source,
                tuple(operands),
            ),
            node=location.node,
            loss_scale=self.loss_scale if location.phase == "backward" else 1.0,
            **rest,
        )
        return with_cure(finding, self.signature.family)


class Blame:
    def __init__(self, states: StorageStates, suspects: Suspects) -> None:
        self._states, self._suspects = states, suspects

    def suspects_in(self, signature: Signature, args: Any, kwargs: Any) -> set[Suspect]:
        """Those that this op may excuse. Ask before it runs, since it may write over them."""
        family = signature.family
        if not self._suspects.all or not (family in _SELECT or _takes_masks(family)):
            return set()
        inputs = tensors_in(signature.read, args, kwargs)
        return {s for value in inputs for s in self._states.of(value.tensor).suspects}

    def excuse(self, family: str, suspects: set[Suspect], results: list[Extent]) -> None:
        if family in _SELECT:
            for suspect in suspects if all(extent.finite for extent in results) else ():
                suspect.excused = suspect.excused or suspect.finding.kind != "overflow"
            return
        masks = {suspect for suspect in suspects if suspect.may_be_a_mask}
        worked = all(extent.finite or extent.like_a_mask for extent in results)
        if worked or any(suspect.guilty for suspect in suspects - masks):
            for suspect in masks:
                suspect.excused = True

    def examine(self, call: OpCall, result: Value, extent: Extent) -> None:
        """Finds who is to answer for a non-finite result."""
        inputs = tensors_in(call.signature.read, call.args, call.kwargs)
        if call.signature.by_item:
            inputs = [value for value in inputs if value.item in (None, result.item)]
        read = [(t, call.before.extents.get(id(t)) or extent_of(t)) for _, _, t in inputs]
        bad = [(tensor, before) for tensor, before in read if not before.finite]
        carried = {s for tensor, _ in bad for s in self._states.of(tensor).suspects}
        if _takes_masks(call.signature.family):
            carried = {suspect for suspect in carried if suspect.guilty}

        given = [before for _, before in bad]
        given += [Extent(-abs(x), abs(x)) for _, x in call.numbers() if not math.isfinite(x)]
        explained = any(s.guilty and not s.may_be_a_mask for s in carried)
        if not explained and _adds_to(given, extent, call, inputs, result.tensor):
            suspect = self._suspect(call, inputs, result, extent, bool(given))
            if suspect.finding.kind == "overflow" or not any(s.guilty for s in carried):
                carried.add(self._suspects.add(suspect))
        elif carried:
            self._pass_on(call, carried, result.tensor, extent)
        elif self._suspects.unexplained is None and any(before.nan for _, before in bad):
            where = f" at {call.location.source}" if call.location.source else ""
            module = module_label(call.location.module)
            self._suspects.unexplained = f"{call.signature.name} in {module}{where}"
        self._states.of(result.tensor).suspects |= carried

    def examine_literal(self, location: OpLocation, tensor: Tensor) -> None:
        """`torch.tensor(528_392, dtype=torch.float16)` is infinite before any op sees it."""
        if tensor.dtype != torch.float16 or tensor.numel() != 1 or tensor.item() != math.inf:
            return
        if location.source is None or _SAYS_INFINITY.search(location.source.code):
            return
        head = ("torch.tensor", location.phase, location.module, location.source, ())
        finding = Finding("overflow", *head, Operand.of_tensor("output", tensor))
        suspect = self._suspects.add(Suspect(with_cure(finding, "literal")))
        self._states.of(tensor).suspects = frozenset([suspect])

    def _pass_on(self, call: OpCall, carried: set[Suspect], result: Tensor, extent: Extent) -> None:
        if call.location.in_abnkit and not _is_a_layers_result(call, result):
            return
        # Where a real fault has joined a mask, the mask is not the reason.
        real = {suspect for suspect in carried if not suspect.may_be_a_mask}
        for suspect in real or carried:
            suspect.excused = False
            if call.signature.family in ("sum", "mean") and result.numel() == 1:
                suspect.convicted = True

    def _suspect(
        self, call: OpCall, inputs: list[Value], result: Value, extent: Extent, given_inf: bool
    ) -> Suspect:
        family = call.signature.family
        output = Operand.of_tensor(result.name, result.tensor)
        counts = call.other_tensors() if call.signature.is_pointwise else []
        kind: Kind = "overflow" if output.infinite else "invalid value"
        if given_inf and (extent.nan or "loss" in family):
            kind = "invalid value"
        elif (family in _HAVE_POLES and output.infinite) or _divides_by_zero(call, inputs):
            kind = "division by zero"
        return Suspect(
            call.finding(kind, inputs + counts, output=output),
            may_be_a_mask=extent.like_a_mask and family in _MAKE_MASKS,
            # The reference backend ranks channels by ratios that may be 0 / 0.
            excused=call.location.in_abnkit and not _is_a_layers_result(call, result.tensor),
        )


def _takes_masks(family: str) -> bool:
    return family in ("exp", "amax", "max") or any(word in family for word in _TAKE_MASKS)


def _is_a_layers_result(call: OpCall, result: Tensor) -> bool:
    return call.signature.is_abnkit or (call.signature.family in _CASTS and result.dim() > 1)


def _adds_to(
    given: list[Extent], extent: Extent, call: OpCall, inputs: list[Value], result: Tensor
) -> bool:
    """Whether the result has a kind of non-finite value that the op was not given."""
    if any(before.nan for before in given):
        return False
    if not given or extent.nan:
        return True
    new_low = extent.low == -math.inf and all(before.low > -math.inf for before in given)
    new_high = extent.high == math.inf and all(before.high < math.inf for before in given)
    if not (new_low or new_high) or not call.signature.is_pointwise:
        return new_low or new_high
    # A mask may only have changed its sign.
    fresh = result.isinf()
    for _, _, tensor in inputs:
        before = call.before.infinite if id(tensor) in call.before.extents else tensor.isinf()
        if before is not None:
            fresh &= ~before.to(fresh.device)
    return bool(fresh.any())


def _divides_by_zero(call: OpCall, inputs: list[Value]) -> bool:
    family, numbers = call.signature.family, dict(call.numbers())
    if family not in _DIVIDE:
        return False
    inputs = inputs or call.other_tensors()
    if family == "pow" and numbers.get("exponent", -1) >= 0:
        return False
    if family == "div" and "other" in numbers:
        return numbers["other"] == 0
    if family == "pow" and "self" in numbers:
        return numbers["self"] == 0
    if family == "div" and (counts := [x for x in call.other_tensors() if x.name == "other"]):
        inputs = counts
    divisor = inputs[0 if family == "pow" else -1].tensor
    if earlier := call.before.extents.get(id(divisor)):
        return earlier.low <= 0 <= earlier.high
    return bool(torch.any(divisor == 0))
