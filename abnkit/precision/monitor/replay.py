"""Runs a recorded step again to find why it was not finite, and leaves no trace on the model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler

from abnkit.precision._private import DispatchMode, is_sharded_unit, unobserved
from abnkit.precision.monitor.calls import ModelCall, outputs_in
from abnkit.precision.monitor.loss_ops import LossOps
from abnkit.precision.monitor.readings import Reading
from abnkit.precision.stand_ins import StandIns, leaving_no_trace, snapshot
from abnkit.precision.trace.findings import Finding, Kind, Operand, error_summary
from abnkit.precision.trace.op_call import signature_of, tensors_in
from abnkit.precision.trace.op_location import Phase, nodes_from
from abnkit.precision.trace.report import PrecisionReport
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trace.tracing import tracing
from abnkit.precision.trees import tensors_of
from abnkit.sync.groups import GroupChoice, default_group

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


class Replay(DispatchMode):
    """Runs a recorded call's forward and backward again.

    As a dispatch mode, it refuses collectives and notes which tensors are overwritten.
    """

    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        self.call, self._inputs = call, StandIns()
        # `.data` shares the memory, but has a version counter of its own and no hook or gradient.
        self._stand_ins = StandIns(lambda tensor: tensor.data)
        self.outputs: list[Tensor] = []
        self.on_op: Any = None  # It is called after each op that computes values.
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(op), kwargs or {}
        if signature.is_collective:
            raise RuntimeError(f"the model calls {signature.name}, and a replay runs on one rank")
        if types and any(hasattr(kind, "redistribute") for kind in types):
            raise RuntimeError("a DTensor may need the other ranks, and a replay runs on one")
        if signature.written and not signature.is_view:
            for _, _, tensor in tensors_in(signature.written, args, kwargs, has_values):
                if tensor.untyped_storage() in self._shared:
                    self._overwritten.append((tensor.data, tensor.clone()))
        returned = signature.run(args, kwargs)
        if self.on_op is not None and not (signature.is_view or signature.allocates):
            self.on_op(signature, args, kwargs, returned)
        return returned

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Puts the model in the state that it had at the call, until the block ends."""
        call, modules = self.call, self.call.states.attributes()
        if any(map(is_sharded_unit, modules)):
            raise RuntimeError("FSDP would have to gather the weights from the other ranks")
        self._stand_ins.update(buffers := call.states.buffers_by_id())
        with leaving_no_trace(call.device, modules, self._stand_ins, call.random_state):
            shared = (x for key, x in self._stand_ins.items() if key not in buffers)
            self._shared = {x.untyped_storage() for x in shared if has_values(x)}
            for module in modules if default_group() is not None else ():
                _leave_the_group(module)
            for module in modules if call.device.type == "cuda" else ():
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0  # cuDNN draws it from a state that cannot be put back.
            # The model may overwrite its input, which autograd does not allow for a leaf.
            self._batch = snapshot(call.batch, cache(lambda x: self._inputs.of(x).clone()))
            try:
                with self:
                    yield
            finally:
                for tensor, values in reversed(self._overwritten):
                    tensor.copy_(values)

    def forward(self) -> None:
        call, (args, kwargs) = self.call, self._batch
        # With its cache on, an outer autocast block would keep the casts of every replay.
        autocast = torch.autocast(call.device.type, call.autocast, bool(call.autocast), False)
        with torch.set_grad_enabled(call.trains), autocast:
            self.outputs = outputs_in(call.module(*args, **kwargs))
        self.nodes = nodes_from([output.grad_fn for output in self.outputs])

    def backward(self, loss_scale: float | None = None) -> bool:
        """Runs backward from the recorded gradients. It frees each weight's gradient at once.

        With `loss_scale`, it divides by that first, and tells whether the results are finite.
        """
        roots, gradients, finite = [], [], []
        for place, gradient in self.call.gradients.items():
            if place >= len(self.outputs) or self.outputs[place].shape != gradient.shape:
                raise RuntimeError("the model's outputs have other shapes than they had in the run")
            if self.outputs[place].requires_grad:
                roots.append(self.outputs[place])
                with unobserved():
                    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                    gradients.append((wide / (loss_scale or 1)).to(roots[-1].dtype))

        def discard_gradient(weight: Tensor) -> None:
            if loss_scale and can_scan(weight.grad):
                with unobserved():
                    finite.append(weight.grad.isfinite().all())
            weight.grad = None

        weights = [x for x in self._stand_ins.values() if isinstance(x, nn.Parameter)]
        own = [x for x in (*weights, *self._inputs.values()) if x.requires_grad]
        for leaf in own:
            leaf.register_post_accumulate_grad_hook(discard_gradient)
        # A closure may reach one of the model's real weights, which `inputs` keeps from getting a
        # gradient. It is passed only then, since a reentrant checkpoint refuses it.
        others = {node.variable for node in self.nodes if hasattr(node, "variable")} - {*own}
        if roots and own:
            torch.autograd.backward(roots, gradients, inputs=own if others else None)
        return all(finite)


def _leave_the_group(module: nn.Module) -> None:
    """Makes a synchronised norm use the statistics of this rank alone."""
    own, outsider = vars(module), dist.GroupMember.NON_GROUP_MEMBER
    choices = [name for name, value in own.items() if type(value) is GroupChoice]
    own |= dict.fromkeys(choices, GroupChoice(outsider) if choices else None)
    if "process_group" in own and (choices or isinstance(module, nn.SyncBatchNorm)):
        own["process_group"] = outsider


@dataclass
class RecordedStep:
    """Holds one step, or one call without gradients, and what is known of its results."""

    number: int
    device: torch.device
    calls: list[ModelCall]
    loss_ops: LossOps
    scaler: GradScaler | None = None
    # This holds the gradients' sums or norms, or a scaler's overflow flag.
    gradients: Reading = field(default_factory=Reading)
    loss_scale: float = 1.0
    in_forward: bool = False  # An output, a loss or a running statistic was not finite.
    in_gradients: bool = False  # A gradient was not finite.
    is_late: bool = False  # A GPU had the gradients ready only after the update.
    call: ModelCall | None = None  # The fault is in this call.
    error: str | None = None  # A replay stopped with this error.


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
            draws = step.calls[0].random_state if step.calls else None
            with leaving_no_trace(step.device, {}, StandIns(), draws):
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
                    # This op stands in for the loss, so that logits masked with -inf count as
                    # harmless.
                    output.detach().sigmoid()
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
