"""Judges the accuracy of a result against float64, by the tolerances of docs/method.md."""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import DTYPES

HalfDtype = Literal["float16", "bfloat16"]

EPS = 1e-5
LARGEST_FLOAT16 = 65_504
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
    """Returns the error of the mean and deviation in deviations, as a norm's output sees it."""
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
