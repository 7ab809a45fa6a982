"""Compares the precision policies O0 to O3 by speed, memory, skipped steps and overflows."""

import copy
import itertools
import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Literal

import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError, first_line
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds, seeded
from abnkit.lab.common.parameters import DTYPES, Range, checked
from abnkit.lab.studies.accuracy import HalfDtype
from abnkit.lab.studies.policy_report import PolicyMeasurement, policy_report
from abnkit.lab.studies.report import StudyReport
from abnkit.lab.workload import Workload
from abnkit.lab.workload.parameters import takes_workload
from abnkit.memory.profiling import profile_step
from abnkit.memory.step import OPTIMIZERS, Step
from abnkit.memory.trees import tensors_in
from abnkit.precision import Policy, trace_precision
from abnkit.precision.trace.findings import module_label

Level = Literal["O0", "O1", "O2", "O3", "O3-norms"]
Method = Literal["stock", "checkpoint", "inplace", "recompute", "recompute8"]

_INFERENCE_ROUNDS = 3


class _Run:
    """Trains one copy of the model. Each step has its own seed, so a rerun repeats it."""

    def __init__(
        self, step: Step, policy: Policy, optimizer: str, seed: int, device: torch.device
    ) -> None:
        self._start = (step, policy, optimizer, seed, device)
        self._policy, self._seed, self._device = policy, seed, device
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
            with torch.no_grad(), self._policy.context(self._device):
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
        again = _Run(*self._start)
        for _ in range(len(self.losses) if in_eval else last - 1):
            again.train()
        with trace_precision(again._model) as report:
            (again.infer if in_eval else again.train)()
        found = report.first or next(iter(report.scaler_skips), None)
        if found is None:
            return None
        return f"{found.kind} in {found.op} of {module_label(found.module)}"

    def _train_once(self) -> None:
        with self._policy.context(self._device):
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


def _check_that_it_trains(step: Step, device: torch.device) -> None:
    if not any(parameter.requires_grad for parameter in step.model.parameters()):
        raise InputError("the model has no parameter to train")
    run = _Run(step, Policy("O0"), "sgd", 0, device)
    run.train()
    if run.error is not None:
        raise InputError(
            f"the model fails in float32 on an input of shape {step.shape}: {run.error}. "
            "Give its input with shape or inputs"
        )


def _measure(
    by_method: dict[str, Step],
    policy: Policy,
    optimizer: str,
    steps: int,
    seed: int,
    device: torch.device,
) -> list[PolicyMeasurement]:
    runs = {name: _Run(each, policy, optimizer, seed, device) for name, each in by_method.items()}
    training = interleaved_medians({name: run.train for name, run in runs.items()}, steps - 1)
    inference = interleaved_medians({n: run.infer for n, run in runs.items()}, _INFERENCE_ROUNDS)
    outcomes = []
    for method, run in runs.items():
        step, memory = by_method[method], None
        if run.losses:
            model = copy.deepcopy(step.model)
            memory = profile_step(replace(step, model=model, precision=policy, optimizer=None))
        frames = step.batch or 1
        rates = [frames / times[method] for times in (training, inference)]
        outcomes.append(
            PolicyMeasurement(
                *(policy.level, str(policy.dtype).removeprefix("torch."), policy.cudnn, method),
                train_fps=rates[0] if len(run.losses) == steps else None,
                inference_fps=None if math.isnan(rates[1]) else rates[1],
                saved_bytes=memory.saved_bytes if memory else None,
                peak_bytes=memory.peak_bytes if memory else None,
                skipped_steps=run.stepper.skipped_steps,
                first_nonfinite_step=run.failure[0] if run.failure else None,
                nonfinite=run.failure[1] if run.failure else None,
                last_loss=run.losses[-1] if run.losses else None,
                cause=run.cause(),
                error=run.error,
            )
        )
    return outcomes


@checked
@takes_workload(synthetic=True)
def run(
    workload: Workload,
    *,
    policies: tuple[Level, ...] = ("O0", "O1", "O2", "O3", "O3-norms"),
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    cudnn: Annotated[tuple[bool, ...], "cuDNN, and on a CPU oneDNN"] = (True, False),
    methods: tuple[Method, ...] = ("stock", "inplace"),
    optimizer: Literal["sgd", "adam"] = "sgd",
    steps: Annotated[int, Range(2, 100_000), "training steps; the first is not timed"] = 6,
    progress: Progress = no_progress,
) -> StudyReport:
    """Every run starts from the same weights and trains on the same batch."""
    where, seed = torch.device(workload.device), workload.seed or 0
    with seeded(seed, where):
        _check_that_it_trains(workload.stock, where)
        by_method: dict[str, Step] = {method: workload.step(method) for method in methods}
        grid, outcomes = _policies(policies, dtypes, cudnn), []
        for index, policy in enumerate(grid):
            progress(str(policy), index / len(grid))
            outcomes += _measure(by_method, policy, optimizer, steps, seed, where)
    shape = "x".join(map(str, workload.batch_shape))
    heading = f"{workload.model} on {shape} input, {steps} steps of {optimizer}"
    return policy_report(heading, outcomes, on_cpu=where.type == "cpu")
