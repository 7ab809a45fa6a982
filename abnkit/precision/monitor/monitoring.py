"""`monitor_precision` checks every step cheaply, and replays some to measure or explain them."""

import math
import os
import sys
import time
from collections import defaultdict, deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from abnkit._torch_private import never_compiled
from abnkit.precision.monitor.calls import CallRecorder, ModelCall
from abnkit.precision.monitor.log import MonitorLog
from abnkit.precision.monitor.loss_ops import LossOps
from abnkit.precision.monitor.readings import gradients_of, is_capturing, totals_of
from abnkit.precision.monitor.replay import WEIGHTS, RecordedStep, diagnose
from abnkit.precision.monitor.report import MonitorReport, Trends
from abnkit.precision.monitor.sampling import Sample
from abnkit.precision.monitor.steps import StepWatch, inner_optimizer
from abnkit.precision.monitor.updates import Stall, UpdateChecks
from abnkit.precision.stand_ins import overridden
from abnkit.precision.stepper import Stepper
from abnkit.precision.trace.findings import error_summary
from abnkit.precision.trace.op_location import caller_of
from abnkit.precision.wrappers import check_is_module, unwrapped
from abnkit.sync.groups import default_group

_FREE_REPLAYS = 8  # After so many replays for one reason, only one in `every` steps is allowed.
_EARLY_CHECK = 10  # This step's update is checked, so that a stall shows before the second sample.
_MOST_UNREAD = 8  # Inference may run this many calls ahead of a GPU.
# Recording a loss takes about 0.4 ms, which is too much for a step with under 20 ms of processor
# time. Such a step is recorded only if it is sampled, or soon after the start or a suspicious step.
QUICK_STEP, STEPS_ON_ALERT = 0.02, 100


@contextmanager
def monitor_precision(
    model: nn.Module,
    optimizer: Optimizer | Stepper | None = None,
    *,
    scaler: GradScaler | None = None,
    every: int = 100,
    folder: str | os.PathLike[str] | None = None,
) -> Iterator[MonitorReport]:
    """Watches a whole training run, warns of an overflow or a stall, and names its cause.

        with abnkit.monitor_precision(model, optimizer, scaler=scaler) as report:
            train()
        print(report)

    `report.at_risk` lists the layers that are close to overflowing. `report.first` is the cause of
    the first step that was not finite, with its `.step`, or None. `report.stalls` says why a run
    with finite values does not learn. The run's results do not change.

    Args:
        optimizer: without one it watches inference, and each call of the model is a step.
        scaler: by default, whichever `GradScaler` steps `optimizer`.
        every: the number of steps between two samples, each of which measures all layers.
        folder: gets a log as JSON Lines. At a fault it also gets a bundle, which is a file with
            the weights and the batch that `abnkit overflow trace --bundle` replays.
    """
    optimizer, world = inner_optimizer(optimizer), default_group()
    _check_arguments(model, optimizer, scaler, every)
    names = [name for name, _ in unwrapped(model).named_modules()]
    report = MonitorReport(Trends(every), None if world is None else world.rank(), names)
    log = MonitorLog(report, unwrapped(model), None if folder is None else Path(folder))
    monitor = _Monitor(model, optimizer, scaler, every, log)
    with ExitStack() as stack:
        stack.callback(monitor.recorder.close)
        if optimizer is not None:
            stack.callback(StepWatch(optimizer, monitor).close)
        try:
            yield report
        except Exception:  # The loop may have raised because its loss was NaN.
            with suppress(Exception):  # If the device has failed, the first error says so.
                monitor.finish()
            raise
        monitor.finish()


def _check_arguments(model: Any, optimizer: Any, scaler: Any, every: Any) -> None:
    check_is_module("monitor_precision", model)
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(f"monitor_precision takes an optimizer, got {type(optimizer).__name__}")
    if not isinstance(scaler, GradScaler | None):
        raise TypeError(
            f"scaler must be a torch.amp.GradScaler, got {type(scaler).__name__}. Leave it out, "
            "and the monitor finds the one that steps the optimizer"
        )
    if isinstance(every, bool) or not isinstance(every, int) or every < 1:
        raise ValueError(f"every must be a whole number of steps, at least 1, got {every!r}")


class _Monitor:
    def __init__(
        self, model: nn.Module, optimizer: Any, scaler: Any, every: int, log: MonitorLog
    ) -> None:
        self.recorder = CallRecorder(model, self._after_inference, trains=optimizer is not None)
        self._model, self._optimizer, self._scaler = self.recorder.model, optimizer, scaler
        self._every, self._log, self._report = every, log, log.report
        self._updates = optimizer and UpdateChecks(self._model, optimizer)
        self._next_sample, self._last_counted = 0, -1
        self._alert_until, self._last_update = STEPS_ON_ALERT, time.process_time()
        # This maps each reason for a replay to the steps that were replayed for it.
        self._replays: dict[str, list[int]] = defaultdict(list)
        self._unread: deque[RecordedStep] = deque()  # A GPU is still computing these.
        self._weights_are_lost = self._checks_update = False

    @never_compiled
    def before_update(self, scaler: GradScaler | None, found_inf: bool | Tensor | None) -> None:
        step = RecordedStep(self._report.steps, self.recorder.device, *self.recorder.take(), scaler)
        if is_capturing(step.device):
            return
        self._check_unread(0)
        self._scaler, step.in_gradients = scaler or self._scaler, found_inf is True
        gradients = gradients_of(self._optimizer) if found_inf is None else []
        if checked := [found_inf] if isinstance(found_inf, Tensor) else gradients:
            step.gradients.waiting += totals_of(checked)
            step.gradients.start()
        is_sampled = bool(step.calls) and step.number >= self._next_sample
        is_urgent = is_sampled or step.in_gradients or not step.loss_ops.reading.is_finite()
        if is_urgent or step.gradients.is_ready:
            self._check(step, is_sampled)
        else:
            step.is_late = True
            self._unread.append(step)
        if not (step.in_forward or step.in_gradients):
            # Float16 weights overflow easily, but on a GPU a check of every update would wait.
            is_half = any(x.dtype == torch.float16 and x.is_cpu for x in gradients[:1])
            if is_due := is_sampled or step.number == _EARLY_CHECK:
                self._log.add_stalls(self._updates.before(step.number))
            self._checks_update = is_due or is_half

    @never_compiled
    def after_update(self) -> None:
        step, kind = self._report.steps, self.recorder.device.type
        if self._checks_update:
            self._checks_update = False
            self._log.add_stalls(self._updates.after(step))
            self._check_weights(step)
        self._updates.note_rates()
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            self._log.add_stalls(self._updates.stale_casts(step, kind))
        self._report.steps += 1
        if not self.recorder.saw_a_call:
            self.recorder.hook_children()
        earlier, self._last_update = self._last_update, time.process_time()
        is_steady = self._alert_until <= self._report.steps < self._next_sample
        self.recorder.records_loss = not is_steady or self._last_update - earlier > QUICK_STEP

    def finish(self) -> None:
        """Checks a step that the loop has left unfinished, and all that is still unread."""
        steps, self._next_sample = self._report.steps, self._report.steps + 1
        step = RecordedStep(steps, self.recorder.device, *self.recorder.take(), self._scaler)
        self._unread += [step] if step.calls else []
        self._check_unread(0)
        if (steps and not self.recorder.saw_a_call) if self._optimizer else not steps:
            self._log.remark(
                "The monitor saw no call of the model, so it could not check the outputs. Pass "
                "the module that the loop calls, such as the one that torch.compile returned."
            )

    def _after_inference(self, calls: list[ModelCall], loss_ops: LossOps) -> None:
        step = RecordedStep(self._report.steps, self.recorder.device, calls, loss_ops)
        loss_ops.reading.waiting += [highest for call in calls for highest in call.highest]
        loss_ops.reading.start()
        self._report.steps += self._optimizer is None
        if self._optimizer is None and step.number >= self._next_sample:
            self._check_unread(0)
            self._check(step, is_sampled=True)
        else:
            self._unread.append(step)
            self._check_unread(_MOST_UNREAD)

    def _check_unread(self, most_left: int) -> None:
        """Checks the earlier steps whose results have come from the GPU.

        It waits for the GPU if more than `most_left` steps would stay unchecked.
        """
        unread = self._unread
        while unread and (len(unread) > most_left or unread[0].loss_ops.reading.is_ready):
            self._check(unread.popleft())

    def _check(self, step: RecordedStep, is_sampled: bool = False) -> None:
        """Reads a step's results, and replays the step if they are suspicious or it is sampled."""
        ops, totals, lines = step.loss_ops, step.gradients.values(), set()
        if not ops.reading.is_finite():
            lines = {line for line, total in ops.totals if not total.isfinite().all()}
            self.recorder.traced |= lines
            highest = [x for call in step.calls for x in call.highest]
            highest += self.recorder.half_statistics() * ops.trains
            highest += [loss.abs() for _, loss in ops.losses]
            step.in_forward = not all(x < math.inf for x in highest)
        if step.scaler is not None:
            step.in_gradients |= any(totals)
        elif not all(map(math.isfinite, totals)):  # A total may overflow though no gradient does.
            gradients = gradients_of(self._optimizer)
            step.in_gradients = step.is_late or not all(x.isfinite().all() for x in gradients)
        # A skipped step or a zero gradient may be the only sign of an overflow that ended finite.
        is_zero = step.scaler is None and bool(totals) and not any(totals)
        is_broken = step.in_forward or step.in_gradients
        traces_calls = is_broken or (is_zero and self._may_replay("zero", step.number))
        if is_broken or is_zero:
            self._alert_until = step.number + STEPS_ON_ALERT
        if is_sampled or lines or traces_calls:
            if is_broken and step.scaler is not None:
                step.loss_scale = max(step.scaler.get_scale(), 1)
            with overridden([self.recorder], "paused", True), torch.no_grad():
                if is_sampled and not step.in_forward:
                    traces_calls |= self._sample(step)
                self._explain(step, traces_calls)
            self._weights_are_lost |= step.in_gradients and step.scaler is None

    def _check_weights(self, step: int) -> None:
        try:
            findings = [] if self._weights_are_lost else self._updates.overflows()
        except Exception as error:  # An optimizer may hold any kind of tensor.
            return self._log.remark(f"The update could not be checked. {error_summary(error)}")
        if findings:
            line, self._weights_are_lost = caller_of(sys._getframe())[0], True
            self._log.add_findings([replace(x, source=line) for x in findings], step)

    def _sample(self, step: RecordedStep) -> bool:
        """Measures one call of each hooked module. Tells whether it saw a new overflow."""
        ranked = [call for call in step.calls if call.gradients] + step.calls
        sample = Sample(step.number, {module: name for name, module in self._model.named_modules()})
        for call in {call.module: call for call in reversed(ranked)}.values():
            try:
                sample.add(call)
            except Exception as error:  # Nothing that goes wrong in a replay may end the run.
                self._log.remark(f"A replay stopped early. {error_summary(error)}")
        self._next_sample = (step.number // self._every + 1) * self._every
        self.recorder.list_modules()
        if counts := [(name, float(is_tiny), 1) for name, is_tiny in sample.underflows.items()]:
            self._log.add_stalls([Stall.among("underflow", step.number, counts)])
        if sample.layers:
            self._log.add_sample(sample.layers)
        is_new = not sample.overflows <= self.recorder.traced
        self.recorder.traced |= sample.overflows
        return is_new

    def _may_replay(self, reason: str, step: int, counts: bool = True) -> bool:
        steps = self._replays[reason]
        is_allowed = len(steps) < _FREE_REPLAYS or step - steps[-1] >= self._every
        if is_allowed and counts:
            steps.append(step)
        return is_allowed

    def _explain(self, step: RecordedStep, traces_calls: bool) -> None:
        report, reason = self._report, "forward" if step.in_forward else "backward"
        is_broken = step.in_forward or step.in_gradients
        replays = not is_broken or self._may_replay(reason, step.number, counts=False)
        findings = diagnose(self._model, step, traces_calls) if replays else []
        findings = [x for x in findings if not (self._weights_are_lost and x.op == WEIGHTS)]
        if step.error is not None:
            self._log.remark(f"A replay stopped early. {step.error}")
        if not (findings or is_broken):
            return
        if not (findings or step.in_forward) and step.loss_scale > 1:
            report.scaler_skips += 1
            return self._log.write("skip", [{"step": step.number, "loss_scale": step.loss_scale}])
        self._may_replay(reason, step.number)
        if self._last_counted < step.number:  # A closure may run several times in one step.
            self._last_counted, report.non_finite_steps = step.number, report.non_finite_steps + 1
        if findings:
            self._log.add_findings(findings, step.number, step.call, step.loss_scale)
        elif replays:
            self._log.write("fault", [{"step": step.number, "kind": None}])
            if report.non_finite_steps == 1 and report.first is None:
                self._log.remark(self._unexplained(step.number))

    def _unexplained(self, step: int) -> str:
        causes = ["a hook or a custom backward"]
        causes += ["another rank"] * (self._report.rank is not None)
        causes += ["a call too early in the step to be kept"] * self.recorder.dropped_a_call
        causes += ["code that gives other results in a replay, as compiled code may"]
        return (
            f"Step {step} was not finite, but its replay found no op at fault. The fault "
            f"may come from {', or from '.join(causes)}."
        )
