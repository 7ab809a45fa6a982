"""Decides whether an op is at fault, because it caused an inf or NaN or refused a dtype."""

import linecache
import math
import re
import traceback
from dataclasses import replace
from types import FrameType, TracebackType

import torch
from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from abnkit._module_stack import modules_that_raised
from abnkit.precision._private import RUN_BACKWARD, unobserved
from abnkit.precision.trace.findings import Finding, Kind, Operand, error_summary, with_cure
from abnkit.precision.trace.marks import Candidate, Mark, Marks
from abnkit.precision.trace.op_call import CASTS, OpCall, Value
from abnkit.precision.trace.op_location import Locator
from abnkit.precision.trace.scans import Extent

_LOGS = ("log", "log2", "log10")
_MAKE_MASKS = (*CASTS, *_LOGS, "log1p", "add", "sub", "rsub", "mul", "div", "where")
_DIVIDE = ("div", "addcdiv", "reciprocal", "rsqrt", "pow", *_LOGS)
_SAYS_INFINITY = re.compile(r"(?<![a-z])inf(inity)?(?![a-z])", re.IGNORECASE)
_HAVE_POLES = ("log1p", "atanh", "logit")
_ABOUT_DTYPES = re.compile(
    r"dtype|scalar ?type|input type|\b(Half|BFloat16|b?float(16|32|64)|fp16|fp32)\b", re.IGNORECASE
)
_TOO_LARGE = re.compile(r"cannot be converted to type .* without overflow")
_MOST_SHOWN = 8


def own_marks(call: OpCall, result: Value, extent: Extent, inherited: Marks) -> Marks:
    """Returns marks for the result's inf and NaN values that this op caused, not inherited."""
    inputs = [x for x in call.inputs() if call.signature.feeds(x, result)]
    read = [call.extent_of(value.tensor) for value in inputs]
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
    """Tells whether the only infinities that reached the op may be masks of -inf.

    It is false for a loss, which turns -inf into +inf.
    """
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


def refused_by_op(call: OpCall, error: Exception) -> Finding | None:
    message = error_summary(error)
    too_large = _TOO_LARGE.search(message)
    if not (too_large or _ABOUT_DTYPES.search(message)):
        return None
    inputs = call.inputs(lambda x: isinstance(x, Tensor))[:_MOST_SHOWN]
    return call.finding("overflow" if too_large else "dtype mismatch", inputs, error=message)


def refused_in_python(error: Exception, locator: Locator) -> Finding | None:
    """Explains a dtype check that raised before any op ran, as attention's and an RNN's do."""
    frames = list(traceback.walk_tb(error.__traceback__))[::-1]
    call = _failed_call(error.__traceback__)
    checked = isinstance(error, RuntimeError | TypeError | ValueError | AssertionError)
    # A bare assert says what it is about only in its source.
    if not (checked and frames and _ABOUT_DTYPES.search(str(error) or call)):
        return None
    if not (tensors := next(filter(None, (_tensors_of(f, call) for f, _ in frames)), None)):
        return None
    owners = (frame.f_locals.get("self") for frame, _ in frames)
    node = next((owner for owner in owners if isinstance(owner, BackwardCFunction)), None)
    in_backward = any(frame.f_code is RUN_BACKWARD for frame, _ in frames)
    location = locator.locate(frames, modules_that_raised(error, in_backward), node)
    if in_backward and not location.recomputing:
        location = location._replace(phase="backward")
    with unobserved():
        inputs = tuple(Operand.of_tensor(name, x.detach()) for name, x in tensors.items())
    callee = re.match(r"([\w.]+)\(", call)
    op = callee[1] if callee else frames[0][0].f_code.co_qualname
    head = (op, location.phase, location.module, location.source, inputs, None, location.node)
    return with_cure(Finding("dtype mismatch", *head, error=error_summary(error)))


def _failed_call(tb: TracebackType | None) -> str:
    """Returns the source text of the innermost expression or statement."""
    last = traceback.extract_tb(tb)[-1]
    lines = linecache.getlines(last.filename)[(last.lineno or 1) - 1 : last.end_lineno]
    return "".join(lines).encode()[last.colno or 0 :].decode(errors="ignore").strip()


def _tensors_of(frame: FrameType, call: str) -> dict[str, Tensor]:
    """Returns the frame's tensors that the failed call names, or failing that all of them."""
    tensors = {name: x for name, x in frame.f_locals.items() if isinstance(x, Tensor)}
    if isinstance(module := frame.f_locals.get("self"), nn.Module):
        own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        tensors |= {name: tensor for name, tensor in own if name not in tensors}
    words = set() if call.startswith("raise") else set(re.findall(r"\w+", call))
    named = {name: tensor for name, tensor in tensors.items() if name in words}
    return dict(list((named or tensors).items())[:_MOST_SHOWN])
