"""Words and units for the axes of a sweep's plots."""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from abnkit.lab.sweeps.series import Key, Table, grouped, is_number
from abnkit.lab.workload.budgets import BUDGETED
from abnkit.lab.workload.methods import METHODS
from abnkit.reports.figures import as_text
from abnkit.reports.report import format_value

if TYPE_CHECKING:
    from abnkit.lab.sweeps.report import SweepReport

_UNITS = {
    **dict.fromkeys(("batch", "largest_batch"), "samples"),
    **{"resolution": "px", "depth": "layers", "test_accuracy": "share of images"},
    **{"train_loss": "nats", "time_ratio": "to stock"},
}
_RATES = {"samples_per_second": "training", "train_fps": "training", "inference_fps": "inference"}


class Scale(NamedTuple):
    label: str
    unit: float = 1  # what a value is divided by


def scale_of(column: str, values: Iterable[Any], label: str | None = None) -> Scale:
    """The unit comes from the column's name, and is added to a label that was given, too."""
    words, name, unit = column.replace("_", " "), _UNITS.get(column), 1
    if column.endswith("bytes"):
        largest = max((abs(v) for v in values if is_number(v) and math.isfinite(v)), default=0)
        sizes = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))
        name, unit = next((size for size in sizes if largest >= 2 * size[1]), ("bytes", 1))
        words = words.removesuffix("bytes") + "memory"
    elif column in _RATES:
        words, name = f"{_RATES[column]} speed", "samples/s"
    elif column.endswith("seconds"):
        words, name = words.removesuffix("seconds") + "time", "s"
    if name is None or (label and "(" in label and unit == 1):
        return Scale(label or words)
    return Scale(f"{label or words} ({name})", unit)


def y_scale_of(table: Table) -> Scale:
    """Of what a plot measures, which on a map is its colour."""
    plot = table.plot
    column, label = (plot.colour, plot.colour_label) if plot.colour else (plot.y, plot.y_label)
    if not plot.baseline:
        return scale_of(column, table.values(column), label)
    words = label or scale_of(column, []).label.partition(" (")[0]
    baseline = _plain_key(list(plot.baseline), tuple(v[0] for v in plot.baseline.values()))
    return Scale(f"{words} (ratio to {baseline})")


def has_names(table: Table) -> bool:
    """Whether a map's colours stand for names or truths, and not for numbers."""
    column = table.plot.colour
    return column is not None and not all(map(is_number, table.values(column)))


def remarks_on(report: "SweepReport", table: Table) -> list[str]:
    plot, remarks = table.plot, []
    point = [*plot.panels, *plot.series, plot.x, *([plot.y] if plot.colour else [])]
    seeds = sorted({len(group) for group in grouped(table.rows, point).values()})
    if seeds[-1] > 1:
        count = seeds[0] if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]}"
        summary = "commonest" if has_names(table) else "mean" if plot.colour else "mean and range"
        remarks.append(f"{summary} of {count} seeds")
    if missing := sum(cell.status != "ok" for cell in report.cells):
        remarks.append(f"{missing} of {len(report.cells)} cells failed or are pending")
    if table.without_baseline:
        remarks.append(f"{table.without_baseline} left out for want of a baseline")
    return [f"({'; '.join(remarks)})"] if remarks else []


def value_text(value: object) -> str:
    return as_text(format_value(value))


def key_text(columns: Sequence[str], key: Key) -> str:
    return as_text(_plain_key(columns, key))


def _plain_key(columns: Sequence[str], key: Key) -> str:
    """Names speak for themselves, whereas numbers and truths need their column."""
    values = dict(zip(columns, key, strict=True))
    if values.get("method") in set(METHODS) - set(BUDGETED):
        values.pop("budget", None)
    return ", ".join(
        value if isinstance(value, str) else f"{column.replace('_', ' ')}: {format_value(value)}"
        for column, value in values.items()
    )
