"""`trace_precision` looks at what every op returns, below autograd and autocast."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from threading import get_ident
from traceback import walk_stack
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit._torch_private import in_backward, is_view
from abnkit.precision._private import DispatchMode, current_node, unobserved
from abnkit.precision.autocast_lists import AutocastLists, following_lists, lists_for
from abnkit.precision.trace import causes
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.forecast import LayerMeter
from abnkit.precision.trace.marks import (
    Candidate,
    Candidates,
    Consequences,
    Mark,
    Marks,
    StorageStates,
)
from abnkit.precision.trace.op_call import CASTS, OpCall, Value, signature_of
from abnkit.precision.trace.op_location import Locator
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import FLOAT8, Extent, can_scan, extent_of, has_values
from abnkit.precision.trace.spread import Marked, spread
from abnkit.precision.trees import tensors_of
from abnkit.precision.wrappers import check_is_module

_CLAMPS = ("clamp", "clamp_max", "clamp_min")
_NORM_TABLES = ("table", "statistics", "moments")
_NOTE = "abnkit.trace_precision: "


@contextmanager
def trace_precision(
    model: nn.Module, *, autocast_lists: AutocastLists = "cpu"
) -> Iterator[PrecisionReport]:
    """Watches what runs inside the block: forward, the loss, backward and the optimizer.

        with abnkit.trace_precision(model) as report:
            criterion(model(x), y).backward()
        print(report)

    `report.first` is the first op that refused a dtype, or whose inf or NaN corrupted the loss, an
    output, a running statistic or an applied gradient. It is None if there is no such op. An error
    is raised as usual, with the finding as a note. After a float32 step, `report.layers` and
    `report.safe_loss_scales` say what float16 would do. Compiled code runs eagerly.

    With `autocast_lists="cuda"`, autocast on a CPU casts each op as it would on a GPU.
    """
    check_is_module("trace_precision", model)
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
                tracer.note_refusal(error, causes.refused_in_python(error, tracer.locator))
            tracer.consequences.confirm_unused()
            raise
        finally:
            tracer.meter.remove_hooks()
            tracer.consequences.note_state()


class Tracer(DispatchMode):
    """Marks the values that an op makes inf or NaN, and follows them through the later ops."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._candidates, self._states = Candidates(), StorageStates()
        self.locator = Locator(model)
        self.consequences = Consequences(model, self._states, self._candidates)
        self.meter = LayerMeter(self.locator)
        self.report = PrecisionReport(self._candidates, self.meter.histograms, lists_for(model))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, node, kwargs = signature_of(op), current_node(), kwargs or {}
        if node is not None:
            self.meter.watch_gradients_after(node)
        if self._states.any_marked and (signature.is_opaque or hasattr(node, "variable")):
            # The tracer cannot follow the values past this op, or they become a leaf's gradient.
            for tensor in filter(has_values, tensors_of((args, kwargs))):
                self.consequences.confirm(tensor)
        location = self.locator.locate(walk_stack(sys._getframe().f_back), running_modules(), node)
        call = OpCall(signature, args, kwargs, location, self.meter.loss_scale)
        if signature.is_opaque:
            self.meter.never_rerun.update(running_modules())
            return op(*args, **kwargs)
        changes_a_view = bool(signature.written) and can_scan(args[0]) and is_view(args[0])
        self.locator.note_new_nodes(location, changes_a_view)
        if node is None:
            self.meter.follow_loss_scale(call)
        if signature.family == "lift_fresh" and can_scan(args[0]):
            self._states.mark(args[0], self._candidates.add(causes.literal_marks(call, args[0])))
        if not (signature.is_view or signature.allocates):
            return self._run_and_scan(call)
        result, marked = signature.run(args, kwargs), self._marked_inputs(call)
        # Under inference_mode, an op such as `reshape` is not decomposed, and it may copy.
        if marked and has_values(result) and not self._states.is_marked(result):
            self._follow(call, marked, [Value("output", None, result)], {})
        return result

    def note_return(self, module: nn.Module, result: Any) -> None:
        """Treats the result of the outermost running module as the model's output."""
        name = self.locator.module_among([module])
        if name is None or get_ident() != self.locator.thread:
            return
        self.meter.note_return(name, module, result, tracing)
        if not in_backward() and self.locator.module_among(running_modules()) is None:
            with unobserved(), torch.no_grad():
                self.consequences.note_outputs(tensors_of(result))

    def note_refusal(self, error: Exception, finding: Finding | None) -> None:
        if finding is not None:
            self._candidates.confirm(Candidate(finding))
            error.add_note(f"{_NOTE}{finding}")

    def _run_and_scan(self, call: OpCall) -> Any:
        signature, args, marked = call.signature, call.args, self._marked_inputs(call)
        # Integer tensors need following only once a fault may have reached them.
        wanted = has_values if self._states.any_marked else can_scan
        for tensor in call.overwritten(wanted) if signature.written else ():
            if can_scan(tensor):
                call.old_extents[id(tensor)] = extent_of(tensor)
            meets_fault = marked or (can_scan(tensor) and not call.extent_of(tensor).finite)
            if meets_fault and (signature.is_pointwise or self._states.is_marked(tensor)):
                call.old_values[id(tensor)] = tensor.clone()
        try:
            returned = signature.run(args, call.kwargs)
        except (RuntimeError, TypeError, ValueError) as error:
            self.note_refusal(error, causes.refused_by_op(call, error))
            raise

        if signature.family in CASTS and getattr(returned, "dtype", None) in FLOAT8:
            self._note_float8(call, returned)
        written = call.written(wanted)
        results = signature.results_in(returned, wanted) + written
        floats = [x for x in results if can_scan(x.tensor)]
        extents = [extent_of(value.tensor) for value in floats]
        bad = {id(v.tensor): e for v, e in zip(floats, extents, strict=True) if not e.finite}
        if signature.family in _CLAMPS and floats and can_scan(args[0]):
            self._states.of(floats[0].tensor).before_clamp = call.extent_of(args[0])
        if call.location.module is not None and call.location.phase == "forward":
            self.meter.add_results(call, floats, extents)
            for value in floats if signature.is_abnkit else ():
                self._states.of(value.tensor).norm = call.location.module
        if marked or bad:
            self._follow(call, marked, results, bad)
            is_empty = isinstance(returned, Tensor) and returned.numel() == 0
            if not (results or is_empty):  # The op returned a Python number or a sparse tensor.
                for value, _ in marked:
                    self.consequences.confirm(value.tensor)
        elif wanted is has_values:
            for value in written:
                self._states.mark(value.tensor, {})
        return returned

    def _note_float8(self, call: OpCall, result: Tensor) -> None:
        given = call.args[1 if call.signature.family == "copy" else 0]
        if can_scan(given):
            extent = extent_of(given)
            if extent.largest == torch.finfo(result.dtype).max:  # A clamp may have saturated it.
                extent = self._states.of(given).before_clamp or extent
            found = causes.float8_overflow(call, given, result, extent)
            fault = self._candidates.confirm(Candidate(found)) if found else None
            self._states.of(result).float8_fault = fault

    def _marked_inputs(self, call: OpCall) -> Marked:
        inputs = call.inputs(has_values) if self._states.any_marked else []
        return [(x, marks) for x in inputs if (marks := self._states.marks_on(x.tensor))]

    def _follow(
        self, call: OpCall, marked: Marked, results: list[Value], non_finite: dict[int, Extent]
    ) -> None:
        """Passes the inputs' marks on to the results, and adds the op's own marks."""
        self.consequences.note_read(call, results)
        # A fused norm runs during the activation's call, but its faults belong to the norm.
        for name, _, tensor in call.inputs() if call.signature.is_abnkit else ():
            if name in _NORM_TABLES and (norm := self._states.of(tensor).norm):
                call.location = call.location._replace(module=norm)
        for result in results:
            if call.location.phase == "optimizer":  # The op belongs to the weight that it updates.
                call.location = call.location._replace(module=self.locator.owner_of(result.tensor))
            sources = [(x, marks) for x, marks in marked if call.signature.feeds(x, result)]
            marks = spread(call, sources, result.tensor)
            if extent := non_finite.get(id(result.tensor)):
                marks |= self._own_marks(call, result, extent, marks)
            self._states.mark(result.tensor, marks)
            if marks:
                self.consequences.note_result(call, result)

    def _own_marks(self, call: OpCall, result: Value, extent: Extent, inherited: Marks) -> Marks:
        eights = [x.tensor for x in call.other_tensors() if x.tensor.dtype in FLOAT8]
        if casts := [cast for x in eights if (cast := self._states.of(x).float8_fault)]:
            return dict.fromkeys(casts, Mark(None, 0.0))
        marks = self._candidates.add(causes.own_marks(call, result, extent, inherited))
        is_new = not (marks or inherited or self._candidates.unexplained)
        if is_new and extent.nan and any(call.extent_of(x).nan for *_, x in call.inputs()):
            module, source = module_label(call.location.module), call.location.source
            at = f" at {source}" if source else ""
            self._candidates.unexplained = f"{call.signature.name} in {module}{at}"
        return marks
