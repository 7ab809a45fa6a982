"""Shows what goes wrong when synchronised BatchNorm holds its counts in 16 bits."""

import itertools
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Literal, NamedTuple

import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.naive_statistics import COUNT
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy, joining
from abnkit.lab.studies.accuracy import LARGEST_FLOAT16, OUTPUT_TOLERANCES, HalfDtype
from abnkit.lab.studies.charts import Chart, Panel
from abnkit.lab.studies.joining import Joined
from abnkit.lab.studies.ranks import run_on_ranks
from abnkit.lab.studies.report import StudyReport, verdicts_by_method

_COUNTS = (256, 257, 2048, 2049, 20_001, LARGEST_FLOAT16, 65_520, 80_000, COUNT)
_REMARKS = (
    "Figures are errors of the mean and deviation against float64, in deviations.",
    "total16 holds each rank's count, and their total, in the weights' dtype.",
    "counts16 holds each rank's count in that dtype, and adds them in float32.",
    "abnkit is InPlaceABNSync cast to that dtype. It exchanges counts in float64.",
)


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


def _report(ranks: int, outcomes: list[CountAccuracy]) -> StudyReport:
    shown = [outcome for outcome in outcomes if outcome.method != "float64"]
    totals = {(o.dtype, o.count): o.held_count for o in shown if o.method == "total16"}
    table = [
        row | {"total in 16 bits": f"{totals[row['dtype'], row['count']]:,.0f}"}
        for row in verdicts_by_method(shown, "transport", "dtype", "count")
    ]

    def panel(transport: str, dtype: str) -> Panel:
        own = [o for o in shown if (o.transport, o.dtype) == (transport, dtype)]
        return Panel(
            f"{dtype}, {transport}",
            [(o.method, o.count, o.error) for o in own],
            "count on all ranks (values)",
            "error (deviations)",
            OUTPUT_TOLERANCES[dtype],
            x_scale="evenly spaced",  # because 2,048 and 2,049 would coincide on any other
        )

    dtypes = dict.fromkeys(o.dtype for o in shown)
    transports = dict.fromkeys(o.transport for o in shown)
    chart = Chart([[panel(transport, dtype) for dtype in dtypes] for transport in transports], True)
    heading = f"Statistics of a 16-bit batch merged over {ranks} ranks or replicas"
    return StudyReport(heading, outcomes, chart, table, _REMARKS)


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
) -> StudyReport:
    """Splits one channel's values evenly among the ranks, which all use the same device."""
    if min(counts) < ranks:
        raise InputError(f"{min(counts)} values are too few to give each of {ranks} ranks one")
    batches = [_Batch(*case, mean, seed, device) for case in itertools.product(dtypes, counts)]
    exact = [accuracy.exact_statistics(batch.values()) for batch in batches]
    outcomes = []
    for index, transport in enumerate(transports):
        progress(f"{transport}: merging the statistics of {ranks} ranks", index / len(transports))
        results = _joined(transport, batches, ranks)
        for (dtype, count, *_), expected, result in zip(batches, exact, results, strict=True):
            for method, (held, found) in (result | {"float64": Joined(count, expected)}).items():
                error = accuracy.statistics_error(found, expected)
                verdict = accuracy.classify(error, OUTPUT_TOLERANCES[dtype])
                outcomes.append(
                    CountAccuracy(transport, dtype, count, method, held, *found, error, verdict)
                )
    return _report(ranks, outcomes)
