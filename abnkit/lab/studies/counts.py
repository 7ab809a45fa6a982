"""Counts cast to the weights' dtype when statistics are joined across ranks or replicas."""

import itertools
from dataclasses import asdict, dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.naive_statistics import COUNT
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy, joining
from abnkit.lab.studies.accuracy import LARGEST_FLOAT16, OUTPUT_TOLERANCES, HalfDtype
from abnkit.lab.studies.joining import Joined
from abnkit.lab.studies.ranks import run_on_ranks
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_COUNTS = (256, 257, 2048, 2049, 20_001, LARGEST_FLOAT16, 65_520, 80_000, COUNT)
_METHODS = ("total16", "counts16", "abnkit")


@dataclass(frozen=True)
class CountAccuracy:
    transport: str
    dtype: str
    count: int  # on all ranks together
    method: str
    held_count: float | None
    found_mean: float
    found_variance: float
    error: float
    verdict: str


@dataclass(frozen=True)
class CountsReport(Report):
    ranks: int
    outcomes: tuple[CountAccuracy, ...] = field(repr=False)

    def title(self) -> str:
        return f"Statistics of a 16-bit batch joined over {self.ranks} ranks or replicas"

    def rows(self) -> list[Row]:
        return [asdict(outcome) for outcome in self.outcomes]

    def shown_rows(self) -> list[Row]:
        shown: dict[tuple[str, str, int], Row] = {}
        for o in self.outcomes:
            if o.method in _METHODS:
                first = {"transport": o.transport, "dtype": o.dtype, "count": o.count}
                row = shown.setdefault((o.transport, o.dtype, o.count), first)
                if o.method == "total16":
                    row["total in 16 bits"] = f"{o.held_count:,.0f}"
                row[o.method] = f"{o.verdict} {o.error:.1e}".removesuffix(" nan")
        return list(shown.values())

    def notes(self) -> list[str]:
        return [
            "Figures are errors of the mean and deviation against float64, in deviations.",
            "total16 holds each rank's count, and their total, in the weights' dtype.",
            "counts16 holds each rank's count in that dtype, and adds them in float32.",
            "abnkit is InPlaceABNSync cast to that dtype. It exchanges counts in float64.",
        ]

    def plot(self) -> "Figure":
        from abnkit.lab.studies import charts

        transports = list(dict.fromkeys(o.transport for o in self.outcomes))
        dtypes = list(dict.fromkeys(o.dtype for o in self.outcomes))
        counts = sorted({o.count for o in self.outcomes})
        figure, grid = charts.panels(
            len(transports), len(dtypes), (4, 2.6), sharex=True, sharey=True
        )
        places = itertools.product(transports, dtypes)
        for axes, (transport, dtype) in zip(grid.flat, places, strict=True):
            for index, method in enumerate(_METHODS):
                key = (transport, dtype, method)
                series = [o for o in self.outcomes if (o.transport, o.dtype, o.method) == key]
                xs, errors = [counts.index(o.count) for o in series], [o.error for o in series]
                charts.draw_series(axes, xs, errors, method, index, linestyle="", markersize=7)
            charts.error_scale(axes, f"{dtype}, {transport}", OUTPUT_TOLERANCES[dtype])
        for axes in grid[-1]:
            # Evenly spaced, because 2,048 and 2,049 would coincide on any scale.
            labels = [f"{count:,}" for count in counts]
            axes.set_xticks(range(len(counts)), labels, rotation=45, ha="right")
            axes.set_xlabel("count on all ranks (values)")
        for axes in grid[:, 0]:
            axes.set_ylabel("error (deviations)")
        charts.add_legend(figure, self.title())
        return figure


class _Batch(NamedTuple):
    dtype: str
    size: int
    mean: float
    seed: int
    device: str

    def values(self) -> Tensor:
        # A drift along the batch makes the shares differ, so no rank is right on its own.
        means = self.mean + torch.linspace(-1, 1, self.size).unsqueeze(1)
        x = accuracy.normal_values((self.size, 1), means, 1.0, self.dtype, self.seed)
        return x.to(self.device)


def _rank_results(batches: list[_Batch]) -> list[dict[str, Joined]]:
    return [joining.on_this_rank(batch.values()) for batch in batches]


def _joined(transport: str, batches: list[_Batch], ranks: int) -> list[dict[str, Joined]]:
    if transport == "replicas":
        return [joining.on_replicas(batch.values(), ranks) for batch in batches]
    results = run_on_ranks(partial(_rank_results, batches), ranks)
    if len(set(map(repr, results))) > 1:  # as text, where NaN equals NaN
        raise RuntimeError(f"the ranks disagree about their joined statistics: {results}")
    return results[0]


@checked
def run(
    *,
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    counts: Annotated[tuple[int, ...], Range(2, 2**25), "values on all ranks together"] = _COUNTS,
    ranks: Annotated[int, Range(2, 16), "processes or replicas"] = 2,
    transports: tuple[Literal["gloo", "replicas"], ...] = ("gloo", "replicas"),
    mean: Annotated[float, "of the values, whose deviation is about 1"] = 10.0,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> CountsReport:
    """One channel's values are dealt out as evenly as they go. All ranks use the one device."""
    if min(counts) < ranks:
        raise InputError(f"{min(counts)} values are too few to give each of {ranks} ranks one")
    batches = [_Batch(*case, mean, seed, device) for case in itertools.product(dtypes, counts)]
    exact = [accuracy.exact_statistics(batch.values()) for batch in batches]
    outcomes = []
    for index, transport in enumerate(transports):
        progress(f"{transport}: joining {ranks} shares", index / len(transports))
        results = _joined(transport, batches, ranks)
        for (dtype, count, *_), truth, result in zip(batches, exact, results, strict=True):
            for method, (held, found) in (result | {"float64": Joined(count, truth)}).items():
                error = accuracy.statistics_error(found, truth)
                verdict = accuracy.classify(error, OUTPUT_TOLERANCES[dtype])
                outcomes.append(
                    CountAccuracy(transport, dtype, count, method, held, *found, error, verdict)
                )
    return CountsReport(ranks, tuple(outcomes))
