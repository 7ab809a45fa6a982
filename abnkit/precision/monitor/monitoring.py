"""`monitor_precision` checks every step cheaply, and replays some to measure or explain them."""

import math
import os
import sys
import warnings
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from abnkit._torch_private import never_compiled
from abnkit.precision.monitor.bundles import save_bundle
from abnkit.precision.monitor.calls import CallRecorder, ModelCall
from abnkit.precision.monitor.diagnosis import (
    WEIGHTS,
    Diagnosis,
    Symptoms,
    diagnose,
    error_summary,
    finding_without_op,
)
from abnkit.precision.monitor.folder import MonitorFolder
from abnkit.precision.monitor.loss_ops import LossOps
from abnkit.precision.monitor.readings import (
    Reading,
    gradients_of,
    highest_of,
    is_capturing,
    totals_of,
)
from abnkit.precision.monitor.report import MonitorReport
from abnkit.precision.monitor.sampling import Sampler
from abnkit.precision.monitor.steps import StepEnd, StepWatch, inner_optimizer
from abnkit.precision.monitor.trends import Trends
from abnkit.precision.monitor.updates import STALLS, Stall, UpdateChecks
from abnkit.precision.stepper import Stepper
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.op_location import users_line
from abnkit.reports import Row
from abnkit.sync.groups import default_group

# A run that has gone wrong repeats its fault at every step.
_FREE_REPLAYS, _MOST_FINDINGS, _MOST_BUNDLES, _MOST_REMARKS = 8, 100, 3, 10
_EARLY_CHECK = 10  # a step whose update is checked, so that a stall shows before the second sample
_MOST_UNREAD = 8  # calls without gradients whose results a GPU has not yet computed


@contextmanager
def monitor_precision(
    model: nn.Module,
    optimizer: Optimizer | Stepper | None = None,
    *,
    scaler: GradScaler | None = None,
    every: int = 100,
    folder: str | os.PathLike[str] | None = None,
) -> Iterator[MonitorReport]:
    """Watches a whole training run: warns of an overflow or a stall, and names its cause.

        with abnkit.monitor_precision(model, optimizer, scaler=scaler) as report:
            train()
        print(report)

    `report.at_risk` lists the layers that are close to overflowing. `report.first` is the cause of
    the first step that was not finite, with its `.step`, or None. `report.stalls` says why a run
    with finite values does not learn. The run's results do not change.

    Args:
        optimizer: without one it watches inference, and each call of the model is a step.
        scaler: by default, whichever `GradScaler` steps `optimizer`.
        every: the steps from one sample of all layers to the next.
        folder: gets the rows as JSON Lines, and a bundle for `abnkit overflow trace` at a fault.
    """
    optimizer = inner_optimizer(optimizer)
    _check_arguments(model, optimizer, scaler, every)
    world = default_group()
    report = MonitorReport(Trends(every), None if world is None else world.rank())
    files = None if folder is None else MonitorFolder(Path(folder), report.rank, every)
    monitor = _Monitor(report, model, optimizer, every, files)
    with closing(monitor.recorder):
        watch = None if optimizer is None else StepWatch(optimizer, scaler, monitor)
        close = watch.close if watch else lambda: StepEnd(None, False)
        try:
            yield report
        except Exception:  # the loop may have raised over a loss that is NaN
            with suppress(Exception):  # or the device has failed, and the first error says so
                monitor.finish(close())
            raise
        except BaseException:
            close()
            raise
        monitor.finish(close())


def _check_arguments(model: Any, optimizer: Any, scaler: Any, every: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"monitor_precision takes an nn.Module, got {type(model).__name__}")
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
        self,
        report: MonitorReport,
        model: nn.Module,
        optimizer: Any,
        every: int,
        files: MonitorFolder | None,
    ) -> None:
        self.recorder = CallRecorder(model, self._after_inference, trains=optimizer is not None)
        self._report, self._model, self._optimizer = report, self.recorder.model, optimizer
        self._every, self._files = every, files
        self._updates = optimizer and UpdateChecks(self._model, optimizer)
        self._next_sample, self._counted = 0, -1
        self._warned: set[str] = set()  # modules at risk
        self._traced: set[object] = set()  # places whose overflows have been looked into
        self._replays: Counter[str] = Counter()  # by the reason for them
        self._last_replay: dict[str, int] = {}
        self._forward: dict[ModelCall | None, Reading] = {}  # outputs, or under None the losses
        self._unread: deque[tuple[Symptoms, Reading]] = deque()  # of calls without gradients
        self._late: tuple[Symptoms, Reading, StepEnd] | None = None  # of the last gradients
        self._weights_are_lost = self._checks_update = False

    @contextmanager
    def around_backward(self, losses: Any, is_last: bool) -> Iterator[None]:
        """Starts to read forward's results, which a GPU then has ready long before the update."""
        recorder = self.recorder.loss_recorder
        was_recording = recorder.stop()
        ends_forward = is_last and self.recorder.calls and not self.recorder.is_idle()
        if was_recording or ends_forward:
            recorder.ops.note_losses(losses)
        if ends_forward:
            self._forward = self._read_forward(list(self.recorder.calls), recorder.ops)
        yield
        if was_recording and not is_last:  # a gradient penalty, for example, is still to come
            recorder.start()

    @never_compiled
    def before_update(self, end: StepEnd) -> None:
        calls, loss_ops = self.recorder.take()
        if not is_capturing(self.recorder.device):
            with self._pausing():
                self._read_pending(0)
                self._check(Symptoms(self._report.steps, calls, loss_ops), end)

    @never_compiled
    def after_update(self) -> None:
        step, kind = self._report.steps, self.recorder.device.type
        if self._checks_update and not is_capturing(self.recorder.device):
            with self._pausing():
                self._note_stalls(self._updates.after(step))
                self._check_weights(step)
        self._checks_update = False
        self._updates.note_rates()
        if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
            self._note_stalls(self._updates.stale_casts(step, kind))
        self._report.steps += 1
        if not self.recorder.saw_a_call:
            self.recorder.hook_children()

    def finish(self, end: StepEnd) -> None:
        self._next_sample = self._report.steps + 1
        if self.recorder.calls:
            self.before_update(end)
        with self._pausing():
            self._read_pending(0)
        steps = self._report.steps
        if (steps and not self.recorder.saw_a_call) if self._optimizer else not steps:
            self._remark(
                "It saw no call of the model, so it could not check the outputs. Pass the "
                "module that the loop calls, such as the one that torch.compile returned."
            )

    @contextmanager
    def _pausing(self) -> Iterator[None]:
        self.recorder.paused = True
        try:
            with torch.no_grad():
                yield
        finally:
            self.recorder.paused = False

    def _after_inference(self, call: ModelCall) -> None:
        symptoms = Symptoms(self._report.steps, [call], LossOps())
        self._unread.append((symptoms, Reading(call.highest)))
        with self._pausing():
            if self._optimizer is None:
                if symptoms.step >= self._next_sample:
                    self._sample(symptoms, keep=True)
                self._report.steps += 1
            self._read_pending(_MOST_UNREAD)

    def _read_pending(self, most_left: int) -> None:
        """Looks at earlier readings that have arrived, and waits if too many have not."""
        while self._unread and (len(self._unread) > most_left or self._unread[0][1].is_ready):
            symptoms, reading = self._unread.popleft()
            if not (reading.values() < math.inf).all():
                symptoms.broken, symptoms.in_forward = symptoms.calls, True
            if symptoms.in_forward or symptoms.in_sample:
                self._explain(symptoms)
        if self._late is not None and not most_left:
            late, self._late = self._late, None
            self._check_gradients(*late)

    def _check(self, symptoms: Symptoms, end: StepEnd) -> None:
        calls, loss_ops, step = symptoms.calls, symptoms.loss_ops, symptoms.step
        forward, self._forward = self._forward, {}
        if not all(call in forward for call in (None, *calls)):
            forward = self._read_forward(calls, loss_ops)
        symptoms.broken = [x for x in calls if not (forward[x].values() < math.inf).all()]
        symptoms.in_forward = bool(symptoms.broken) or not np.isfinite(forward[None].values()).all()
        is_sampled = bool(calls) and step >= self._next_sample
        found_inf = [end.found_inf] if isinstance(end.found_inf, Tensor) else []
        gradients = gradients_of(self._optimizer) if end.found_inf is None else []
        reading = Reading(found_inf or totals_of(gradients))
        if is_sampled and not symptoms.in_forward:
            self._sample(symptoms, keep=True)
        if not (is_sampled or symptoms.in_forward or end.found_inf is True or reading.is_ready):
            self._late, symptoms.is_late = (symptoms, reading, end), True
        else:
            self._check_gradients(symptoms, reading, end, is_sampled)
        if not (symptoms.in_forward or symptoms.in_gradients):
            if is_sampled or step == _EARLY_CHECK:
                self._note_stalls(self._updates.before(step))
            # Float16 weights overflow easily, but on a GPU a check at every step would wait.
            is_half = (
                bool(gradients) and gradients[0].dtype == torch.float16 and gradients[0].is_cpu
            )
            self._checks_update = is_sampled or step == _EARLY_CHECK or is_half

    def _check_gradients(
        self, symptoms: Symptoms, reading: Reading, end: StepEnd, is_sampled: bool = False
    ) -> None:
        values = reading.values()
        if end.found_inf is None:
            symptoms.in_gradients = not np.isfinite(values).all()
            if symptoms.in_gradients and not symptoms.is_late:  # or only a total is
                symptoms.in_gradients = not all(
                    x.isfinite().all() for x in gradients_of(self._optimizer)
                )
        else:
            symptoms.in_gradients = end.found_inf is True or bool(values.any())
        is_zero = end.found_inf is None and values.size > 0 and not values.any()
        overflows = symptoms.loss_ops.overflows() - self._traced
        self._traced |= overflows
        if symptoms.in_forward or symptoms.in_gradients:
            symptoms.loss_scale = 1.0 if end.scaler is None else end.scaler.get_scale()
        # A skipped step or a zero gradient may be the only sign of an overflow that ended finite.
        is_skip = symptoms.in_gradients and symptoms.loss_scale > 1 and not symptoms.in_forward
        if is_skip or (is_zero and self._is_due("zero", symptoms.step)):
            self._sample(symptoms, keep=False)
        if (
            is_sampled
            or overflows
            or symptoms.in_sample
            or symptoms.in_forward
            or symptoms.in_gradients
        ):
            self._explain(symptoms)
            self._weights_are_lost |= symptoms.in_gradients and end.scaler is None

    def _read_forward(self, calls: list[ModelCall], loss_ops: LossOps) -> dict[Any, Reading]:
        statistics = map(highest_of, self.recorder.half_statistics())
        readings = {x: self._forward.get(x) or Reading(x.highest) for x in calls}
        loss_ops.start_reading()
        return {**readings, None: Reading([*loss_ops.losses, *statistics])}

    def _check_weights(self, step: int) -> None:
        try:
            overflow = None if self._weights_are_lost else self._updates.overflow()
        except Exception as error:  # an optimizer may hold any kind of tensor
            return self._remark(f"It could not check the update. {error_summary(error)}")
        if overflow is not None:
            module, name, tensor, findings = overflow
            plain = replace(finding_without_op(WEIGHTS, name, tensor), module=module)
            line, self._weights_are_lost = users_line(sys._getframe()), True
            self._note_findings([replace(x, source=line) for x in findings or [plain]], step)

    def _sample(self, symptoms: Symptoms, keep: bool) -> None:
        """Replays the first call of each module that has a gradient, or else its first call."""
        calls, step, sampler = symptoms.calls, symptoms.step, Sampler(self._model)
        ranked = [call for call in calls if call.gradients] + calls
        chosen = {call.module: call for call in reversed(ranked)}
        for call in chosen.values() if keep else calls:
            try:
                sampler.measure(call, max(symptoms.loss_scale, 1))
            except Exception as error:  # nothing that goes wrong in a replay may end the run
                self._remark(f"A replay stopped early. {error_summary(error)}")
        samples = sampler.samples(step)
        symptoms.in_sample |= not sampler.overflows <= self._traced
        self._traced |= sampler.overflows
        if not keep:  # backward ran without the loss scale, unless the loss had overflowed by it
            given = (x for call in calls for x in call.gradients.values())
            symptoms.in_sample |= not sampler.gradients_are_finite and all(
                x.isfinite().all() for x in given
            )
            return
        self._next_sample = (step // self._every + 1) * self._every
        self.recorder.list_modules()
        if counts := [(name, float(is_tiny), 1) for name, is_tiny in sampler.underflows.items()]:
            self._note_stalls([Stall.among("underflow", step, counts)])
        if samples:
            self._report.trends.add(samples)
            risks = self._report.at_risk
            self._write("sample", map(asdict, samples.values()))
            self._write("risk", map(asdict, risks))
            if new := [risk for risk in risks if risk.module not in self._warned]:
                self._warned |= {risk.module for risk in new}
                more = f" {len(risks) - 1} more are in the report's .at_risk." * (len(risks) > 1)
                self._warn(f"{new[0]}{more}")

    def _note_stalls(self, stalls: list[Stall]) -> None:
        report = self._report
        for stall in stalls:
            report.trends.add_share(stall.kind, stall.step, stall.share)
            if stall.share >= STALLS[stall.kind][0] and all(
                x.kind != stall.kind for x in report.stalls
            ):
                report.stalls.append(stall)
                self._write("stall", [asdict(stall)])
                self._remark(str(stall))

    def _is_due(self, reason: str, step: int, uses_up: bool = True) -> bool:
        """Allows a few replays for each reason, and then one for each sample."""
        is_due = (
            self._replays[reason] < _FREE_REPLAYS or step - self._last_replay[reason] >= self._every
        )
        if is_due and uses_up:
            self._replays[reason] += 1
            self._last_replay[reason] = step
        return is_due

    def _explain(self, symptoms: Symptoms) -> None:
        report, step = self._report, symptoms.step
        is_broken = symptoms.in_forward or symptoms.in_gradients
        reason = "forward" if symptoms.in_forward else "backward"
        is_due = not is_broken or self._is_due(reason, step, uses_up=False)
        found = diagnose(self._model, symptoms) if is_due else Diagnosis()
        findings = [x for x in found.findings if not (self._weights_are_lost and x.op == WEIGHTS)]
        if found.error is not None:
            self._remark(f"A replay stopped early. {found.error}")
        if not (findings or symptoms.in_forward):
            if not symptoms.in_gradients:  # whatever a sample saw was harmless
                return
            if symptoms.loss_scale > 1:
                report.scaler_skips += 1
                self._write("skip", [{"step": step, "loss_scale": symptoms.loss_scale}])
                return
        self._is_due(reason, step)
        if self._counted < step:  # a closure is checked at each of its evaluations
            self._counted, report.non_finite_steps = step, report.non_finite_steps + 1
        if findings:
            self._note_findings(findings, step, found.call, symptoms.loss_scale)
        elif is_due:
            self._write("fault", [{"step": step, "kind": None}])
            if report.non_finite_steps == 1 and report.first is None:
                self._remark(self._unexplained(step))

    def _note_findings(
        self, findings: list[Finding], step: int, call: ModelCall | None = None, scale: float = 1.0
    ) -> None:
        report = self._report
        findings = [replace(x, step=step, rank=report.rank) for x in findings]
        known = {finding.site for finding in report.findings}
        first, bundle = findings[0], None
        new = [finding for finding in findings if finding.site not in known]
        report.findings += new[: _MOST_FINDINGS - len(report.findings)]
        is_new = first.site not in known and len(known) < _MOST_FINDINGS
        if is_new and self._files and call and len(report.bundles) < _MOST_BUNDLES:
            try:
                path = self._files.bundle_path(step)
                save_bundle(path, self._model, call, first, scale)
                report.bundles.append(bundle := path)
            except Exception as error:  # such as a full disk
                self._remark(f"It saved no bundle. {error_summary(error)}")
        self._write("fault", [first.row() | {"bundle": bundle and bundle.name}])
        if is_new:
            self._warn(f"{first}" + (f"\n  saved   {bundle}" if bundle else ""))

    def _unexplained(self, step: int) -> str:
        causes = ["a hook or a custom backward"]
        causes += ["another rank"] * (self._report.rank is not None)
        causes += ["a call too early in the step to be kept"] * self.recorder.dropped_a_call
        causes += ["code that computes otherwise in a replay, as compiled code may"]
        return (
            f"Step {step} was not finite, but its replay found no op at fault. The fault "
            f"may come from {', or from '.join(causes)}."
        )

    def _write(self, event: str, rows: Iterable[Row]) -> None:
        try:
            if self._files is not None:
                self._files.write(event, rows)
        except OSError as error:
            self._remark(f"It could not write its rows. {error_summary(error)}")

    def _remark(self, text: str) -> None:
        remarks = self._report.remarks
        if text not in remarks and len(remarks) < _MOST_REMARKS:
            remarks.append(text)
            self._warn(text)

    def _warn(self, text: str) -> None:
        on = "" if self._report.rank is None else f" on rank {self._report.rank}"
        warnings.warn(f"abnkit.monitor_precision{on}: {text}", stacklevel=1)
