"""Decides whether an op is the cause of its non-finite results, or only passed them on.

An op that is the cause becomes a candidate, and those results carry its mark downstream.
"""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from abnkit.precision.trace.candidates import Candidate, Candidates
from abnkit.precision.trace.cures import with_cure
from abnkit.precision.trace.findings import Finding, Kind, Operand, module_label
from abnkit.precision.trace.op_call import OpCall
from abnkit.precision.trace.op_location import OpLocation
from abnkit.precision.trace.scans import Extent, extent_of
from abnkit.precision.trace.signatures import CASTS, Value, tensors_in
from abnkit.precision.trace.storage_states import Mark, Marks

_LOGS = ("log", "log2", "log10")
_MAKE_MASKS = (*CASTS, *_LOGS, "log1p", "add", "sub", "rsub", "mul", "div", "where")
_DIVIDE = ("div", "addcdiv", "reciprocal", "rsqrt", "pow", *_LOGS)
_SAYS_INFINITY = re.compile(r"(?<![a-z])inf(inity)?(?![a-z])", re.IGNORECASE)
_HAVE_POLES = ("log1p", "atanh", "logit")


class CauseFinder:
    def __init__(self, candidates: Candidates) -> None:
        self._candidates = candidates

    def examine(self, call: OpCall, result: Value, extent: Extent, inherited: Marks) -> Marks:
        """Returns a mark for this op, if it caused some of the result's non-finite values."""
        inputs = tensors_in(call.signature.read, call.args, call.kwargs)
        if call.signature.by_item:
            inputs = [value for value in inputs if value.item in (None, result.item)]
        read = [call.before.extents.get(id(t)) or extent_of(t) for _, _, t in inputs]
        given = [before for before in read if not before.finite]
        constants = [Extent(-abs(x), abs(x)) for _, x in call.numbers() if not math.isfinite(x)]

        where = ~result.tensor.isfinite()
        if given and call.signature.is_pointwise and not constants:
            fresh = where.clone()
            for _, _, tensor in inputs:
                if id(tensor) in call.before.copies or id(tensor) not in call.before.extents:
                    fresh &= call.as_given(tensor).isfinite().to(fresh.device)
            if fresh.any():
                return self._add_candidate(call, inputs, result, fresh, given_inf=False)
        given += constants
        if not given:
            return self._add_candidate(call, inputs, result, where, given_inf=False)
        if any(before.nan for before in given):
            if not inherited and self._candidates.unexplained is None and not constants:
                at = f" at {call.location.source}" if call.location.source else ""
                module = module_label(call.location.module)
                self._candidates.unexplained = f"{call.signature.name} in {module}{at}"
        elif extent.nan and not inherited:
            return self._add_candidate(call, inputs, result, result.tensor.isnan(), given_inf=True)
        elif _has_new_sign(call, given, extent) and (not inherited or _only_masks(call, inherited)):
            return self._add_candidate(call, inputs, result, where, given_inf=True)
        return {}

    def examine_float8(
        self, call: OpCall, source: Tensor, result: Tensor, extent: Extent
    ) -> Candidate | None:
        """Reports a cast to float8 that overflows, even if it saturates and leaves no infinity."""
        limits = torch.finfo(result.dtype)
        # Scaling by the largest value may pass the limit by a rounding, which is harmless.
        if not extent.finite or max(-extent.low, extent.high) <= limits.max * (1 + limits.eps / 4):
            return None
        given = Operand("input", source.dtype, tuple(source.shape), *extent)
        output = replace(Operand.of_tensor("output", result.float()), dtype=result.dtype)
        candidate = Candidate(replace(call.finding("overflow", [], output=output), inputs=(given,)))
        self._candidates.confirm(self._candidates.add(candidate))
        return candidate

    def examine_literal(self, location: OpLocation, tensor: Tensor) -> Marks:
        """Reports a constant too large for float16, which is infinite before any op sees it."""
        if tensor.dtype != torch.float16 or tensor.numel() != 1 or tensor.item() != math.inf:
            return {}
        if location.source is None or _SAYS_INFINITY.search(location.source.code):
            return {}
        head = ("torch.tensor", location.phase, location.module, location.source, ())
        finding = Finding("overflow", *head, Operand.of_tensor("output", tensor))
        candidate = self._candidates.add(Candidate(with_cure(finding, "literal")))
        return {candidate: Mark(None, _least_overflow(tensor))}

    def _add_candidate(
        self, call: OpCall, inputs: list[Value], result: Value, where: Tensor, given_inf: bool
    ) -> Marks:
        family, location = call.signature.family, call.location
        values = result.tensor[where]
        counts = call.other_tensors() if call.signature.is_pointwise else []
        kind: Kind = "overflow" if values.isinf().any() else "invalid value"
        if given_inf and "loss" in family:
            kind = "invalid value"
        elif not given_inf and (
            (family in _HAVE_POLES and kind == "overflow") or _divides_by_zero(call, inputs, where)
        ):
            kind = "division by zero"
        output = Operand.of_tensor(result.name, result.tensor)
        finding = call.finding(kind, inputs + counts, output=output)
        # A kernel's sum of products may overflow both ways, which gives NaN.
        grows = kind == "overflow" or (kind == "invalid value" and not call.signature.is_pointwise)
        candidate = Candidate(
            finding,
            may_be_a_mask=family in _MAKE_MASKS and bool((values == -math.inf).all()),
            is_internal=location.in_abnkit and not _is_a_layers_result(call, result.tensor),
            is_scaled=grows and (finding.loss_scale > 1 or location.in_scaler),
        )
        return {self._candidates.add(candidate): Mark(where, _least_overflow(result.tensor))}


def _least_overflow(tensor: Tensor) -> float:
    limits = torch.finfo(tensor.dtype)
    return min(limits.max * (1 + limits.eps), torch.finfo(torch.float64).max)


def _is_a_layers_result(call: OpCall, result: Tensor) -> bool:
    return call.signature.is_abnkit or (call.signature.family in CASTS and result.dim() > 1)


def _only_masks(call: OpCall, inherited: Marks) -> bool:
    """Tells whether only masks reached the op. A loss is exempt, as it turns -inf into +inf."""
    return "loss" not in call.signature.family and all(s.may_be_a_mask for s in inherited)


def _has_new_sign(call: OpCall, given: list[Extent], extent: Extent) -> bool:
    """Tells whether an infinity of a new sign arose, other than by negating a mask."""
    new_low = extent.low == -math.inf and all(before.low > -math.inf for before in given)
    new_high = extent.high == math.inf and all(before.high < math.inf for before in given)
    return (new_low or new_high) and not call.signature.is_pointwise


def _divides_by_zero(call: OpCall, inputs: list[Value], where: Tensor) -> bool:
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
    return bool(torch.any((divisor == 0).to(where.device) & where))
