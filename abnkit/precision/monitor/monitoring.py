"""`monitor_precision`: checks every step cheaply, and replays some to measure or explain them."""

import math
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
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
from abnkit.precision.monitor.calls import CallRecorder, ModelCall, highest_of
from abnkit.precision.monitor.diagnosis import WEIGHTS, Diagnosis, Evidence, diagnose, obstacle_in
from abnkit.precision.monitor.folder import MonitorFolder
from abnkit.precision.monitor.readings import gradients_of, read_together, totals_of
from abnkit.precision.monitor.report import MonitorReport
from abnkit.precision.monitor.sampling import Sampler
from abnkit.precision.monitor.steps import StepEnd, StepWatch, inner_optimizer
from abnkit.precision.monitor.trends import Samples, Trends
from abnkit.precision.stepper import Stepper
from abnkit.precision.trace.findings import Finding
from abnkit.reports import Row
from abnkit.sync.groups import default_group

# A run that has gone wrong repeats its fault at every step.
_FREE_REPLAYS, _MOST_FINDINGS, _MOST_BUNDLES, _MOST_REMARKS = 8, 100, 3, 10


@contextmanager
def monitor_precision(
    model: nn.Module,
    optimizer: Optimizer | Stepper,
    *,
    scaler: GradScaler | None = None,
    every: int = 100,
    folder: str | os.PathLike[str] | None = None,
) -> Iterator[MonitorReport]:
    """Watches a whole training run: warns before an overflow, and names the cause of one.

        with abnkit.monitor_precision(model, optimizer, scaler=scaler) as report:
            train()
        print(report)

    `report.at_risk` lists the layers that are close to overflowing. `report.first` is the cause of
    the first step that was not finite, with its `.step`, or None. The run's results do not change.

    Args:
        scaler: by default, whichever `GradScaler` steps `optimizer`.
        every: the steps from one sample of all layers to the next.
        folder: gets the rows as JSON Lines, and a bundle for `abnkit overflow trace` at a fault.
    """
    optimizer = inner_optimizer(optimizer)
    _check_arguments(model, optimizer, scaler, every)
    world = default_group()
    report = MonitorReport(trends := Trends(every), None if world is None else world.rank())
    files = None if folder is None else MonitorFolder(Path(folder), report.rank, every)
    with ExitStack() as stack:
        stack.callback((recorder := CallRecorder(model)).close)
        monitor = _Monitor(report, trends, recorder, optimizer, every, files)
        watch = StepWatch(optimizer, scaler, monitor.check, monitor.count)
        try:
            yield report
        except Exception:  # the loop may have raised over a loss that is NaN
            with suppress(Exception):  # or the device has failed, and the first error says so
                monitor.finish(watch.close())
            raise
        except BaseException:
            watch.close()
            raise
        monitor.finish(watch.close())


def _check_arguments(model: Any, optimizer: Any, scaler: Any, every: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"monitor_precision takes an nn.Module, got {type(model).__name__}")
    if not isinstance(optimizer, Optimizer):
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
        trends: Trends,
        recorder: CallRecorder,
        optimizer: Optimizer,
        every: int,
        files: MonitorFolder | None,
    ) -> None:
        self._report, self._trends, self._recorder = report, trends, recorder
        self._optimizer, self._every, self._files = optimizer, every, files
        self._next_sample, self._counted = 0, -1
        self._warned: set[str] = set()  # modules at risk
        self._traced: set[tuple[str, str]] = set()  # overflows that a sample has shown
        # By whether forward was suspect: how many steps were examined, and the last of them.
        self._examined = {False: (0, 0), True: (0, 0)}
        self._spoilt = False  # whether gradients that were not finite have reached the weights

    @never_compiled
    def count(self) -> None:
        self._report.steps += 1
        if not self._recorder.saw_a_call:
            self._recorder.look_deeper()

    def finish(self, end: StepEnd) -> None:
        self._next_sample = self._report.steps + 1
        if self._recorder.has_calls:
            self.check(end)
        if self._report.steps and not self._recorder.saw_a_call:
            self._remark(
                "It saw no call of the model, so it could check only the gradients. Pass the "
                "module that the loop calls, such as the one that torch.compile returned."
            )

    @never_compiled
    def check(self, end: StepEnd) -> None:
        calls = self._recorder.take()
        self._recorder.paused = True
        try:
            with torch.no_grad():
                self._check(calls, end)
        finally:
            self._recorder.paused = False

    def _check(self, calls: list[ModelCall], end: StepEnd) -> None:
        step = self._report.steps
        sampler = self._sample(calls) if calls and step >= self._next_sample else None
        gradients = gradients_of(self._optimizer) if end.found_inf is None else []
        totals, losses, statistics, verdict, readings, *outputs = read_together(
            [
                totals_of(gradients),
                end.losses,
                [*map(highest_of, self._recorder.half_statistics())],
                [end.found_inf] if isinstance(end.found_inf, Tensor) else [],
                sampler.readings() if sampler else [],
                *(call.highest for call in calls),
            ]
        )
        broken = [call for call, x in zip(calls, outputs, strict=True) if not (x < math.inf).all()]
        in_forward = bool(broken) or not (np.isfinite(losses).all() and all(statistics < math.inf))
        in_gradients = end.found_inf is True or bool(verdict.any())
        if not np.isfinite(totals).all():  # or only a total has overflowed
            in_gradients = not all(gradient.isfinite().all() for gradient in gradients)
        hidden = False
        if sampler is not None and not in_forward:
            samples = sampler.samples(step, readings)
            hidden = not sampler.overflows <= self._traced
            self._traced |= sampler.overflows
            self._note_samples(samples)
        if in_forward or in_gradients or hidden:
            scale = 1.0 if end.scaler is None else end.scaler.get_scale()
            symptoms = (in_forward, in_gradients, hidden)
            self._explain(Evidence(calls, broken, end.losses, scale, *symptoms))
            self._spoilt |= in_gradients and end.scaler is None

    def _sample(self, calls: list[ModelCall]) -> Sampler:
        """The first call of each module that has a gradient, or else its first."""
        self._next_sample = (self._report.steps // self._every + 1) * self._every
        self._recorder.survey()
        ranked = [call for call in calls if call.gradients] + calls
        chosen = {call.module: call for call in reversed(ranked)}
        sampler = Sampler(self._recorder.model)
        for call in chosen.values():
            try:
                sampler.measure(call)
            except Exception as error:  # nothing that goes wrong in a replay may end the run
                self._remark(f"A replay stopped early. {obstacle_in(error)}")
        return sampler

    def _note_samples(self, samples: Samples) -> None:
        if not samples:
            return
        self._trends.add(samples)
        risks = self._trends.risks()
        self._write("sample", map(asdict, samples.values()))
        self._write("risk", map(asdict, risks))
        if new := [risk for risk in risks if risk.module not in self._warned]:
            self._warned |= {risk.module for risk in new}
            more = f" {len(risks) - 1} more are in the report's .at_risk." * (len(risks) > 1)
            self._warn(f"{new[0]}{more}")

    def _explain(self, evidence: Evidence) -> None:
        report, step = self._report, self._report.steps
        number, last = self._examined[evidence.suspects_forward]
        is_due = number < _FREE_REPLAYS or step - last >= self._every
        found = diagnose(self._recorder.model, evidence) if is_due else Diagnosis()
        findings = [x for x in found.findings if not (self._spoilt and x.op == WEIGHTS)]
        if found.obstacle is not None:
            self._remark(f"A replay stopped early. {found.obstacle}")
        if not (findings or evidence.in_forward):
            if not evidence.in_gradients:  # what the sample saw was harmless
                return
            if evidence.loss_scale > 1:
                report.scaler_skips += 1
                self._write("skip", [{"step": step, "loss_scale": evidence.loss_scale}])
                return
        if is_due:
            self._examined[evidence.suspects_forward] = (number + 1, step)
        if self._counted < step:  # a closure is checked at each of its evaluations
            self._counted, report.non_finite_steps = step, report.non_finite_steps + 1
        if findings:
            self._note_findings(findings, found.call, evidence.loss_scale)
        elif is_due:
            self._write("fault", [{"step": step, "kind": None}])
            if report.non_finite_steps == 1:
                self._remark(self._unexplained())

    def _note_findings(self, findings: list[Finding], call: ModelCall | None, scale: float) -> None:
        report = self._report
        findings = [replace(x, step=report.steps, rank=report.rank) for x in findings]
        known = {finding.site for finding in report.findings}
        first, bundle = findings[0], None
        new = [finding for finding in findings if finding.site not in known]
        report.findings += new[: _MOST_FINDINGS - len(report.findings)]
        is_new = first.site not in known and len(known) < _MOST_FINDINGS
        if is_new and self._files and call and len(report.bundles) < _MOST_BUNDLES:
            try:
                path = self._files.bundle_path(report.steps)
                save_bundle(path, self._recorder.model, call, first, scale)
                report.bundles.append(bundle := path)
            except Exception as error:  # such as a full disk
                self._remark(f"It saved no bundle. {obstacle_in(error)}")
        self._write("fault", [first.row() | {"bundle": bundle and bundle.name}])
        if is_new:
            self._warn(f"{first}" + (f"\n  saved   {bundle}" if bundle else ""))

    def _unexplained(self) -> str:
        causes = ["a term of the loss that bypasses the model's outputs"]
        causes += ["another rank"] * (self._report.rank is not None)
        causes += ["a call too early in the step to be kept"] * self._recorder.dropped_a_call
        causes += ["code that computes otherwise in a replay, as compiled code may"]
        return (
            f"Step {self._report.steps} was not finite, but its replay blames no op. The fault "
            f"may come from {', or from '.join(causes)}."
        )

    def _write(self, event: str, rows: Iterable[Row]) -> None:
        try:
            if self._files is not None:
                self._files.write(event, rows)
        except OSError as error:
            self._remark(f"It could not write its rows. {obstacle_in(error)}")

    def _remark(self, text: str) -> None:
        remarks = self._report.remarks
        if text not in remarks and len(remarks) < _MOST_REMARKS:
            remarks.append(text)
            self._warn(text)

    def _warn(self, text: str) -> None:
        on = "" if self._report.rank is None else f" on rank {self._report.rank}"
        warnings.warn(f"abnkit.monitor_precision{on}: {text}", stacklevel=1)
