"""Turns an error about dtypes, or about a constant that does not fit, into a finding."""

import linecache
import re
import traceback
from types import FrameType, TracebackType

from torch import Tensor, nn
from torch.autograd.function import BackwardCFunction

from abnkit._module_stack import modules_that_raised
from abnkit.precision._private import RUN_BACKWARD, unobserved
from abnkit.precision.trace.cures import with_cure
from abnkit.precision.trace.findings import Finding, Operand
from abnkit.precision.trace.op_call import OpCall
from abnkit.precision.trace.op_location import Locator

_ABOUT_DTYPES = re.compile(
    r"dtype|scalar ?type|input type|\b(Half|BFloat16|b?float(16|32|64)|fp16|fp32)\b", re.IGNORECASE
)
_TOO_LARGE = re.compile(r"cannot be converted to type .* without overflow")
_MOST_SHOWN = 8


def refused_by_op(call: OpCall, error: Exception) -> Finding | None:
    message = _first_line(error)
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
    location = locator.on_stack(frames, modules_that_raised(error, in_backward), node)
    if in_backward and not location.recomputing:
        location = location._replace(phase="backward")
    with unobserved():
        inputs = tuple(Operand.of_tensor(name, x.detach()) for name, x in tensors.items())
    callee = re.match(r"([\w.]+)\(", call)
    op = callee[1] if callee else frames[0][0].f_code.co_qualname
    head = (op, location.phase, location.module, location.source, inputs)
    return with_cure(Finding("dtype mismatch", *head, node=location.node, error=_first_line(error)))


def _first_line(error: Exception) -> str:
    return str(error).partition("\n")[0] or type(error).__name__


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
