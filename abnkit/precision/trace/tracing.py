"""`trace_precision` looks at what every op returns, below autograd and autocast."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit._torch_private import in_backward, is_view
from abnkit.precision._private import (
    DispatchMode,
    call_in_progress,
    current_node,
    run_op,
    unobserved,
)
from abnkit.precision.autocast_lists import AutocastLists, following_lists, lists_for
from abnkit.precision.trace.candidates import Candidate, Candidates
from abnkit.precision.trace.causes import CauseFinder
from abnkit.precision.trace.consequences import Consequences
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.forecast import works_in_float16
from abnkit.precision.trace.gradients import GradientRanges
from abnkit.precision.trace.op_call import NOTHING_OVERWRITTEN, Before, OpCall
from abnkit.precision.trace.op_location import Locator, OpLocation
from abnkit.precision.trace.ranges import FLOAT16_MAX, Histograms
from abnkit.precision.trace.refusals import refused_by_op, refused_in_python
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import FLOAT8, Extent, can_scan, has_values
from abnkit.precision.trace.signatures import (
    CASTS,
    STATISTICS,
    Signature,
    Value,
    overwritten_among,
    signature_of,
    tensors_in,
)
from abnkit.precision.trace.spread import spread
from abnkit.precision.trace.storage_states import Mark, Marks, StorageStates
from abnkit.precision.trees import tensors_of

_CLAMPS = ("clamp", "clamp_max", "clamp_min")
_NOTE = "abnkit.trace_precision: "


@contextmanager
def trace_precision(
    model: nn.Module, *, autocast_lists: AutocastLists = "cpu"
) -> Iterator[PrecisionReport]:
    """Watches what runs inside the block: forward, loss, backward and the optimizer.

        with abnkit.trace_precision(model) as report:
            criterion(model(x), y).backward()
        print(report)

    `report.first` is the first op that refused a dtype, or whose non-finite values corrupted the
    loss, an output, a statistic or an applied gradient, or None. An error is raised as usual, with
    the finding as a note. From a float32 step, `report.layers` and `report.safe_loss_scales` say
    what float16 would do. Compiled code runs eagerly.

    With `autocast_lists="cuda"`, autocast on a CPU casts each op as it would on a GPU.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"trace_precision takes an nn.Module, got {type(model).__name__}")
    with following_lists(autocast_lists), tracing(model) as tracer:
        yield tracer.report


@contextmanager
def tracing(model: nn.Module) -> Iterator["Tracer"]:
    tracer = Tracer(model)
    with tracking_modules(tracer.note_return):
        try:
            with torch.compiler.set_stance("force_eager"), tracer:
                yield tracer
        except Exception as error:
            if not any(note.startswith(_NOTE) for note in getattr(error, "__notes__", ())):
                tracer.note_refusal(error, refused_in_python(error, tracer.locator))
            tracer.consequences.note_interruption()
            raise
        finally:
            tracer.gradients.release()
            tracer.consequences.note_state()


class Tracer(DispatchMode):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._candidates, self._histograms, self._states = (
            Candidates(),
            Histograms(),
            StorageStates(),
        )
        self._causes, self._thread = CauseFinder(self._candidates), threading.get_ident()
        self.consequences = Consequences(model, self._states, self._candidates)
        self.locator = Locator(model)
        # The calls whose results pass float16's range, and the modules that then fail in it.
        self._too_large: dict[nn.Module, Any] = {}
        self._fail_in_float16: set[str | None] = set()
        self.gradients = GradientRanges(self.locator, self._states, self._histograms)
        self.report = PrecisionReport(self._candidates, self._histograms, lists_for(model))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signature, node = signature_of(op), current_node()
        if node is not None:
            self.gradients.watch_from(node)
        opaque = signature is None or signature.is_collective
        if self._states.any_marked and (opaque or hasattr(node, "variable")):
            for tensor in filter(has_values, tensors_of((args, kwargs))):
                self.consequences.confirm(tensor)  # it is out of sight, or a leaf's gradient
        if signature is None or signature.is_collective:
            self._fail_in_float16 |= {self.locator.module_among([m]) for m in running_modules()}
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
                self._states.mark(args[0], self._causes.examine_literal(location, args[0]))
        if signature.is_view or signature.allocates:
            return self._run_unscanned(op, signature, args, kwargs)
        return self._run_scanned(op, signature, args, kwargs, location)

    def note_return(self, module: nn.Module, result: Any) -> None:
        """Treats the result of the outermost running module as the model's output."""
        if threading.get_ident() != self._thread or self.locator.module_among([module]) is None:
            return
        if module in self._too_large:
            name = self.locator.module_among([module]) or ""
            batch = self._too_large.pop(module)
            if name not in self._fail_in_float16 and works_in_float16(
                module, batch, result, tracing
            ):
                self._histograms.discard(name, "too large")
            else:
                self._fail_in_float16.add(name)
        if not in_backward() and self.locator.module_among(running_modules()) is None:
            with unobserved(), torch.no_grad():
                self.consequences.note_outputs(tensors_of(result))

    def note_refusal(self, error: Exception, finding: Finding | None) -> None:
        if finding is not None:
            self._candidates.confirm(self._candidates.add(Candidate(finding)))
            error.add_note(f"{_NOTE}{finding}")

    def _run_unscanned(self, op: Any, signature: Signature, args: Any, kwargs: Any) -> Any:
        result = op(*args, **kwargs)
        if signature.allocates:
            if can_scan(result):
                state = self._states.of(result)
                state.unset, state.extent = True, None
        elif self._states.any_marked and has_values(result) and not self._states.is_marked(result):
            # Under inference_mode an op such as `reshape` arrives whole, and may copy.
            marked = self._marked_inputs(signature, args, kwargs)
            if marked:
                call = self._call(op, signature, args, kwargs, NOTHING_OVERWRITTEN)
                self._follow(call, marked, [Value("output", None, result)], {})
        return result

    def _run_scanned(
        self, op: Any, signature: Signature, args: Any, kwargs: Any, location: OpLocation | None
    ) -> Any:
        marked = self._marked_inputs(signature, args, kwargs)
        # Integers matter only as affected of a fault.
        wanted = has_values if self._states.any_marked else can_scan
        written = tensors_in(signature.written, args, kwargs, wanted) if signature.written else []
        before = NOTHING_OVERWRITTEN
        if written:
            before = self._before(signature, written, args, kwargs, bool(marked))
        try:
            returned = run_op(op, args, kwargs, signature.calls_others)
        except (RuntimeError, TypeError, ValueError) as error:
            call = self._call(op, signature, args, kwargs, before)
            self.note_refusal(error, refused_by_op(call, error))
            raise

        if signature.family in CASTS and getattr(returned, "dtype", None) in FLOAT8:
            self._note_float8(self._call(op, signature, args, kwargs, before), returned)
        if not signature.reads_all_it_writes:
            written = tensors_in(signature.written, args, kwargs, wanted)  # `out` may have grown
        several = returned if type(returned) is tuple else (returned,)
        results = tensors_in(signature.results, several, {}, wanted) + written
        floats = results if wanted is can_scan else [v for v in results if can_scan(v.tensor)]
        floats = [value for value in floats if id(value.tensor) not in before.unset]
        extents = [self._states.scan(value.tensor) for value in floats]
        bad = {id(v.tensor): e for v, e in zip(floats, extents, strict=True) if not e.finite}
        if signature.family in _CLAMPS and floats and can_scan(args[0]):
            unclamped = before.extents.get(id(args[0])) or self._states.recall(args[0])
            self._states.of(floats[0].tensor).before_clamp = unclamped
        if marked or bad:
            self._follow(self._call(op, signature, args, kwargs, before), marked, results, bad)
            if not results and not _is_empty(returned):  # a Python number, or a sparse tensor
                for value, _ in marked:
                    self.consequences.confirm(value.tensor)
        elif wanted is has_values:
            for value in written:
                self._states.mark(value.tensor, {})
        if location and location.module is not None and location.phase == "forward":
            self._add_ranges(signature, location, floats, extents)
        return returned

    def _note_float8(self, call: OpCall, result: Tensor) -> None:
        source = call.args[1 if call.signature.family == "copy" else 0]
        if can_scan(source):
            extent, limit = self._states.recall(source), torch.finfo(result.dtype).max
            if max(-extent.low, extent.high) == limit:  # a clamp before the cast saturates too
                extent = self._states.of(source).before_clamp or extent
            self._states.of(result).float8_fault = self._causes.examine_float8(
                call, source, result, extent
            )

    def _marked_inputs(
        self, signature: Signature, args: Any, kwargs: Any
    ) -> list[tuple[Value, Marks]]:
        if not self._states.any_marked:
            return []
        inputs = tensors_in(signature.read, args, kwargs, has_values)
        return [(x, marks) for x in inputs if (marks := self._states.marks_on(x.tensor))]

    def _follow(
        self,
        call: OpCall,
        marked: list[tuple[Value, Marks]],
        results: list[Value],
        non_finite: dict[int, Extent],
    ) -> None:
        """Passes the inputs' marks on to the results, and adds the op's own."""
        self.consequences.note_read(call, results)
        for result in results:
            own, sources = call, marked
            if call.signature.by_item:
                sources = [(x, marks) for x, marks in marked if x.item in (None, result.item)]
            if call.location.phase == "optimizer":  # it belongs to the parameter that it updates
                module = self.locator.owner_of(result.tensor)
                own = call._replace(location=call.location._replace(module=module))
            marks = spread(own, sources, result.tensor)
            if extent := non_finite.get(id(result.tensor)):
                eights = (x.tensor for x in call.other_tensors() if x.tensor.dtype in FLOAT8)
                casts = filter(None, (self._states.of(x).float8_fault for x in eights))
                marks |= {cast: Mark(None, 0.0) for cast in casts} or self._causes.examine(
                    own, result, extent, marks
                )
            self._states.mark(result.tensor, marks)
            if marks:
                self.consequences.note_result(own, result)

    def _before(
        self, signature: Signature, written: list[Value], args: Any, kwargs: Any, marked: bool
    ) -> Before:
        before = Before({}, set(), {})
        for tensor in overwritten_among(written, signature, args, kwargs):
            finite = True
            if can_scan(tensor):
                extent = before.extents[id(tensor)] = self._states.recall(tensor)
                finite = extent.finite
            if not signature.is_pointwise and self._states.of(tensor).unset:
                before.unset.add(id(tensor))
            if (marked or not finite) and (
                signature.is_pointwise or self._states.is_marked(tensor)
            ):
                before.copies[id(tensor)] = tensor.clone()
        return before

    def _call(
        self, op: Any, signature: Signature, args: Any, kwargs: Any, before: Before
    ) -> OpCall:
        location = self.locator.here(sys._getframe(), current_node())
        return OpCall(op, signature, args, kwargs, location, self.gradients.loss_scale, before)

    def _add_ranges(
        self,
        signature: Signature,
        location: OpLocation,
        results: list[Value],
        extents: list[Extent],
    ) -> None:
        assert location.module is not None
        in_layer = location.in_abnkit or signature.is_abnkit
        for index, ((name, _, tensor), extent) in enumerate(zip(results, extents, strict=True)):
            if location.recomputing or (in_layer and not _is_output(signature, tensor)):
                continue
            if name in STATISTICS:
                self._histograms.add(location.module, "running statistics", tensor, extent)
            elif index == 0:  # the others are for backward, and in float32 under any policy
                part = None
                if (
                    tensor.dtype == torch.float32
                    and FLOAT16_MAX < max(-extent.low, extent.high) < 3e38
                ):
                    part, module = "too large", running_modules()[0]
                    if self.report.predicts and (batch := call_in_progress(module)):
                        self._too_large[module] = batch
                self._histograms.add(location.module, "activation", tensor, extent, part=part)

    def _follow_loss_scale(self, signature: Signature, location: OpLocation, args: Any) -> None:
        if location.in_scaler and signature.name == "aten.mul" and args[0].requires_grad:
            self.gradients.loss_scale = float(args[1]) or 1.0
        elif location.module is not None:
            self.gradients.loss_scale = 1.0
            self.gradients.release()


def _is_output(signature: Signature, tensor: Tensor) -> bool:
    """Tells a layer's output from abnkit's sums and statistics, which never have 16 bits."""
    writes_out = signature.family in ("forward", "pure_forward", "copy", "scatter")
    return writes_out and tensor.dim() > 1


def _is_empty(result: Any) -> bool:
    return isinstance(result, Tensor) and result.numel() == 0
