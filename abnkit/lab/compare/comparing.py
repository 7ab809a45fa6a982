"""Training steps of one model under each way of saving memory, side by side."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch

from abnkit.lab.common import naive_statistics, results
from abnkit.lab.common.errors import InputError, first_line
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.common.parameters import one_of
from abnkit.lab.compare.gradient_error import GradientCheck
from abnkit.lab.compare.measurement import MethodReport
from abnkit.lab.compare.report import Comparison, Measurement
from abnkit.lab.workload.arguments import (
    BlockNames,
    Count,
    Inputs,
    Loss,
    Model,
    ModelArgs,
    Shape,
    Weights,
)
from abnkit.lab.workload.budgets import (
    BUDGETED,
    DEFAULT_BUDGET,
    DEFAULT_BUDGETS,
    MethodBudget,
    budget_for,
    read_budget,
)
from abnkit.lab.workload.description import (
    DEFAULT_BATCH,
    DTYPES,
    Workload,
    is_out_of_memory,
    precision_named,
    profile_step,
    study_workload,
    trainer,
)
from abnkit.lab.workload.methods import METHODS
from abnkit.memory.step import Step
from abnkit.remat.sizes import parse_size

DEFAULT_METHODS = tuple(method for method in METHODS if method != "compile")

Dtype = Literal["float32", "float16", "bfloat16"]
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
    """Stock layers are always measured. With `steps=0` nothing is timed; on meta, only bytes.

    `budgets` are for `planned` and `compile`, of which the latter takes only the shares. A dict
    gives each its own.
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
        _run_trials(trials, workload, steps, limit, within)
        rows += (trial.row for trial in trials)
    return Comparison(
        description,
        settings_of(workload) | {"steps": steps, "memory_bytes": limit},
        results.environment(device) | ({"device": "meta"} if device.type == "meta" else {}),
        rows,
        [] if device.type == "meta" else naive_statistics.sum_over_size(device),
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


def memory_limit(memory: int | str | None, device: str) -> int:
    """By default a GPU's own memory, and elsewhere 16 GiB."""
    if memory is None and torch.device(device).type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    try:
        return parse_size("16GiB" if memory is None else memory)
    except ValueError as error:
        raise InputError(str(error)) from None


def settings_of(workload: Workload) -> dict[str, Any]:
    settings = {k: str(v) if isinstance(v, Path) else v for k, v in asdict(workload).items()}
    for name in (
        "synthetic",
        "input_scale",
        "inputs",
        "loss",
        "model_args",
        "blocks",
    ):  # where used
        if settings[name] == getattr(Workload, name):
            del settings[name]
    used = {"batch": workload.samples, "size": workload.resolution}
    return settings | used | {"photographs": workload.photographs}


@dataclass
class _Trial:
    row: Measurement
    step: Step | None = None  # None once it has failed

    @contextmanager
    def attempt(self, doing: str) -> Iterator[None]:
        """One method's failure is a result. Only a model that cannot run at all ends the run."""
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
        waiting = " (compiling takes minutes)" * (row.method == "compile")
        progress(f"{row.label}: memory{waiting}", share * index / len(trials))
        with (
            trial.attempt("not measured"),
            workload.explaining_failures() if first else nullcontext(),
        ):
            budget = DEFAULT_BUDGET if row.budget is None else row.budget
            step = workload.step(row.method, precision_named(row.dtype), budget)
            row = replace(row, wrapped=workload.wrapped_by(row.method))
            trial.row, trial.step = replace(row, **_memory_columns(step, limit)), step
        if computes and trial.step is not None:
            progress(f"{row.label}: gradients against float64", share * (index + 0.4) / len(trials))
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


def _memory_columns(step: Step, limit: int) -> dict[str, Any]:
    report = profile_step(step)
    return {
        "held_bytes": report.saved_bytes,
        "peak_bytes": report.peak_bytes,
        "allocator_peak_bytes": report.allocator_peak_bytes,
        "total_peak_bytes": report.total_peak_bytes,
        "largest_batch": report.largest_batch(limit),
    }


def measure_memory(
    *,
    model: Model = "resnet50",
    model_args: ModelArgs = (),
    weights: Weights = None,
    activation: Annotated[str | None, "replaces the model's ReLUs"] = None,
    method: str = "stock",
    dtype: Dtype = "float32",
    batch: Count | None = DEFAULT_BATCH,
    resolution: Count = 224,
    shape: Shape = (),
    inputs: Inputs = None,
    loss: Loss = None,
    channels_last: bool = False,
    budget: MethodBudget = DEFAULT_BUDGET,
    blocks: BlockNames = (),
    memory: Annotated[str | None, "for the largest batch: the GPU's, or 16GiB"] = None,
    seed: int = 0,
    device: Annotated[str, "cpu, cuda or meta"] = "cpu",
) -> MethodReport:
    """The bytes of one training step with SGD."""
    limit = memory_limit(memory, device)
    workload = study_workload(
        model,
        model_args=model_args,
        weights=weights,
        activation=activation,
        batch=batch,
        resolution=resolution,
        shape=shape,
        inputs=inputs,
        loss=loss,
        blocks=tuple(blocks),
        channels_last=channels_last,
        seed=seed,
        device=device,
    )
    step = workload.step(method, precision_named(one_of("dtype", dtype, DTYPES)), budget)
    with workload.explaining_failures():
        return _method_report(workload, method, _memory_columns(step, limit))


def measure_speed(
    *,
    model: Model = "resnet50",
    model_args: ModelArgs = (),
    weights: Weights = None,
    activation: Annotated[str | None, "replaces the model's ReLUs"] = None,
    method: str = "stock",
    dtype: Dtype = "float32",
    batch: Count | None = DEFAULT_BATCH,
    resolution: Count = 224,
    shape: Shape = (),
    inputs: Inputs = None,
    loss: Loss = None,
    channels_last: bool = False,
    budget: MethodBudget = DEFAULT_BUDGET,
    blocks: BlockNames = (),
    steps: Annotated[Count, "to time, after one to warm up"] = 5,
    seed: int = 0,
    device: Annotated[str, "cpu or cuda"] = "cpu",
    progress: Progress = no_progress,
) -> MethodReport:
    """The time of one training step with SGD, taken in turns with stock layers if those fit."""
    if device == "meta" or steps < 1:
        raise InputError("timing needs a real device and at least one step")
    workload = study_workload(
        model,
        model_args=model_args,
        weights=weights,
        activation=activation,
        batch=batch,
        resolution=resolution,
        shape=shape,
        inputs=inputs,
        loss=loss,
        blocks=tuple(blocks),
        channels_last=channels_last,
        seed=seed,
        device=device,
    )
    precision = precision_named(one_of("dtype", dtype, DTYPES))
    trainers = {name: trainer(workload.step(name, precision, budget)) for name in {method, "stock"}}
    with workload.explaining_failures():
        trainers[method]()
    try:
        trainers["stock"]()
    except torch.OutOfMemoryError:
        del trainers["stock"]
    timers = {name: partial(seconds, run, torch.device(device)) for name, run in trainers.items()}
    times = interleaved_medians(timers, steps, progress)
    columns = {
        "step_seconds": times[method],
        "samples_per_second": workload.samples / times[method],
        "time_ratio": times[method] / times["stock"] if "stock" in times else None,
    }
    return _method_report(workload, method, columns)


def _method_report(workload: Workload, method: str, columns: dict[str, Any]) -> MethodReport:
    wrapped = {"wrapped": text} if (text := workload.wrapped_by(method)) else {}
    return MethodReport(workload.describe(), method, columns | wrapped)
