"""Measures training steps of one model with each way of saving memory."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch

from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError, first_line, is_out_of_memory
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.common.parameters import one_of
from abnkit.lab.compare.costs import memory_columns
from abnkit.lab.compare.gradient_error import GradientCheck
from abnkit.lab.compare.report import Comparison, Measurement
from abnkit.lab.studies.accuracy import FULL_CHANNEL
from abnkit.lab.workload import Workload
from abnkit.lab.workload.budgets import (
    BUDGETED,
    DEFAULT_BUDGET,
    DEFAULT_BUDGETS,
    budget_for,
    memory_limit,
    read_budget,
)
from abnkit.lab.workload.methods import METHODS
from abnkit.lab.workload.steps import DTYPES, precision_named, trainer
from abnkit.memory.profiling import profile_step
from abnkit.memory.step import Step
from abnkit.nn import InPlaceABN
from abnkit.reports import Row

DEFAULT_METHODS = tuple(method for method in METHODS if method not in ("compile", "inplace_abn"))

Budgets = Sequence[float | str]


def compare(
    workload: Workload,
    methods: Sequence[str] = DEFAULT_METHODS,
    dtypes: Sequence[str] = ("float32",),
    *,
    budgets: Budgets | Mapping[str, Budgets] = (),
    steps: int = 3,
    memory: int | str | None = None,
    progress: Progress = no_progress,
) -> Comparison:
    """Measures stock layers and each method. With `steps=0`, or on meta, nothing is timed.

    `budgets` are for `planned` and `compile`, but `compile` takes only those that are shares. A
    dict gives each method its own budgets.
    """
    methods = list(dict.fromkeys(one_of("method", name, METHODS) for name in ("stock", *methods)))
    dtypes = list(dict.fromkeys(one_of("dtype", name, DTYPES) for name in dtypes))
    for method in methods:
        workload.check_method(method)
    cases = _with_budgets(methods, budgets)
    limit, device = memory_limit(memory, workload.device), torch.device(workload.device)
    progress("preparing the batch", 0)
    description = workload.describe()

    rows: list[Measurement] = []
    for index, dtype in enumerate(dtypes):

        def within(doing: str, share: float, index: int = index) -> None:
            progress(f"{dtypes[index]}, {doing}", (index + share) / len(dtypes))

        trials = [_Trial(Measurement(method, dtype, budget)) for method, budget in cases]
        with warnings.catch_warnings():
            # A budget's first step may go over while it is planned. The table has the peaks.
            warnings.filterwarnings("ignore", "This step took")
            _run_trials(trials, workload, steps, limit, within)
        rows += (trial.row for trial in trials)
    return Comparison(
        description,
        workload.settings() | {"steps": steps, "memory_bytes": limit},
        results.environment(device) | ({"device": "meta"} if device.type == "meta" else {}),
        rows,
        [] if device.type == "meta" else _float16_statistics(device),
    )


def _with_budgets(
    methods: Sequence[str], budgets: Budgets | Mapping[str, Budgets]
) -> list[tuple[str, float | str | None]]:
    if not isinstance(budgets, Mapping):
        given = list(map(read_budget, budgets))
        shares = [budget for budget in given if not isinstance(budget, str)]
        budgets = {"planned": given, "compile": shares if "planned" in methods else given}
    for name in budgets:
        one_of("method with a budget", name, BUDGETED, exact=True)
    cases: list[tuple[str, float | str | None]] = []
    for method in methods:
        if method in BUDGETED:
            own = budgets.get(method) or [DEFAULT_BUDGETS[method]]
            cases += [(method, budget_for(method, budget)) for budget in own]
        else:
            cases.append((method, None))
    return list(dict.fromkeys(cases))


def _float16_statistics(device: torch.device) -> list[Row]:
    """Takes the statistics of half a million float16 values with mean 3, naively and by abnkit."""
    values = torch.randn(1, 1, FULL_CHANNEL, generator=torch.Generator().manual_seed(0))
    x = (values + 3).to(device, torch.float16)
    layer: Any = InPlaceABN(1, momentum=1.0, device=device).half()
    layer(x)
    mean = x.sum() / FULL_CHANNEL
    found = {
        "sum / size in fp16": (mean, (x - mean).square().sum() / (FULL_CHANNEL - 1)),
        "abnkit in fp16": (layer.running_mean, layer.running_var),
        "float64": (x.double().mean(), x.double().var()),
    }
    return [{"method": k, "mean": float(m), "variance": float(v)} for k, (m, v) in found.items()]


@dataclass
class _Trial:
    row: Measurement
    step: Step | None = None  # None once it has failed

    @contextmanager
    def attempt(self, doing: str) -> Iterator[None]:
        """Records an error in the method's row. It raises only if the model cannot run at all."""
        try:
            yield
        except Exception as error:
            if self.row.method == "stock" and isinstance(error, InputError):
                raise
            cause = "out of memory" if is_out_of_memory(error) else first_line(error, brief=True)
            self.row = replace(self.row, failure=self.row.failure or f"{doing}: {cause}")


def _run_trials(
    trials: list[_Trial], workload: Workload, steps: int, limit: int, progress: Progress
) -> None:
    computes = workload.device != "meta"
    share = 0.6 if computes and steps else 1.0
    check = GradientCheck(workload.step("stock"))
    for index, trial in enumerate(trials):
        row, first = trial.row, not index
        hint = " (compiling takes minutes)" * (row.method == "compile")
        progress(f"{row.label}: memory{hint}", share * index / len(trials))
        with (
            trial.attempt("not measured"),
            workload.explaining_failures() if first else nullcontext(),
        ):
            budget = DEFAULT_BUDGET if row.budget is None else row.budget
            step = workload.step(row.method, precision_named(row.dtype), budget)
            row = replace(row, wrapped=workload.wrapped_by(row.method))
            trial.row, trial.step = replace(row, **memory_columns(profile_step(step), limit)), step
        if computes and trial.step is not None:
            progress(
                f"{row.label}: checking gradients against float64",
                share * (index + 0.4) / len(trials),
            )
            with trial.attempt("gradients not checked"):
                trial.row = replace(trial.row, gradient_error=check.error(trial.step))
    del check
    if computes and steps:
        _time(trials, steps, lambda _, done: progress("timing training steps", 0.6 + 0.4 * done))


def _time(trials: list[_Trial], steps: int, progress: Progress) -> None:
    def timer(trial: _Trial, step: Step) -> Callable[[], float]:
        train = trainer(step)

        def timed() -> float:
            if trial.step is not None:
                with trial.attempt("not timed"):
                    return seconds(train, step.device)
            trial.step = None
            return 0.0

        return timed

    timers = {trial.row.label: timer(trial, trial.step) for trial in trials if trial.step}
    times = interleaved_medians(timers, steps, progress)
    for trial in trials:
        if trial.step is not None:
            trial.row = replace(trial.row, step_seconds=times[trial.row.label])
