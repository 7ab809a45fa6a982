"""Finds why a step was not finite: an op of the model, the data, the weights or the loss."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._module_stack import tracking_modules
from abnkit.precision._private import unobserved
from abnkit.precision.monitor.calls import ModelCall, highest_of
from abnkit.precision.monitor.replay import replaying
from abnkit.precision.trace.findings import Finding, Kind, Operand
from abnkit.precision.trace.op_location import Phase
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import can_scan
from abnkit.precision.trace.tracing import tracing
from abnkit.precision.trees import tensors_of

WEIGHTS = "the weights"

_IN_THE_LOSS = (
    "The model's outputs were finite, so the fault arose in the loss, outside the model. Compute "
    "the loss in float32, and look for a log, root or division at 0, or a target that is not "
    "finite. abnkit.trace_precision around forward and the loss names the op."
)
_IN_THE_DATA = "The batch held such values before the model saw it. Check the data's pipeline."
_IN_THE_STATE = (
    "It was so before this step: an update, a checkpoint or other code has spoilt it. In float16, "
    "Adam's eps rounds to 0: keep float32 weights, as the policies O1 and O2 do."
)


@dataclass
class Evidence:
    """What the run itself showed of one step."""

    calls: list[ModelCall]
    broken: list[ModelCall]  # those whose outputs were not finite
    losses: list[Tensor]
    loss_scale: float
    in_forward: bool  # an output, a loss or a statistic was not finite
    in_gradients: bool
    in_sample: bool  # an op overflowed, and nothing else showed it

    @property
    def suspects_forward(self) -> bool:
        return self.in_forward or self.in_sample


@dataclass
class Diagnosis:
    findings: list[Finding] = field(default_factory=list)
    call: ModelCall | None = None
    obstacle: str | None = None  # why a replay stopped


def diagnose(model: nn.Module, evidence: Evidence) -> Diagnosis:
    result, scale = Diagnosis(), max(evidence.loss_scale, 1)
    try:
        for call in evidence.broken or evidence.calls:
            if scale > 1 and not evidence.suspects_forward and _fits_unscaled(call, scale):
                continue
            report, result.obstacle = trace_call(model, call, scale)
            findings = report.findings or _origin_outside(model, call, evidence)
            if findings:
                findings = [replace(x, source=x.source or call.source) for x in findings]
                return replace(result, findings=findings, call=call)
    except Exception as error:  # nothing that goes wrong in a replay may end the run
        result.obstacle = obstacle_in(error)
    if not evidence.broken and (bad := next(_non_finite(evidence.losses), None)) is not None:
        return replace(result, findings=[_outside("the loss", "loss", bad, _IN_THE_LOSS)])
    return result


def trace_call(
    model: nn.Module, call: ModelCall, loss_scale: float
) -> tuple[PrecisionReport, str | None]:
    """Backward runs without the loss scale, whose overflows are the scaler's business.

    Also returns why the replay stopped, if it did.
    """
    has_gradients = bool(call.gradients) and not _any_non_finite(call.gradients.values())
    with replaying(call) as rerun:
        try:
            with tracing(model) as tracer:
                rerun.forward()
                if has_gradients:
                    for output in rerun.outputs:  # in place of the loss, which took any masks
                        output.detach().sigmoid()
                    rerun.backward(loss_scale)
        except Exception as error:
            return tracer.report, obstacle_in(error)
    return tracer.report, None


def _origin_outside(model: nn.Module, call: ModelCall, evidence: Evidence) -> list[Finding]:
    """For a call in which the tracer blames no op."""
    if not (evidence.in_forward or evidence.in_gradients):
        return []
    gradient = next(_non_finite(call.gradients.values()), None)
    if gradient is not None and not evidence.broken:
        if evidence.loss_scale > 1 and not (
            _any_non_finite(evidence.losses) or _has_pole(gradient)
        ):
            return []
        return [_outside("the loss", "gradient", gradient, _IN_THE_LOSS, "backward")]
    for tensor in filter(can_scan, tensors_of(call.batch)):
        if not (tensor.isfinite().all() or _is_a_mask(tensor)):
            return [_outside("the data", "input", tensor, _IN_THE_DATA)]
    for name, weight in model.named_parameters():
        if can_scan(weight) and not highest_of(weight) < math.inf:
            owner, _, key = name.rpartition(".")
            found = _outside(WEIGHTS, key, weight, _IN_THE_STATE, "optimizer")
            return [replace(found, module=owner)]
    return []


def autocast_inside(call: ModelCall) -> torch.dtype | None:
    """Accelerate turns autocast on inside the model's `forward`, where no hook sees it."""
    kind, seen = call.device.type, []

    def note(*_: Any) -> None:
        if torch.is_autocast_enabled(kind):
            seen.append(torch.get_autocast_dtype(kind))

    if call.autocast is None and "forward" in vars(call.module):
        with replaying(call) as rerun, tracking_modules(note):
            rerun.forward()
    return call.autocast or next(iter(seen), None)


def obstacle_in(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".partition("\n")[0]


def _fits_unscaled(call: ModelCall, scale: float) -> bool:
    """A plain replay, since a scaler skips steps in every run and tracing a fault is slow."""
    if (gradient := next(_non_finite(call.gradients.values()), None)) is not None:
        return not _has_pole(gradient)
    if not call.gradients:
        return True
    with replaying(call) as rerun:
        rerun.forward()
        sums = rerun.backward(scale)
        with unobserved():
            return not sums or bool(torch.stack([x.to(call.device) for x in sums]).isfinite().all())


def _has_pole(gradient: Tensor) -> bool:
    """Too large a scale leaves infinities or only NaN, and 0 / 0 leaves NaN among numbers."""
    return not gradient.isinf().any() and bool(gradient.nan_to_num(0).any())


def _is_a_mask(tensor: Tensor) -> bool:
    return bool(((tensor == 0) | (tensor == -math.inf)).all())


def _non_finite(tensors: Iterable[Tensor]) -> Iterator[Tensor]:
    return (tensor for tensor in tensors if not tensor.isfinite().all())


def _any_non_finite(tensors: Iterable[Tensor]) -> bool:
    return next(_non_finite(tensors), None) is not None


def _outside(what: str, name: str, tensor: Tensor, cure: str, phase: Phase = "forward") -> Finding:
    operand = Operand.of_tensor(name, tensor.detach())
    kind: Kind = "invalid value" if operand.nan else "overflow"
    return Finding(kind, what, phase, None, None, (), operand, cure=cure)
