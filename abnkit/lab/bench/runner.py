"""Times the methods of each benchmark case in turns, and returns a row for each."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from abnkit.lab.bench.report import Benchmark, benchmark_report
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress
from abnkit.reports import Row

LAYOUTS = {"planar": torch.contiguous_format, "channels-last": torch.channels_last}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
PEERS = ("compile", "inplace_abn")


@dataclass(frozen=True)
class BenchSettings:
    """Holds the flags of `abnkit bench`. Each benchmark reads those that concern it."""

    device: torch.device
    rounds: int = 9
    batch: int | None = None  # with None, each case uses its own default
    layouts: Sequence[str] = tuple(LAYOUTS)
    dtypes: Sequence[str] = tuple(DTYPES)
    peers: Sequence[str] = PEERS
    points: int = 1_000_000
    channels: int = 64
    voxels: Sequence[int] = (100, 100_000, 1_000_000)


class Contender(NamedTuple):
    """Times one method on one input. It is compared with "stock" under the same other labels."""

    labels: Row
    timer: Callable[[], float]  # runs it, and returns the seconds of one call
    measure: Callable[[], Row] = dict  # returns further columns, such as the peak memory


class Case(NamedTuple):
    """Builds methods that are in memory together, and are timed in turns."""

    name: str
    build: Callable[[], list[Contender]]


class BenchPart(NamedTuple):
    title: str
    cases: Callable[[BenchSettings], Iterable[Case]]
    turns: int = 1  # the timings in each round; a very short step needs more for a steady median


class MissingPackageError(Exception):
    """A case needs a package that is not installed. The message is the package's name."""


def run_benchmark(
    part: BenchPart, settings: BenchSettings, progress: Progress = no_progress
) -> Benchmark:
    cases, rows, left_out = list(part.cases(settings)), [], []
    for index, case in enumerate(cases):
        progress(case.name, index / len(cases))
        try:
            rows += _measure(case.build(), part.turns * settings.rounds)
        except MissingPackageError as error:
            left_out.append(f"{case.name}, which needs {error}")
        except torch.OutOfMemoryError:
            left_out.append(f"{case.name}, which does not fit; try a smaller --batch")
    return benchmark_report(part.title, rows, left_out)


def _measure(contenders: list[Contender], rounds: int) -> list[Row]:
    timers = {str(contender.labels): contender.timer for contender in contenders}
    first = {name: timer() for name, timer in timers.items()}
    medians = interleaved_medians(timers, rounds)
    return [
        contender.labels
        | {"seconds": medians[name], "first_seconds": first[name]}
        | contender.measure()
        for name, contender in zip(timers, contenders, strict=True)
    ]
