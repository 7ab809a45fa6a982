"""Finds where each way to take the mean and variance of 16-bit values is right, or fails."""

import itertools
from typing import Annotated

from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import Range, checked
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import ACCURACY_CLASSES, FULL_CHANNEL, LARGEST_FLOAT16, HalfDtype
from abnkit.lab.studies.estimators import ESTIMATORS
from abnkit.reports import Row
from abnkit.reports.report import grouped

_COUNTS = (16, 64, 256, 1024, 4096, 16_384, LARGEST_FLOAT16, 180_000, FULL_CHANNEL)
_MOST_ROWS_SHOWN = 42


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
