"""Finds where each way to take the mean and variance of 16-bit values is right, or fails."""

import itertools
from collections.abc import Callable
from typing import Annotated, NamedTuple

import torch
from torch import Tensor

from abnkit.functional import abn
from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import (
    ACCURACY_CLASSES,
    FULL_CHANNEL,
    LARGEST_FLOAT16,
    HalfDtype,
    Statistics,
    exact_statistics,
)
from abnkit.ops.groups import group_kernels_for
from abnkit.reports import Row
from abnkit.reports.report import grouped

_LANES = 1024

_COUNTS = (16, 64, 256, 1024, 4096, 16_384, LARGEST_FLOAT16, 180_000, FULL_CHANNEL)
_MOST_ROWS_SHOWN = 42


class Estimator(NamedTuple):
    estimate: Callable[[Tensor], Statistics]
    accumulates_in: str


def _from_sums(total: Tensor, squares: Tensor, count: int) -> Statistics:
    mean = total / count
    return Statistics(float(mean), float(squares / count - mean * mean))


def _narrow_sums(x: Tensor) -> Statistics:
    return _from_sums(x.sum(), (x * x).sum(), len(x))


def _narrow_size(x: Tensor) -> Statistics:
    size = torch.tensor(len(x), dtype=torch.float64, device=x.device).to(x.dtype)
    mean = x.float().sum() / size
    return Statistics(float(mean), float((x.float() - mean).square().sum() / size))


def running_sum(x: Tensor) -> Tensor:
    """Rounds to `x`'s dtype after every addition, which `sum` and `cumsum` do not."""
    return x.new_zeros(1).index_add_(0, torch.zeros_like(x, dtype=torch.int64), x)[0]


def _narrow_accumulator(x: Tensor) -> Statistics:
    return _from_sums(running_sum(x), running_sum(x * x), len(x))


def _wide_sums(x: Tensor) -> Statistics:
    return _from_sums(x.float().sum(), x.float().square().sum(), len(x))


def _welford(x: Tensor) -> Statistics:
    """Applies Welford's update in parallel lanes, as a GPU does, and merges them by Chan's rule."""
    counts, means, m2s = x.new_zeros(3, min(_LANES, len(x)), dtype=torch.float32)
    for values in x.float().split(_LANES):
        count, mean, m2 = (lanes[: len(values)] for lanes in (counts, means, m2s))
        count += 1
        step = values - mean
        mean += step / count
        m2 += step * (values - mean)
    mean = means[0] + (counts * (means - means[0])).sum() / len(x)
    return Statistics(float(mean), float((m2s + counts * (means - mean).square()).sum() / len(x)))


def _kernel(x: Tensor) -> Statistics:
    mean, unbiased = (x.new_zeros(1, dtype=torch.float64) for _ in range(2))
    abn(x.view(1, 1, -1), None, None, mean, unbiased, momentum=1.0)
    return Statistics(float(mean), float(unbiased) * (len(x) - 1) / len(x))


def _as_two_groups(x: Tensor) -> Tensor:
    """Repeats `x` as two channels, because one channel has no channels-last form."""
    return torch.stack([x, x], 1).view(1, -1, 1, 2).movedim(3, 1)


def _group_norm(x: Tensor) -> Statistics:
    """Returns the statistics that `nn.GroupNorm` saves. On a GPU it takes contiguous input."""
    groups = _as_two_groups(x) if x.is_cpu else _as_two_groups(x).contiguous()
    _, mean, inv_std = torch.native_group_norm(groups, None, None, 1, 2, len(x), 2, 0.0)
    return Statistics(float(mean[0, 0]), float(inv_std[0, 0].double() ** -2))


def _group_kernel(x: Tensor) -> Statistics:
    operands = _as_two_groups(x), None, None, None, None
    _, statistics, _ = group_kernels_for(x).forward(*operands, 2, 0.0, 0, 1.0, False)
    return Statistics(float(statistics[0, 0, 0]), float(statistics[1, 0, 0] ** -2))


ESTIMATORS = {
    "sums16": Estimator(_narrow_sums, "float32 inside torch.sum, rounded to 16 bits at the end"),
    "size16": Estimator(_narrow_size, "float32, divided by a size held in 16 bits"),
    "accumulator16": Estimator(_narrow_accumulator, "16 bits, rounded at every addition"),
    "sums32": Estimator(_wide_sums, "float32, with the variance as E[x^2] - E[x]^2"),
    "welford": Estimator(_welford, "float32 running means and squared deviations"),
    "abnkit": Estimator(_kernel, "float32 deviations from a centre, joined in float64"),
    "groupnorm": Estimator(
        _group_norm, "float32 inside a channels-last nn.GroupNorm, rounded to 16 bits at the end"
    ),
    "groupnormact": Estimator(_group_kernel, "the same way as abnkit, inside GroupNormAct"),
    "float64": Estimator(exact_statistics, "float64; the reference"),
}


@checked
def run(
    *,
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    counts: Annotated[tuple[int, ...], Range(2, 2**26), "values in a channel"] = _COUNTS,
    means: Annotated[tuple[float, ...], "of the normal distribution"] = (0.0, 3.0, 1000.0),
    deviations: Annotated[tuple[float, ...], Range(0), "standard deviations"] = (0.1, 1.0, 100.0),
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> StudyReport:
    """Every method gets the same rounded values, for each combination of the parameters."""
    inputs = list(itertools.product(dtypes, means, deviations))
    rows = []
    for index, (dtype, mean, deviation) in enumerate(inputs):
        progress(f"{dtype}, mean {mean:g}, deviation {deviation:g}", index / len(inputs))
        for count in counts:
            x = accuracy.normal_values((count,), mean, deviation, dtype, seed).to(device)
            exact = accuracy.exact_statistics(x)
            case = {"dtype": dtype, "count": count, "mean": mean, "deviation": deviation}
            for method, way in ESTIMATORS.items():
                found = accuracy.judged(way.estimate(x), exact, dtype)
                rows.append(case | {"method": method} | found)
    return _report(rows)


def _report(rows: list[Row]) -> StudyReport:
    remarks = [f"{name} accumulates in {way.accumulates_in}." for name, way in ESTIMATORS.items()]
    table = None
    if len(rows) > _MOST_ROWS_SHOWN:
        table = [_count_verdicts(group) for group in grouped(rows, ["dtype", "method"]).values()]
        remarks.append("The table counts cases. Give one count, mean and deviation to see values.")
    drawn = [
        row | {"mean ± deviation": "{mean:g} ± {deviation:g}".format(**row)}
        for row in rows
        if row["method"] != "float64"
    ]
    plot = Plot("count", "mean ± deviation", colour="verdict", panels=("method", "dtype"))
    chart = Chart(plot, drawn, columns=4)
    return StudyReport("Mean and variance of 16-bit values", rows, [chart], table, remarks)


def _count_verdicts(group: list[Row]) -> Row:
    failing = [row["count"] for row in group if row["verdict"] != "right"]
    return (
        {"dtype": group[0]["dtype"], "method": group[0]["method"]}
        | {name: sum(row["verdict"] == name for row in group) for name in ACCURACY_CLASSES}
        | {"fails from count": min(failing, default=None)}
    )
