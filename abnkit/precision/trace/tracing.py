"""`trace_precision`: looks at what every op returns, below autograd and autocast."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._module_stack import tracking_modules
from abnkit._torch_private import is_view
from abnkit.precision._private import DispatchMode, callers_autocast, current_node
from abnkit.precision.trace.blame import NOTHING_OVERWRITTEN, Before, Blame, OpCall
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.gradients import GradientRanges
from abnkit.precision.trace.op_location import Locator, OpLocation
from abnkit.precision.trace.ranges import Tallies
from abnkit.precision.trace.refusals import refused_by_op, refused_in_python
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import Extent, can_scan
from abnkit.precision.trace.signatures import (
    STATISTICS,
    Signature,
    Value,
    overwritten_among,
    signature_of,
    tensors_in,
)
from abnkit.precision.trace.storage_states import StorageStates
from abnkit.precision.trace.suspects import Suspect, Suspects

_NOTE = "abnkit.trace_precision: "


@contextmanager
def trace_precision(model: nn.Module) -> Iterator[PrecisionReport]:
    """Watches what runs inside the block: forward, loss, backward and the optimizer.

        with abnkit.trace_precision(model) as report:
            criterion(model(x), y).backward()
        print(report)

    `report.first` is the first op that made values non-finite or refused a dtype, or None. An
    error is raised as usual, with the finding as a note. From a float32 step, `report.layers`
    and `report.safe_loss_scales` say what float16 would do. Compiled code runs eagerly.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace_precision takes an nn.Module, got {type(model).__name__}")
    suspects, tallies = Suspects(), Tallies()
    tracer = _Tracer(model, suspects, tallies)
    with tracking_modules():
        try:
            with torch.compiler.set_stance("force_eager"), tracer:
                yield PrecisionReport(suspects, tallies)
        except Exception as error:
            if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
                tracer.note_refusal(error, refused_in_python(error, tracer.locator))
            raise
        finally:
            tracer.gradients.release()


class _Tracer(DispatchMode):
    def __init__(self, model: nn.Module, suspects: Suspects, tallies: Tallies) -> None:
        super().__init__()
        self._suspects, self._tallies, self._states = suspects, tallies, StorageStates()
        self._blame = Blame(self._states, suspects)
        self.locator = Locator(model)
        self.gradients = GradientRanges(self.locator, self._states, tallies)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signature, node = signature_of(op), current_node()
        if node is not None:
            self.gradients.watch_from(node)
        if signature is None or signature.is_collective:
            for value in tensors_in(signature.read, args, kwargs) if signature else ():
                self._states.of(value.tensor).extent = None  # it writes later, on its own
            return op(*args, **kwargs)
        caller, location = sys._getframe().f_back, None
        if not self.locator.can_wait(caller, node):
            location = self.locator.here(caller, node)
            changes_a_view = bool(signature.written) and can_scan(args[0]) and is_view(args[0])
            self.locator.note_new_nodes(location, changes_a_view)
            if node is None:
                self._follow_loss_scale(signature, location, args)
            if signature.family == "lift_fresh" and can_scan(args[0]):
                self._blame.examine_literal(location, args[0])
        if signature.is_view or signature.allocates:
            return self._run_unscanned(op, signature, args, kwargs)
        return self._run_scanned(op, signature, args, kwargs, location)

    def note_refusal(self, error: Exception, finding: Finding | None) -> None:
        if finding is not None:
            self._suspects.add(Suspect(finding, convicted=True))
            error.add_note(f"{_NOTE}{finding}")

    def _run_unscanned(self, op: Any, signature: Signature, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if signature.allocates and can_scan(result):
            state = self._states.of(result)
            state.unset, state.extent = True, None
        return result

    def _run_scanned(
        self, op: Any, signature: Signature, args: Any, kwargs: Any, location: OpLocation | None
    ) -> Any:
        written = tensors_in(signature.written, args, kwargs) if signature.written else []
        before = self._before(signature, written, args, kwargs) if written else NOTHING_OVERWRITTEN
        suspects = self._blame.suspects_in(signature, args, kwargs)
        try:
            if signature.calls_others:
                with callers_autocast(op):
                    returned = op(*args, **kwargs)
            else:
                returned = op(*args, **kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            call = self._call(signature, args, kwargs, before, None)
            self.note_refusal(error, refused_by_op(call, error))
            raise

        if not signature.reads_all_it_writes:
            written = tensors_in(signature.written, args, kwargs)  # `out` may have grown
        several = returned if type(returned) is tuple else (returned,)
        results = tensors_in(signature.results, several, {})
        results += [value for value in written if id(value.tensor) not in before.unset]
        extents = [self._states.scan(value.tensor) for value in results]
        if suspects:
            self._blame.excuse(signature.family, suspects, extents)
        for value, extent in zip(results, extents, strict=True):
            if not extent.finite:
                call = self._call(signature, args, kwargs, before, value.tensor)
                self._blame.examine(call, value, extent)
        if location and location.module is not None and location.phase == "forward":
            self._tally(signature, location, results, extents)
        return returned

    def _before(self, signature: Signature, written: list[Value], args: Any, kwargs: Any) -> Before:
        extents, unset, infinite = {}, set(), None
        for tensor in overwritten_among(written, signature, args, kwargs):
            extent = extents[id(tensor)] = self._states.recall(tensor)
            if not signature.is_pointwise:
                if self._states.of(tensor).unset:
                    unset.add(id(tensor))
            elif not (extent.finite or extent.nan):
                infinite = tensor.isinf()
        return Before(extents, unset, infinite)

    def _call(
        self, signature: Signature, args: Any, kwargs: Any, before: Before, result: Tensor | None
    ) -> OpCall:
        location = self.locator.here(sys._getframe(), current_node())
        if location.phase == "optimizer":  # it belongs to the module whose parameter it updates
            location = location._replace(module=self.locator.owner_of(result))
        return OpCall(signature, args, kwargs, location, self.gradients.loss_scale, before)

    def _tally(
        self,
        signature: Signature,
        location: OpLocation,
        results: list[Value],
        extents: list[Extent],
    ) -> None:
        assert location.module is not None
        for index, ((name, _, tensor), extent) in enumerate(zip(results, extents, strict=True)):
            if location.recomputing or (location.in_abnkit and not _is_output(signature, tensor)):
                continue
            if name in STATISTICS:
                self._tallies.add(location.module, "running statistics", tensor, extent)
            elif index == 0:  # the others are for backward, and in float32 under any policy
                self._tallies.add(location.module, "activation", tensor, extent)

    def _follow_loss_scale(self, signature: Signature, location: OpLocation, args: Any) -> None:
        if location.in_scaler and signature.name == "aten.mul" and args[0].requires_grad:
            self.gradients.loss_scale = float(args[1]) or 1.0
        elif location.module is not None:
            self.gradients.loss_scale = 1.0
            self.gradients.release()


def _is_output(signature: Signature, tensor: Tensor) -> bool:
    """abnkit's sums and running statistics never drop to 16 bits, so their range is no risk."""
    writes_out = signature.family in ("forward", "pure_forward", "copy", "scatter")
    return writes_out and tensor.dim() > 1
