"""Chooses the words and units for the axes and tables of a sweep."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from abnkit.lab.sweeps.results import SweepResults
from abnkit.lab.sweeps.series import Key, Table, is_number
from abnkit.lab.workload.budgets import BUDGETED
from abnkit.lab.workload.methods import METHODS
from abnkit.reports.figures import as_text, number_labels
from abnkit.reports.report import byte_unit, format_value, grouped

_UNITS = {
    **dict.fromkeys(("batch", "largest_batch"), "samples"),
    **dict.fromkeys(("resolution", "largest_resolution"), "px"),
    **dict.fromkeys(("time_ratio", "forward_ratio", "backward_ratio"), "to stock"),
    **{"depth": "layers", "test_accuracy": "share of images", "train_loss": "nats"},
}
_RATES = {"samples_per_second": "training", "train_fps": "training", "inference_fps": "inference"}


class Scale(NamedTuple):
    label: str  # as Matplotlib takes it, so a dollar sign that is text has a backslash
    unit: float = 1  # what a value is divided by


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


def y_scale_of(table: Table) -> Scale:
    """Returns the scale of what a plot measures, which on a heat map is its colour."""
    plot = table.plot
    column, label = (plot.colour, plot.colour_label) if plot.colour else (plot.y, plot.y_label)
    if not plot.baseline:
        return scale_of(column, table.values(column), label)
    words = label or scale_of(column, []).label.partition(" (")[0]
    baseline = key_text(list(plot.baseline), tuple(v[0] for v in plot.baseline.values()))
    return Scale(f"{words} (ratio to {baseline})")


def has_names(table: Table) -> bool:
    """Returns whether a heat map's colours stand for names or booleans, and not for numbers."""
    column = table.plot.colour
    return column is not None and not all(map(is_number, table.values(column)))


def remarks_on(report: SweepResults, table: Table, spread: str = "mean and range") -> list[str]:
    plot, remarks = table.plot, []
    point = [*plot.panels, *plot.series, plot.x, *([plot.y] if plot.colour else [])]
    seeds = sorted({len(group) for group in grouped(table.rows, point).values()})
    if seeds[-1] > 1:
        count = seeds[0] if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]}"
        summary = "most common" if has_names(table) else "mean" if plot.colour else spread
        remarks.append(f"{summary} of {count} seeds")
    if missing := sum(cell.status != "ok" for cell in report.cells):
        remarks.append(f"{missing} of {len(report.cells)} cells failed or are pending")
    if table.without_baseline:
        remarks.append(f"{table.without_baseline} left out because they have no baseline")
    return [f"({'; '.join(remarks)})"] if remarks else []


def value_text(value: object) -> str:
    return as_text(format_value(value))


def tick_texts(values: Sequence[Any]) -> list[str]:
    """Labels the ticks of one axis, with one notation for all its numbers."""
    if all(is_number(value) and math.isfinite(value) for value in values):
        return number_labels(values)
    return list(map(value_text, values))


def key_text(columns: Sequence[str], key: Key) -> str:
    """Names a series or panel. Numbers and booleans need their column's name, and text does not."""
    values = dict(zip(columns, key, strict=True))
    if values.get("method") in set(METHODS) - set(BUDGETED):
        values.pop("budget", None)
    text = ", ".join(
        value if isinstance(value, str) else f"{column.replace('_', ' ')}: {format_value(value)}"
        for column, value in values.items()
    )
    return as_text(text)
