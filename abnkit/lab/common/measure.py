"""Times functions, seeds generators and measures errors, for all the studies."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

Progress = Callable[[str, float], None]  # (what is being done, share finished)


def no_progress(doing: str, share: float) -> None:
    pass


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(seed)
        yield


def relative_error(values: Iterable[Tensor], exact: Iterable[Tensor]) -> float:
    """Returns the relative L2 error, with all the tensors taken as one vector."""
    error = size = 0.0
    for value, expected in zip(values, exact, strict=True):
        error += float((value.detach().to(expected) - expected.detach()).square().sum())
        size += float(expected.detach().square().sum())
    return math.sqrt(error / size) if size else (0.0 if error == 0 else math.inf)


def seconds(run: Callable[[], object], device: torch.device) -> float:
    def wait() -> None:
        if device.type != "cpu":
            torch.accelerator.synchronize(device)

    wait()
    started = time.perf_counter()
    run()
    wait()
    return time.perf_counter() - started


def interleaved_medians(
    timers: Mapping[str, Callable[[], float]], rounds: int, progress: Progress = no_progress
) -> dict[str, float]:
    """Returns each timer's median. They take turns, so that a noisy machine slows all alike.

    An extra first round warms up, and is not counted.
    """
    times: dict[str, list[float]] = {name: [] for name in timers}
    for turn in range(rounds + 1):
        progress("timing", turn / (rounds + 1))
        for name in list(timers)[:: 1 if turn % 2 else -1]:
            times[name].append(timers[name]())
    return {name: statistics.median(values[1:]) for name, values in times.items()}
