"""Chooses the words and units for axes, legends and the headers of tables."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from abnkit.lab.charts.plot import Chart, is_number
from abnkit.lab.workload.budgets import BUDGETED
from abnkit.lab.workload.methods import METHODS
from abnkit.reports import byte_unit
from abnkit.reports.figures import as_text, number_labels
from abnkit.reports.report import format_value

_UNITS = {
    **dict.fromkeys(("batch", "largest_batch"), "samples"),
    **dict.fromkeys(("resolution", "largest_resolution"), "px"),
    **dict.fromkeys(("time_ratio", "forward_ratio", "backward_ratio"), "to stock"),
    **{"depth": "layers", "test_accuracy": "share of images", "train_loss": "nats"},
}
_RATES = {"samples_per_second": "training", "train_fps": "training", "inference_fps": "inference"}


class Scale(NamedTuple):
    label: str  # Matplotlib draws this, so a plain dollar sign needs a backslash.
    unit: float = 1  # each value is divided by this


def scale_of(column: str, values: Iterable[Any], label: str | None = None) -> Scale:
    """Returns a column's label and unit. The unit comes from its name, even if a label is given."""
    words, name, unit = as_text(column.replace("_", " ")), _UNITS.get(column), 1
    if column.endswith("bytes"):
        largest = max((abs(v) for v in values if is_number(v) and math.isfinite(v)), default=0)
        name, unit = byte_unit(largest)
        words = words.removesuffix("bytes") + "memory"
    elif column in _RATES:
        words, name = f"{_RATES[column]} speed", "samples/s"
    elif column.endswith("seconds"):
        words, name = words.removesuffix("seconds") + "time", "s"
    if name is None or (label and "(" in label and unit == 1):
        return Scale(label or words)
    return Scale(f"{label or words} ({name})", unit)


def y_scale_of(chart: Chart) -> Scale:
    """Returns the scale of what a plot measures, which on a heat map is its colour."""
    plot = chart.plot
    column, label = plot.measure, plot.colour_label if plot.colour else plot.y_label
    if not plot.baseline:
        return scale_of(column, chart.values(column), label)
    words = label or scale_of(column, []).label.partition(" (")[0]
    baseline = key_text(list(plot.baseline), tuple(v[0] for v in plot.baseline.values()))
    return Scale(f"{words} (ratio to {baseline})")


def value_text(value: object) -> str:
    return as_text(format_value(value))


def tick_texts(values: Sequence[Any]) -> list[str]:
    """Labels the ticks of one axis, with one notation for all its numbers."""
    if all(is_number(value) and math.isfinite(value) for value in values):
        return number_labels(values)
    return list(map(value_text, values))


def key_text(columns: Sequence[str], key: Sequence[Any]) -> str:
    """Names a series or panel. Numbers and booleans need their column's name, and text does not."""
    values = dict(zip(columns, key, strict=True))
    if values.get("method") in set(METHODS) - set(BUDGETED):  # a sweep gives every cell a budget
        values.pop("budget", None)
    text = ", ".join(
        value if isinstance(value, str) else f"{column.replace('_', ' ')}: {format_value(value)}"
        for column, value in values.items()
    )
    return as_text(text)
