"""Runs the `memory` and `speed` studies, which measure one method in each cell of a sweep."""

import math
import statistics
from functools import partial
from typing import Annotated

import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.common.parameters import Count, one_of
from abnkit.lab.workload import Workload
from abnkit.lab.workload.budgets import DEFAULT_BUDGET, MethodBudget, memory_limit
from abnkit.lab.workload.parameters import takes_workload
from abnkit.lab.workload.steps import DTYPES, Dtype, precision_named, trainer, with_fresh_inputs
from abnkit.memory import MemoryReport
from abnkit.memory.profiling import profile_step
from abnkit.memory.step import Step
from abnkit.reports import Row


def memory_columns(report: MemoryReport, limit: int) -> Row:
    return {
        "held_bytes": report.saved_bytes,
        "peak_bytes": report.peak_bytes,
        "allocator_peak_bytes": report.allocator_peak_bytes,
        "total_peak_bytes": report.total_peak_bytes,
        "largest_batch": report.largest_batch(limit),
    }


@takes_workload()
def measure_memory(
    workload: Workload,
    *,
    method: str = "stock",
    dtype: Dtype = "float32",
    budget: MethodBudget = DEFAULT_BUDGET,
    memory: Annotated[str | None, "the size to fill; by default the GPU's, or 16GiB"] = None,
) -> Row:
    """Measures the memory of one training step with SGD."""
    limit = memory_limit(memory, workload.device)
    step = workload.step(method, precision_named(one_of("dtype", dtype, DTYPES)), budget)
    with workload.explaining_failures():
        report = profile_step(step)
    side = None
    if workload.has_resolution:
        # Activations grow with a crop's pixels as they do with the batch.
        side = math.isqrt(report.largest_batch(limit, batch=workload.resolution**2))
    return memory_columns(report, limit) | {"largest_resolution": side} | _wrapped(workload, method)


@takes_workload()
def measure_speed(
    workload: Workload,
    *,
    method: str = "stock",
    dtype: Dtype = "float32",
    budget: MethodBudget = DEFAULT_BUDGET,
    steps: Annotated[Count, "the steps to time, after one to warm up"] = 5,
    progress: Progress = no_progress,
) -> Row:
    """Times a training step with SGD and its two passes, in turns with stock layers if they fit."""
    if workload.device == "meta" or steps < 1:
        raise InputError("timing needs a real device and at least one step")
    precision = precision_named(one_of("dtype", dtype, DTYPES))
    built = {name: workload.step(name, precision, budget) for name in (method, "stock")}
    trainers = {name: trainer(step) for name, step in built.items()}
    with workload.explaining_failures():
        trainers[method]()
    try:
        trainers["stock"]()
    except torch.OutOfMemoryError:
        del trainers["stock"], built["stock"]
    timers = {name: partial(seconds, run, built[name].device) for name, run in trainers.items()}
    whole = interleaved_medians(timers, steps, progress)
    # The passes are timed in steps of their own, because waiting between them stalls a GPU.
    forward, backward = _pass_times(built, steps)

    def ratio(times: dict[str, float]) -> float | None:
        return times[method] / times["stock"] if "stock" in times else None

    return {
        "step_seconds": whole[method],
        "forward_seconds": forward[method],
        "backward_seconds": backward[method],
        "samples_per_second": workload.samples / whole[method],
        "time_ratio": ratio(whole),
        "forward_ratio": ratio(forward),
        "backward_ratio": ratio(backward),
    } | _wrapped(workload, method)


def _pass_times(steps: dict[str, Step], rounds: int) -> tuple[dict[str, float], dict[str, float]]:
    """Returns each method's median seconds for forward with the loss, and for backward."""
    forwards: dict[str, list[float]] = {name: [] for name in steps}

    def time_backward(name: str) -> float:
        step, losses = with_fresh_inputs(steps[name]), list[Tensor]()
        step.model.zero_grad()
        forwards[name].append(seconds(lambda: losses.append(step.forward()), step.device))
        return seconds(lambda: step.backward(losses.pop()), step.device)

    backward = interleaved_medians({name: partial(time_backward, name) for name in steps}, rounds)
    return {name: statistics.median(times[1:]) for name, times in forwards.items()}, backward


def _wrapped(workload: Workload, method: str) -> Row:
    return {"wrapped": text} if (text := workload.wrapped_by(method)) else {}
