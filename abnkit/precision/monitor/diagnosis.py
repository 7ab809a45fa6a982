"""Finds why a step was not finite: an op of the model or the loss, the data, or the weights."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._module_stack import tracking_modules
from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.loss_ops import LossOps
from abnkit.precision.monitor.replay import isolated, replaying
from abnkit.precision.trace.findings import Finding, Kind, Operand
from abnkit.precision.trace.op_location import Phase
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import can_scan
from abnkit.precision.trace.tracing import tracing
from abnkit.precision.trees import tensors_of

WEIGHTS, _GRADIENTS = "the weights", "the gradients"

_CURES = {
    "the loss": "The model's outputs were finite, so the fault arose outside the model, in code "
    "that could not be traced. Compute the loss in float32, and look for a log, root or division "
    "at 0, or a target that is not finite.",
    "the data": "The input held such values before this call. Check the data, and the code that "
    "makes the input.",
    _GRADIENTS: "The update had changed the weights before this could be read, so the step cannot "
    "be replayed. With every=1, or a GradScaler, the monitor names the op.",
    WEIGHTS: "An update, a checkpoint or other code has made it so. Float16 is too narrow for an "
    "optimizer: keep float32 weights, as the policies O1 and O2 do.",
}


@dataclass
class Symptoms:
    """Holds what the run itself showed of one step, or of one call without gradients."""

    step: int
    calls: list[ModelCall]
    loss_ops: LossOps
    loss_scale: float = 1.0
    broken: list[ModelCall] = field(default_factory=list)  # whose outputs were not finite
    in_forward: bool = False  # an output, a loss or a statistic was not finite
    in_gradients: bool = False
    in_sample: bool = False  # a sample showed an op of the model that overflows
    is_late: bool = False  # a GPU had its gradients ready only after the update


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    call: ModelCall | None = None
    error: str | None = None  # why a replay stopped


def diagnose(model: nn.Module, symptoms: Symptoms) -> Diagnosis:
    """Looks for the first op whose inputs were finite, and failing that at the data and weights."""
    result, scale = Diagnosis(), max(symptoms.loss_scale, 1)
    is_broken = symptoms.in_forward or symptoms.in_gradients
    source = None
    try:
        for call in symptoms.broken or symptoms.calls:
            if not (symptoms.in_forward or symptoms.in_sample or (is_broken and scale == 1)):
                break
            report, result.error = trace_call(model, call, scale)
            found = [replace(x, source=x.source or call.source) for x in report.findings]
            if is_broken and not (found and _had_finite_inputs(found[0])):
                source = _bad_input(model, call, symptoms.is_late)
            if source is not None:
                result = Diagnosis([replace(source, source=call.source)], call)
                break
            if found:
                return Diagnosis(found, call, result.error)
    except Exception as error:  # nothing that goes wrong in a replay may end the run
        result.error = error_summary(error)
    try:
        if symptoms.calls and symptoms.loss_ops.ops and not (source and source.op == WEIGHTS):
            with isolated(symptoms.calls[0].device, symptoms.calls[0].random_state):
                found = symptoms.loss_ops.findings(model)
            if symptoms.broken:
                found = list(filter(_had_finite_inputs, found))
            if found:
                return Diagnosis(found, symptoms.calls[-1], result.error)
    except Exception as error:
        result.error = result.error or (error_summary(error) if is_broken else None)
    if not (symptoms.broken or result.findings):
        losses = _non_finite(symptoms.loss_ops.losses)
        result.findings = [finding_without_op("the loss", "loss", x) for x in losses[:1]]
    return result


def trace_call(
    model: nn.Module, call: ModelCall, loss_scale: float
) -> tuple[PrecisionReport, str | None]:
    """Traces a call without the loss scale, since the scaler deals with the overflows from that.

    It also returns why the replay stopped, if it did.
    """
    has_gradients = bool(call.gradients) and not _non_finite(call.gradients.values())
    with replaying(call) as rerun:
        try:
            with tracing(model) as tracer:
                rerun.forward()
                if has_gradients:
                    for output in rerun.outputs:  # in place of the loss, which took any masks
                        output.detach().sigmoid()
                    rerun.backward(loss_scale)
        except Exception as error:
            return tracer.report, error_summary(error)
    return tracer.report, None


def _had_finite_inputs(finding: Finding) -> bool:
    return not any(x.dtype and (x.infinite or x.nan) for x in finding.inputs)


def _bad_input(model: nn.Module, call: ModelCall, is_late: bool) -> Finding | None:
    """Looks for an input or weight that is not finite, other than a mask of -inf."""
    for tensor in filter(can_scan, tensors_of(call.batch)):
        if not (tensor.isfinite().all() or ((tensor == 0) | (tensor == -math.inf)).all()):
            return finding_without_op("the data", "input", tensor)
    for name, weight in model.named_parameters():
        if can_scan(weight) and not weight.isfinite().all():
            owner, _, key = name.rpartition(".")
            found = finding_without_op(_GRADIENTS if is_late else WEIGHTS, key, weight)
            return replace(found, module=owner)
    return None


def autocast_inside(call: ModelCall) -> torch.dtype | None:
    """Returns the call's autocast dtype, even if Accelerate turns it on inside `forward`."""
    kind, seen = call.device.type, []

    def note(*_: Any) -> None:
        if torch.is_autocast_enabled(kind):
            seen.append(torch.get_autocast_dtype(kind))

    if call.autocast is None and "forward" in vars(call.module):
        with replaying(call) as rerun, tracking_modules(note):
            rerun.forward()
    return call.autocast or next(iter(seen), None)


def error_summary(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _non_finite(tensors: Iterable[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not tensor.isfinite().all()]


def finding_without_op(what: str, name: str, tensor: Tensor) -> Finding:
    operand = Operand.of_tensor(name, tensor.detach())
    kind: Kind = "invalid value" if operand.nan else "overflow"
    phase: Phase = (
        "optimizer" if what == WEIGHTS else "backward" if what == _GRADIENTS else "forward"
    )
    return Finding(kind, what, phase, None, None, (), operand, cure=_CURES[what])
