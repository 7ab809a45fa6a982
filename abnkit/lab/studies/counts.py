"""Shows what goes wrong when synchronised BatchNorm holds its counts in 16 bits."""

import itertools
from functools import partial
from typing import Annotated, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit.lab.charts.plot import Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import (
    FULL_CHANNEL,
    LARGEST_FLOAT16,
    OUTPUT_TOLERANCES,
    HalfDtype,
    Statistics,
)
from abnkit.lab.studies.ranks import same_on_all_ranks
from abnkit.nn import DataParallel, InPlaceABNSync
from abnkit.reports import Row

_COUNTS = (256, 257, 2048, 2049, 20_001, LARGEST_FLOAT16, 65_520, 80_000, FULL_CHANNEL)
_REMARKS = (
    "Each figure is the error of the mean and deviation, in units of the true deviation.",
    "total16 holds each rank's count, and their total, in the weights' dtype.",
    "counts16 holds each rank's count in that dtype, and adds them in float32.",
    "abnkit is InPlaceABNSync cast to that dtype. It exchanges counts in float64.",
)

# Each method's total count, which abnkit's layers do not show, and its merged statistics.
_Merged = dict[str, tuple[float | None, Statistics]]


class _Batch(NamedTuple):
    dtype: str
    size: int
    mean: float
    seed: int
    device: str

    def values(self) -> Tensor:
        # The mean drifts along the batch, so that no rank's own statistics are the right ones.
        means = self.mean + torch.linspace(-1, 1, self.size).unsqueeze(1)
        x = accuracy.normal_values((self.size, 1), means, 1.0, self.dtype, self.seed)
        return x.to(self.device)


class _LocalStatistics(nn.Module):
    """Returns a rank's count in 16 bits, and its statistics in float32.

    So the count is the only source of error.
    """

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        return torch.full_like(mean, len(x)).to(x.dtype), mean, variance


@checked
def run(
    *,
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    counts: Annotated[tuple[int, ...], Range(2, 2**25), "values on all ranks together"] = _COUNTS,
    ranks: Annotated[int, Range(2, 16), "processes or replicas"] = 2,
    transports: tuple[Literal["gloo", "replicas"], ...] = ("gloo", "replicas"),
    mean: Annotated[float, "the mean of the values, whose deviation is about 1"] = 10.0,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> StudyReport:
    """Splits one channel's values evenly among the ranks, which all use the same device."""
    if min(counts) < ranks:
        raise InputError(f"{min(counts)} values are too few to give each of {ranks} ranks one")
    batches = [_Batch(*case, mean, seed, device) for case in itertools.product(dtypes, counts)]
    exact = [accuracy.exact_statistics(batch.values()) for batch in batches]
    rows = []
    for index, transport in enumerate(transports):
        progress(f"{transport}: merging the statistics of {ranks} ranks", index / len(transports))
        if transport == "replicas":
            results = [_merge(batch.values(), ranks) for batch in batches]
        else:
            results = same_on_all_ranks(partial(_merge_on_this_rank, batches), ranks)
        for (dtype, count, *_), expected, result in zip(batches, exact, results, strict=True):
            case = {"transport": transport, "dtype": dtype, "count": count}
            for method, (held, found) in (result | {"float64": (count, expected)}).items():
                errors = accuracy.judged(found, expected, dtype)
                rows.append(case | {"method": method, "held_count": held} | errors)
    return _report(ranks, rows)


def _merge_on_this_rank(batches: list[_Batch]) -> list[_Merged]:
    return [_merge(batch.values()) for batch in batches]


def _merge(x: Tensor, replicas: int = 0) -> _Merged:
    """Splits `x` among replicas or, with none, among the ranks, and merges their statistics."""
    layer = InPlaceABNSync(1, momentum=1.0, device=x.device).to(x.dtype)
    if replicas:
        DataParallel(layer, [x.device] * replicas)(x)
        counts, means, variances = DataParallel(_LocalStatistics(), [x.device] * replicas)(x)
    else:
        share = x.tensor_split(dist.get_world_size())[dist.get_rank()]
        layer(share.clone())
        counts, means, variances = map(_all_gather, _LocalStatistics()(share))

    def merged(total: Tensor) -> tuple[float, Statistics]:
        shares = counts.float() / total.float()
        mean = (shares * means).sum()
        variance = (shares * (variances + (means - mean).square())).sum()
        return float(total), Statistics(float(mean), float(variance))

    assert layer.running_mean is not None and layer.running_var is not None
    biased = float(layer.running_var) * (len(x) - 1) / len(x)
    return {
        "total16": merged(counts.sum()),
        "counts16": merged(counts.float().sum()),
        "abnkit": (None, Statistics(float(layer.running_mean), biased)),
    }


def _all_gather(value: Tensor) -> Tensor:
    gathered = [torch.empty_like(value, device="cpu") for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, value.cpu())
    return torch.cat(gathered)


def _report(ranks: int, rows: list[Row]) -> StudyReport:
    shown = [row for row in rows if row["method"] != "float64"]
    totals = {(r["dtype"], r["count"]): r["held_count"] for r in rows if r["method"] == "total16"}
    table = [
        row | {"total in 16 bits": f"{totals[row['dtype'], row['count']]:,.0f}"}
        for row in accuracy.verdicts_by_method(shown, "transport", "dtype", "count")
    ]
    # The counts are drawn as categories, because 2,048 and 2,049 would coincide on any scale.
    drawn = [row | {"count": f"{row['count']:,}"} for row in shown]
    labels: Row = {"x_label": "count on all ranks (values)", "y_label": "error (deviations)"}
    plot = Plot("count", "error", panels=("transport",), **labels)
    chart = accuracy.error_chart(drawn, plot, OUTPUT_TOLERANCES)
    heading = f"Statistics of a 16-bit batch merged over {ranks} ranks or replicas"
    return StudyReport(heading, rows, [chart], table, _REMARKS)
