"""Finds why a step was not finite: an op of the model or the loss, the data, or the weights."""

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.loss_ops import LossOps
from abnkit.precision.monitor.readings import Reading
from abnkit.precision.monitor.replay import Replay
from abnkit.precision.stand_ins import StandIns, leaving_no_trace
from abnkit.precision.trace.findings import Finding, Kind, Operand, error_summary
from abnkit.precision.trace.op_location import Phase
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import can_scan
from abnkit.precision.trace.tracing import tracing
from abnkit.precision.trees import tensors_of

WEIGHTS, _GRADIENTS = "the weights", "the gradients"
_PHASES: dict[str, Phase] = {WEIGHTS: "optimizer", _GRADIENTS: "backward"}
_CURES = {
    "the loss": "The model's outputs were finite, so the fault arose outside the model, in code "
    "that was not recorded. With every=1, the monitor records each step. Compute the loss in "
    "float32, and look for a log, root or division at 0, or a target that is not finite.",
    "the data": "The input held such values before this call. Check the data, and the code that "
    "makes the input.",
    _GRADIENTS: "The GPU reported the fault only after the update had changed the weights, so the "
    "step cannot be replayed. With every=1, or a GradScaler, the monitor names the op.",
    WEIGHTS: "An update, a checkpoint or other code has written such values. Float16 is too "
    "narrow for an optimizer: keep float32 weights, as the policies O1 and O2 do.",
}


@dataclass
class RecordedStep:
    """Holds one step, or one call without gradients, and what is known of its results."""

    number: int
    calls: list[ModelCall]
    loss_ops: LossOps
    scaler: GradScaler | None = None
    gradients: Reading = field(default_factory=Reading)  # It has their totals, or a scaler's flag.
    loss_scale: float = 1.0
    in_forward: bool = False  # An output, a loss or a running statistic was not finite.
    in_gradients: bool = False  # A gradient was not finite.
    is_late: bool = False  # A GPU had the gradients ready only after the update.
    call: ModelCall | None = None  # The fault is in this call.
    error: str | None = None  # A replay stopped with this error.

    @property
    def is_ready(self) -> bool:
        return self.loss_ops.reading.is_ready and self.gradients.is_ready


def diagnose(model: nn.Module, step: RecordedStep, traces_calls: bool) -> list[Finding]:
    """Looks for the first op whose inputs were finite, and failing that at the data and weights."""
    broken = [call for call in step.calls if not all(x < math.inf for x in call.highest)]
    fallback: list[Finding] = []
    try:
        for call in (broken or step.calls) if traces_calls else ():
            report, step.error, is_finite = trace_call(model, call, step.loss_scale)
            step.call = call
            found = [replace(x, source=x.source or call.source) for x in report.findings]
            is_routine = step.loss_scale > 1 and is_finite and not found
            is_broken = step.in_forward or (step.in_gradients and not is_routine)
            if is_broken and not (found and _had_finite_inputs(found[0])):
                fallback = _bad_inputs(model, call, step.is_late)
            if fallback:
                break
            if found:
                return found
    except Exception as error:  # Nothing that goes wrong in a replay may end the run.
        step.error = error_summary(error)
    if not fallback:
        step.call = step.calls[-1] if step.calls else None
    try:
        if step.loss_ops.ops and not (fallback and fallback[0].op == WEIGHTS):
            device = next((x.device for x in model.parameters()), torch.device("cpu"))
            with leaving_no_trace(device, {}, StandIns(), step.call and step.calls[0].random_state):
                found = step.loss_ops.findings(model)
            if found := [x for x in found if not broken or _had_finite_inputs(x)]:
                return found
    except Exception as error:
        if step.in_forward or step.in_gradients:
            step.error = step.error or error_summary(error)
    if broken or fallback:
        return fallback
    line = step.loss_ops.losses[-1][0] if step.loss_ops.losses else None
    gradients = [(line, x) for call in step.calls for x in call.gradients.values()]
    for line, x in step.loss_ops.losses + gradients * (step.in_gradients and step.loss_scale == 1):
        if not x.isfinite().all():
            return [replace(finding_without_op("the loss", "loss or gradient", x), source=line)]
    return []


def trace_call(
    model: nn.Module, call: ModelCall, loss_scale: float
) -> tuple[PrecisionReport, str | None, bool]:
    """Traces a call without the loss scale, since the scaler deals with the overflows from that.

    It also returns the error that stopped the replay, and whether its gradients were finite.
    """
    has_gradients = call.gradients and all(x.isfinite().all() for x in call.gradients.values())
    with (replay := Replay(call)).prepared():
        try:
            with tracing(model) as tracer:
                replay.forward()
                for output in replay.outputs if has_gradients else ():
                    output.detach().sigmoid()  # Like the loss, this op uses up masked logits.
                is_finite = not has_gradients or replay.backward(loss_scale)
        except Exception as error:
            return tracer.report, error_summary(error), True
    return tracer.report, None, is_finite


def _had_finite_inputs(finding: Finding) -> bool:
    return not any(x.dtype and (x.infinite or x.nan) for x in finding.inputs)


def _bad_inputs(model: nn.Module, call: ModelCall, is_late: bool) -> list[Finding]:
    """Looks for an input or weight that is not finite, other than a mask of -inf."""
    for tensor in filter(can_scan, tensors_of(call.batch)):
        if not (tensor.isfinite().all() or ((tensor == 0) | (tensor == -math.inf)).all()):
            return [replace(finding_without_op("the data", "input", tensor), source=call.source)]
    for name, weight in model.named_parameters():
        if can_scan(weight) and not weight.isfinite().all():
            owner, _, key = name.rpartition(".")
            found = finding_without_op(_GRADIENTS if is_late else WEIGHTS, key, weight)
            return [replace(found, module=owner, source=call.source)]
    return []


def finding_without_op(what: str, name: str, tensor: Tensor) -> Finding:
    operand = Operand.of_tensor(name, tensor.detach())
    kind: Kind = "invalid value" if operand.nan else "overflow"
    phase = _PHASES.get(what, "forward")
    return Finding(kind, what, phase, None, None, (), operand, cure=_CURES[what])
