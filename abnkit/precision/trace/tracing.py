"""`trace_precision`: looks at what every op returns, below autograd and autocast."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._torch_private import is_view
from abnkit.precision._private import DispatchMode, callers_autocast, current_node
from abnkit.precision.trace.blame import NOTHING_OVERWRITTEN, Before, Call, Judge
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.gradients import GradientWatch
from abnkit.precision.trace.op_location import Locator, Place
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
from abnkit.precision.trace.storage_states import Ledger
from abnkit.precision.trace.suspects import Suspect, Verdicts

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
    verdicts, tallies = Verdicts(), Tallies()
    tracer = _Tracer(model, verdicts, tallies)
    try:
        with torch.compiler.set_stance("force_eager"), tracer:
            yield PrecisionReport(verdicts, tallies)
    except Exception as error:
        if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
            tracer.note_refusal(error, refused_in_python(error, tracer.locator))
        raise
    finally:
        tracer.gradients.release()


class _Tracer(DispatchMode):
    def __init__(self, model: nn.Module, verdicts: Verdicts, tallies: Tallies) -> None:
        super().__init__()
        self._verdicts, self._tallies, self._ledger = verdicts, tallies, Ledger()
        self._judge = Judge(self._ledger, verdicts)
        self.locator = Locator(model)
        self.gradients = GradientWatch(self.locator, self._ledger, tallies)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signature, node = signature_of(op), current_node()
        if node is not None:
            self.gradients.watch_from(node)
        if signature is None or signature.is_collective:
            for value in tensors_in(signature.read, args, kwargs) if signature else ():
                self._ledger.entry(value.tensor).extent = None  # it writes later, on its own
            return op(*args, **kwargs)
        caller, place = sys._getframe().f_back, None
        if not self.locator.can_wait(caller, node):
            place = self.locator.here(caller, node)
            changes_a_view = bool(signature.written) and can_scan(args[0]) and is_view(args[0])
            self.locator.note_new_nodes(place, changes_a_view)
            if node is None:
                self._follow_loss_scale(signature, place, args)
            if signature.family == "lift_fresh" and can_scan(args[0]):
                self._judge.examine_literal(place, args[0])
        if signature.is_view or signature.allocates:
            return self._run_unscanned(op, signature, args, kwargs)
        return self._run_scanned(op, signature, args, kwargs, place)

    def note_refusal(self, error: Exception, finding: Finding | None) -> None:
        if finding is not None:
            self._verdicts.add(Suspect(finding, convicted=True))
            error.add_note(f"{_NOTE}{finding}")

    def _run_unscanned(self, op: Any, signature: Signature, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if signature.allocates and can_scan(result):
            entry = self._ledger.entry(result)
            entry.unset, entry.extent = True, None
        return result

    def _run_scanned(
        self, op: Any, signature: Signature, args: Any, kwargs: Any, place: Place | None
    ) -> Any:
        written = tensors_in(signature.written, args, kwargs) if signature.written else []
        before = self._before(signature, written, args, kwargs) if written else NOTHING_OVERWRITTEN
        suspects = self._judge.suspects_in(signature, args, kwargs)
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
        extents = [self._ledger.scan(value.tensor) for value in results]
        if suspects:
            self._judge.excuse(signature.family, suspects, extents)
        for value, extent in zip(results, extents, strict=True):
            if not extent.finite:
                call = self._call(signature, args, kwargs, before, value.tensor)
                self._judge.examine(call, value, extent)
        if place and place.module is not None and place.phase == "forward":
            self._tally(signature, place, results, extents)
        return returned

    def _before(self, signature: Signature, written: list[Value], args: Any, kwargs: Any) -> Before:
        extents, unset, infinite = {}, set(), None
        for tensor in overwritten_among(written, signature, args, kwargs):
            extent = extents[id(tensor)] = self._ledger.recall(tensor)
            if not signature.is_pointwise:
                if self._ledger.entry(tensor).unset:
                    unset.add(id(tensor))
            elif not (extent.finite or extent.nan):
                infinite = tensor.isinf()
        return Before(extents, unset, infinite)

    def _call(
        self, signature: Signature, args: Any, kwargs: Any, before: Before, result: Tensor | None
    ) -> Call:
        place = self.locator.here(sys._getframe(), current_node())
        if place.phase == "optimizer":  # it belongs to the module whose parameter it updates
            place = place._replace(module=self.locator.owner_of(result))
        return Call(signature, args, kwargs, place, self.gradients.loss_scale, before)

    def _tally(
        self, signature: Signature, place: Place, results: list[Value], extents: list[Extent]
    ) -> None:
        assert place.module is not None
        for index, ((name, _, tensor), extent) in enumerate(zip(results, extents, strict=True)):
            if place.recomputing or (place.in_abnkit and not _is_output(signature, tensor)):
                continue
            if name in STATISTICS:
                self._tallies.add(place.module, "running statistics", tensor, extent)
            elif index == 0:  # the others are for backward, and in float32 under any policy
                self._tallies.add(place.module, "activation", tensor, extent)

    def _follow_loss_scale(self, signature: Signature, place: Place, args: Any) -> None:
        if place.in_scaler and signature.name == "aten.mul" and args[0].requires_grad:
            self.gradients.loss_scale = float(args[1]) or 1.0
        elif place.module is not None:
            self.gradients.loss_scale = 1.0
            self.gradients.release()


def _is_output(signature: Signature, tensor: Tensor) -> bool:
    """abnkit's sums and running statistics never drop to 16 bits, so their range is no risk."""
    writes_out = signature.family in ("forward", "pure_forward", "copy", "scatter")
    return writes_out and tensor.dim() > 1
