"""Judges the accuracy of a result against float64, by the tolerances of docs/method.md."""

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import DTYPES
from abnkit.reports import Row

HalfDtype = Literal["float16", "bfloat16"]

EPS = 1e-5
LARGEST_FLOAT16 = 65_504
FULL_CHANNEL = 8 * 257 * 257  # the values in one channel of a batch of 8 feature maps of 257 px
OUTPUT_TOLERANCES = {"float16": 2e-3, "bfloat16": 1e-2, "float32": 1e-5}
GRADIENT_TOLERANCES = {"float16": 1e-2, "bfloat16": 3e-2, "float32": 1e-4}
ACCURACY_CLASSES = ("right", "inaccurate", "non-finite")


class Statistics(NamedTuple):
    mean: float
    variance: float  # biased, as a norm divides by it


def exact_statistics(x: Tensor) -> Statistics:
    variance, mean = torch.var_mean(x.double(), correction=0)
    return Statistics(float(mean), float(variance))


def statistics_error(found: Statistics, exact: Statistics) -> float:
    """Returns the error of the mean and the deviation, in units of the true deviation."""
    if not all(map(math.isfinite, found)) or found.variance + EPS <= 0:
        return math.nan
    deviation = math.sqrt(exact.variance + EPS)
    return (
        math.dist((found.mean, math.sqrt(found.variance + EPS)), (exact.mean, deviation))
        / deviation
    )


def classify(error: float, tolerance: float) -> str:
    if not math.isfinite(error):
        return "non-finite"
    return "right" if error <= tolerance else "inaccurate"


def judged(found: Statistics, exact: Statistics, dtype: str) -> Row:
    """Returns the columns that say how accurate a mean and a variance are."""
    error = statistics_error(found, exact)
    return {
        "found_mean": found.mean,
        "found_variance": found.variance,
        "error": error,
        "verdict": classify(error, OUTPUT_TOLERANCES[dtype]),
    }


def verdicts_by_method(rows: Iterable[Row], *columns: str) -> list[Row]:
    """Returns a table with a row for each value of `columns`, and a column for each method."""
    table: dict[tuple[object, ...], Row] = {}
    for row in rows:
        case = {column: row[column] for column in columns}
        text = f"{row['verdict']} {row['error']:.1e}".removesuffix(" nan").removesuffix(" inf")
        table.setdefault(tuple(case.values()), case)[row["method"]] = text
    return list(table.values())


def error_chart(rows: list[Row], plot: Plot, tolerances: dict[str, float]) -> Chart:
    """Describes each method's error on a log scale, with a column of panels for each dtype."""
    return Chart(
        replace(plot, series=("method",), panels=(*plot.panels, "dtype"), log_y=True),
        rows,
        columns=len({row["dtype"] for row in rows}),
        share_y="col",
        tolerances=tolerances,
        hollow=True,
    )


def normal_values(
    shape: tuple[int, ...], mean: float | Tensor, deviation: float, dtype: str, seed: int
) -> Tensor:
    """Draws values on the CPU, so that every device and rank sees the same ones."""
    generator = torch.Generator().manual_seed(seed)
    values = (torch.randn(shape, generator=generator) * deviation + mean).to(DTYPES[dtype])
    if not values.isfinite().all():
        raise InputError(
            f"values with mean {float(torch.as_tensor(mean).max()):g} and deviation {deviation:g} "
            f"do not fit in {dtype}, whose largest is {torch.finfo(values.dtype).max:g}"
        )
    return values


def severity(error: float) -> float:
    """Turns NaN into inf, for use as a key of `max`, which could otherwise skip a NaN."""
    return math.inf if math.isnan(error) else error
