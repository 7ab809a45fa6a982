"""Decides whether an op caused the inf or NaN in its result, or only passed it on."""

import math
import re
from dataclasses import replace

import torch
from torch import Tensor

from abnkit.precision.trace.candidates import Candidate, Mark, Marks
from abnkit.precision.trace.cures import with_cure
from abnkit.precision.trace.findings import Finding, Kind, Operand
from abnkit.precision.trace.op_call import OpCall
from abnkit.precision.trace.scans import Extent, extent_of
from abnkit.precision.trace.signatures import CASTS, Value

_LOGS = ("log", "log2", "log10")
_MAKE_MASKS = (*CASTS, *_LOGS, "log1p", "add", "sub", "rsub", "mul", "div", "where")
_DIVIDE = ("div", "addcdiv", "reciprocal", "rsqrt", "pow", *_LOGS)
_SAYS_INFINITY = re.compile(r"(?<![a-z])inf(inity)?(?![a-z])", re.IGNORECASE)
_HAVE_POLES = ("log1p", "atanh", "logit")


def own_marks(call: OpCall, result: Value, extent: Extent, inherited: Marks) -> Marks:
    """Marks those of the result's non-finite values that this op caused, if there are any."""
    inputs = [x for x in call.inputs() if call.signature.feeds(x, result)]
    read = [call.old_extents.get(id(t)) or extent_of(t) for _, _, t in inputs]
    given = [before for before in read if not before.finite]
    constants = [Extent(-abs(x), abs(x)) for _, x in call.numbers() if not math.isfinite(x)]

    where = ~result.tensor.isfinite()
    if given and call.signature.is_pointwise and not constants:
        fresh = where.clone()
        for _, _, tensor in inputs:
            if id(tensor) in call.old_values or id(tensor) not in call.old_extents:
                fresh &= call.as_given(tensor).isfinite().to(fresh.device)
        if fresh.any():
            return _marked(call, inputs, result, fresh, given_inf=False)
    given += constants
    if not given:
        return _marked(call, inputs, result, where, given_inf=False)
    if any(before.nan for before in given):
        return {}
    if extent.nan and not inherited:
        return _marked(call, inputs, result, result.tensor.isnan(), given_inf=True)
    if _has_new_sign(call, given, extent) and (not inherited or _only_masks(call, inherited)):
        return _marked(call, inputs, result, where, given_inf=True)
    return {}


def reads_nan(call: OpCall) -> bool:
    return any((call.old_extents.get(id(t)) or extent_of(t)).nan for _, _, t in call.inputs())


def float8_overflow(call: OpCall, given: Tensor, result: Tensor, extent: Extent) -> Finding | None:
    """Reports a cast to float8 that overflows, even if it saturates and leaves no infinity."""
    limits = torch.finfo(result.dtype)
    # Scaling by the largest value may pass the limit by a rounding error, which is harmless.
    if not extent.finite or extent.largest <= limits.max * (1 + limits.eps / 4):
        return None
    operand = Operand("input", given.dtype, tuple(given.shape), *extent)
    output = replace(Operand.of_tensor("output", result.float()), dtype=result.dtype)
    return replace(call.finding("overflow", [], output=output), inputs=(operand,))


def literal_marks(call: OpCall, tensor: Tensor) -> Marks:
    """Marks a constant too large for float16, which is infinite before any op sees it."""
    if tensor.dtype != torch.float16 or tensor.numel() != 1 or tensor.item() != math.inf:
        return {}
    location = call.location
    if location.source is None or _SAYS_INFINITY.search(location.source.code):
        return {}
    head = ("torch.tensor", location.phase, location.module, location.source, ())
    finding = Finding("overflow", *head, Operand.of_tensor("output", tensor))
    return {Candidate(with_cure(finding, "literal")): Mark(None, _least_overflow(tensor))}


def _marked(
    call: OpCall, inputs: list[Value], result: Value, where: Tensor, given_inf: bool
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
    # A kernel's sum of products may overflow in both directions, which gives NaN.
    grows = kind == "overflow" or (kind == "invalid value" and not call.signature.is_pointwise)
    is_layers_result = call.signature.is_abnkit or (family in CASTS and result.tensor.dim() > 1)
    candidate = Candidate(
        finding,
        may_be_a_mask=family in _MAKE_MASKS and bool((values == -math.inf).all()),
        is_internal=location.in_abnkit and not is_layers_result,
        is_scaled=grows and (finding.loss_scale > 1 or location.in_scaler),
    )
    return {candidate: Mark(where, _least_overflow(result.tensor))}


def _least_overflow(tensor: Tensor) -> float:
    limits = torch.finfo(tensor.dtype)
    return min(limits.max * (1 + limits.eps), torch.finfo(torch.float64).max)


def _only_masks(call: OpCall, inherited: Marks) -> bool:
    """Tells whether only masks reached the op. A loss is exempt, as it turns -inf into +inf."""
    return "loss" not in call.signature.family and all(x.may_be_a_mask for x in inherited)


def _has_new_sign(call: OpCall, given: list[Extent], extent: Extent) -> bool:
    """Tells whether an infinity of a new sign arose, other than by negating a mask."""
    new_low = extent.low == -math.inf and all(before.low > -math.inf for before in given)
    new_high = extent.high == math.inf and all(before.high < math.inf for before in given)
    return (new_low or new_high) and not call.signature.is_pointwise


def _divides_by_zero(call: OpCall, inputs: list[Value], where: Tensor) -> bool:
    family, numbers = call.signature.family, dict(call.numbers())
    if family not in _DIVIDE or (family == "pow" and numbers.get("exponent", -1) >= 0):
        return False
    name = {"div": "other", "addcdiv": "tensor2"}.get(family, "self")
    if name in numbers:
        return numbers[name] == 0
    operands = [*inputs, *call.other_tensors()]
    divisor = next((x for x in operands if x.name == name), operands[-1]).tensor
    if earlier := call.old_extents.get(id(divisor)):
        return earlier.low <= 0 <= earlier.high
    return bool(torch.any((divisor == 0).to(where.device) & where))
