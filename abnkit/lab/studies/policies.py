"""Compares the precision policies O0 to O3 by speed, memory, skipped steps and overflows."""

import copy
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Annotated, Literal

import torch
from torch import Tensor

from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.errors import InputError, first_line
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds, seeded
from abnkit.lab.common.parameters import DTYPES, Range, checked
from abnkit.lab.studies.accuracy import HalfDtype
from abnkit.lab.workload import Workload
from abnkit.lab.workload.arguments import shape_text
from abnkit.lab.workload.parameters import takes_workload
from abnkit.lab.workload.steps import Level
from abnkit.memory.profiling import profile_step
from abnkit.memory.step import OPTIMIZERS, Step
from abnkit.memory.trees import tensors_in
from abnkit.precision import Policy, trace_precision
from abnkit.precision.trace.findings import module_label
from abnkit.reports import Row, format_bytes
from abnkit.reports.report import grouped

Method = Literal["stock", "checkpoint", "inplace", "recompute", "recompute8"]

_INFERENCE_ROUNDS = 3


class _Run:
    """Trains one copy of the model. Each step has its own seed, so a rerun repeats it."""

    def __init__(self, step: Step, policy: Policy, optimizer: str, seed: int) -> None:
        self.untrained, self.policy, self._device = step, policy, step.device
        self._optimizer, self._seed = optimizer, seed
        self._step = replace(step, model=policy.prepare(copy.deepcopy(step.model)))
        self._model = self._step.model
        self.stepper = policy.stepper(OPTIMIZERS[optimizer](self._model.parameters()))
        self.losses: list[float] = []
        self.failure: tuple[int, str] | None = None  # the step, and what was not finite
        self.error: str | None = None

    def train(self) -> float:
        """Takes one step and returns its seconds, or NaN if the model has raised an error."""
        if self.error is not None:
            return math.nan
        try:
            with seeded(self._seed + len(self.losses), self._device):
                taken = seconds(self._train_once, self._device)
        except Exception as error:  # any model may refuse any dtype, and that is a result
            self.error = first_line(error)
            return math.nan
        self._check("loss", [torch.tensor(self.losses[-1])])
        self._check("weights", self._model.parameters())
        self._check("statistics", [b for n, b in self._model.named_buffers() if "running_" in n])
        return taken

    def infer(self) -> float:
        outputs = []
        self._model.eval()
        try:
            with torch.no_grad(), self.policy.context(self._device):
                taken = seconds(lambda: outputs.append(self._step.output()), self._device)
        except Exception as error:
            self.error = self.error or f"in eval, {first_line(error)}"
            return math.nan
        self._check("eval output", tensors_in(outputs))
        return taken

    def cause(self) -> str | None:
        """Repeats the run with the failing step traced, and returns the op at fault."""
        if self.failure is None and self.error is None:
            return None
        last, what = self.failure or (len(self.losses) + 1, "")
        in_eval = what == "eval output" or (not what and str(self.error).startswith("in eval"))
        again = _Run(self.untrained, self.policy, self._optimizer, self._seed)
        for _ in range(len(self.losses) if in_eval else last - 1):
            again.train()
        with trace_precision(again._model) as report:
            (again.infer if in_eval else again.train)()
        found = report.first or next(iter(report.scaler_skips), None)
        if found is None:
            return None
        return f"{found.kind} in {found.op} of {module_label(found.module)}"

    def _train_once(self) -> None:
        with self.policy.context(self._device):
            loss = self._step.loss(self._step.output())
        self.stepper.backward(loss)
        self.stepper.step()
        self.losses.append(loss.item())

    def _check(self, what: str, tensors: Iterable[Tensor]) -> None:
        if self.failure is None and not all(tensor.isfinite().all() for tensor in tensors):
            self.failure = (len(self.losses), what)


def _policies(levels: Iterable[str], dtypes: Iterable[str], cudnn: Iterable[bool]) -> list[Policy]:
    grid = itertools.product(cudnn, dtypes, levels)
    return list(
        dict.fromkeys(
            Policy(level, DTYPES["float32" if level == "O0" else dtype], on)
            for on, dtype, level in grid
        )
    )


def _check_that_it_trains(step: Step) -> None:
    if not any(parameter.requires_grad for parameter in step.model.parameters()):
        raise InputError("the model has no parameter to train")
    run = _Run(step, Policy("O0"), "sgd", 0)
    run.train()
    if run.error is not None:
        raise InputError(
            f"the model fails in float32 on an input of shape {step.shape}: {run.error}. "
            "Give its input with shape or inputs"
        )


def _measure(runs: dict[str, _Run], steps: int) -> Iterator[Row]:
    """Trains the methods in turns under one policy, and yields a row for each."""
    training = interleaved_medians({name: run.train for name, run in runs.items()}, steps - 1)
    inference = interleaved_medians({n: run.infer for n, run in runs.items()}, _INFERENCE_ROUNDS)
    for method, run in runs.items():
        step, policy, memory = run.untrained, run.policy, None
        if run.losses:
            memory = profile_step(replace(step, precision=policy, optimizer=None))
        rates = [(step.batch or 1) / times[method] for times in (training, inference)]
        yield {
            "policy": policy.level,
            "dtype": str(policy.dtype).removeprefix("torch."),
            "cudnn": policy.cudnn,
            "method": method,
            "train_fps": rates[0] if len(run.losses) == steps else None,
            "inference_fps": None if math.isnan(rates[1]) else rates[1],
            "saved_bytes": memory and memory.saved_bytes,
            "peak_bytes": memory and memory.peak_bytes,
            "skipped_steps": run.stepper.skipped_steps,
            "first_nonfinite_step": run.failure and run.failure[0],
            "nonfinite": run.failure and run.failure[1],
            "last_loss": run.losses[-1] if run.losses else None,
            "cause": run.cause(),
            "error": run.error,
        }


@checked
@takes_workload(synthetic=True)
def run(
    workload: Workload,
    *,
    policies: tuple[Level, ...] = ("O0", "O1", "O2", "O3", "O3-norms"),
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    cudnn: Annotated[tuple[bool, ...], "whether to use cuDNN, or on a CPU oneDNN"] = (True, False),
    methods: tuple[Method, ...] = ("stock", "inplace"),
    optimizer: Literal["sgd", "adam"] = "sgd",
    steps: Annotated[int, Range(2, 100_000), "training steps; the first is not timed"] = 6,
    progress: Progress = no_progress,
) -> StudyReport:
    """Every run starts from the same weights and trains on the same batch."""
    device, seed = torch.device(workload.device), workload.seed or 0
    with seeded(seed, device):
        _check_that_it_trains(workload.stock)
        by_method: dict[str, Step] = {method: workload.step(method) for method in methods}
        grid, rows = _policies(policies, dtypes, cudnn), list[Row]()
        for index, policy in enumerate(grid):
            progress(str(policy), index / len(grid))
            runs = {name: _Run(step, policy, optimizer, seed) for name, step in by_method.items()}
            rows += _measure(runs, steps)
    shape = shape_text(workload.batch_shape)
    heading = f"{workload.model} on {shape} input, {steps} steps of {optimizer}, on {device}"
    table, remarks = list(map(_shown, rows)), _remarks(rows, device.type == "cpu")
    return StudyReport(heading, rows, _charts(rows), table, remarks)


def _setting(row: Row) -> str:
    return f"{row['policy']} {row['dtype']}" + ("" if row["cudnn"] else ", no cuDNN")


def _shown(row: Row) -> Row:
    failure = row["nonfinite"] and "{nonfinite}, step {first_nonfinite_step}".format(**row)
    return {name: row[name] for name in ("policy", "dtype", "cudnn", "method")} | {
        "train fps": row["train_fps"],
        "infer fps": row["inference_fps"],
        "saved": row["saved_bytes"] and format_bytes(row["saved_bytes"]),
        "peak": row["peak_bytes"] and format_bytes(row["peak_bytes"]),
        "skipped": row["skipped_steps"],
        "loss": row["last_loss"],
        "first non-finite": failure or (row["error"] and "raises"),
    }


def _remarks(rows: list[Row], on_cpu: bool) -> list[str]:
    remarks = []
    for reasons, group in grouped(rows, ["cause", "error"]).items():
        if any(reasons):
            cases = "; ".join(f"{row['method']} {_setting(row)}" for row in group)
            remarks.append(f"{cases}: {'; '.join(filter(None, reasons))}")
    if not any(row["nonfinite"] or row["error"] for row in rows):
        remarks.append("Nothing failed: every loss, weight, statistic and output stayed finite.")
    remarks.append("fps counts samples a second. The memory figures count only activations.")
    if on_cpu:
        remarks.append("These are CPU timings, which do not predict a GPU's. cudnn means oneDNN.")
    return remarks


def _charts(rows: list[Row]) -> list[Chart]:
    def failure(row: Row) -> str:
        if row["nonfinite"]:
            return f"inf or NaN in {row['nonfinite']}"
        return "raises" if row["error"] else "skips steps" if row["skipped_steps"] else "no failure"

    amounts = ("train_fps", "inference_fps", "saved_bytes")
    drawn = [
        row | {"policy": _setting(row), "failure": failure(row)} | {y: row[y] or 0 for y in amounts}
        for row in rows
    ]
    plots = [Plot("policy", y, series=("method",), size=(9, 11)) for y in amounts]
    return [Chart(plot, drawn) for plot in (*plots, Plot("policy", "method", colour="failure"))]
