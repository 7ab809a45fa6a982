"""Finds where each way to take the mean and variance of 16-bit values is right, or fails."""

import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.naive_statistics import COUNT
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy, charts
from abnkit.lab.studies.accuracy import (
    ACCURACY_CLASSES,
    LARGEST_FLOAT16,
    OUTPUT_TOLERANCES,
    HalfDtype,
)
from abnkit.lab.studies.estimators import ESTIMATORS
from abnkit.lab.studies.report import StudyReport
from abnkit.reports import Row

_COUNTS = (16, 64, 256, 1024, 4096, 16_384, LARGEST_FLOAT16, 180_000, COUNT)
_MOST_ROWS_SHOWN, _COLUMNS = 42, 4
_ACCURACY_LOOKS = {
    "right": {"marker": "o", "color": "#bbbbbb", "s": 14},
    "inaccurate": {"marker": "^", "color": "#d55e00", "s": 36},
    "non-finite": {"marker": "x", "color": "#000000", "s": 30},
}


@dataclass(frozen=True)
class SumAccuracy:
    dtype: str
    count: int
    mean: float  # of the distribution, like the deviation
    deviation: float
    method: str
    found_mean: float
    found_variance: float
    error: float
    verdict: str


_Groups = dict[tuple[str, str], list[SumAccuracy]]  # by dtype and method


def _report(estimates: list[SumAccuracy]) -> StudyReport:
    groups: _Groups = {}
    for estimate in estimates:
        groups.setdefault((estimate.dtype, estimate.method), []).append(estimate)
    remarks = [f"{name} accumulates in {way.accumulates_in}." for name, way in ESTIMATORS.items()]
    table = None
    if len(estimates) > _MOST_ROWS_SHOWN:
        table = [_count_verdicts(group) for group in groups.values()]
        remarks.append("The table counts cases. Give one count, mean and deviation to see values.")
    heading = "Mean and variance of 16-bit values"
    return StudyReport(heading, estimates, partial(_draw, groups), table, remarks)


def _count_verdicts(group: list[SumAccuracy]) -> Row:
    failing = [estimate.count for estimate in group if estimate.verdict != "right"]
    return (
        {"dtype": group[0].dtype, "method": group[0].method}
        | {verdict: sum(e.verdict == verdict for e in group) for verdict in ACCURACY_CLASSES}
        | {"fails from count": min(failing, default=None)}
    )


def _draw(groups: _Groups, title: str) -> Figure:
    dtypes = list(dict.fromkeys(dtype for dtype, _ in groups))
    methods = [method for method in ESTIMATORS if method != "float64"]
    inputs = sorted({(e.mean, e.deviation) for group in groups.values() for e in group})
    size = (2.2, 0.7 + 0.2 * min(len(inputs), 40))
    rows = math.ceil(len(dtypes) * len(methods) / _COLUMNS)
    figure, grid = charts.panels(rows, _COLUMNS, size, sharex=True, sharey=True)
    for axes, key in zip(grid.flat, itertools.product(dtypes, methods), strict=False):
        _draw_map(axes, groups[key], inputs)
        for count, dashes in ((LARGEST_FLOAT16, ":"), (COUNT, "--")):
            axes.axvline(count, c="#555555", ls=dashes, lw=1, label=f"{count:,} values")
        charts.set_title(axes, "{1}, {0}".format(*key))
    for axes in grid[-1]:
        axes.set_xlabel("count (values)")
    for axes in grid[:, 0]:
        axes.set_ylabel("mean ± deviation")
    charts.add_legend(figure, title)
    return figure


def _draw_map(axes: Axes, group: list[SumAccuracy], inputs: list[tuple[float, float]]) -> None:
    for verdict, look in _ACCURACY_LOOKS.items():
        found = [e for e in group if e.verdict == verdict]
        heights = [inputs.index((e.mean, e.deviation)) for e in found]
        axes.scatter([e.count for e in found], heights, label=verdict, zorder=3, **look)  # type: ignore[arg-type]
    axes.set_xscale("log")
    axes.set_ylim(-0.6, len(inputs) - 0.4)
    axes.set_yticks(range(len(inputs)), [f"{mean:g} ± {deviation:g}" for mean, deviation in inputs])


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
    estimates = []
    for index, (dtype, mean, deviation) in enumerate(inputs):
        progress(f"{dtype}, mean {mean:g}, deviation {deviation:g}", index / len(inputs))
        for count in counts:
            x = accuracy.normal_values((count,), mean, deviation, dtype, seed).to(device)
            results = {method: way.estimate(x) for method, way in ESTIMATORS.items()}
            for method, found in results.items():
                error = accuracy.statistics_error(found, results["float64"])
                verdict = accuracy.classify(error, OUTPUT_TOLERANCES[dtype])
                estimates.append(
                    SumAccuracy(dtype, count, mean, deviation, method, *found, error, verdict)
                )
    return _report(estimates)
