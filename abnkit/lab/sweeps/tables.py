"""A sweep's results as tables for a paper: seeds merged, and units in the header."""

import math
import statistics
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from abnkit.lab.sweeps.labels import remarks_on, scale_of, y_scale_of
from abnkit.lab.sweeps.series import (
    Table,
    distinct,
    grouped,
    is_number,
    label_columns,
    measured_columns,
)
from abnkit.reports.report import format_value

if TYPE_CHECKING:
    from abnkit.lab.sweeps.report import SweepReport


class PaperTable(NamedTuple):
    title: str
    lines: list[list[str]]  # the header first
    labels: int  # how many columns name the row


def plot_table(report: "SweepReport", table: Table) -> PaperTable:
    """The numbers that a plot shows: a line for each series and panel, and a column for each x."""
    plot = table.plot
    measure = plot.colour or plot.y
    scale = y_scale_of(table)
    down, across = [*plot.panels, *plot.series, *([plot.y] if plot.colour else [])], plot.x
    if not down or len(table.values(plot.x)) > 8:  # a page is narrow
        down, across = [*down, plot.x], ""
    columns = table.values(across) if across else [None]
    header = [_heading(across, value) if across else scale.label for value in columns]
    lines = [[*(_name(column) for column in down), *header]]
    for key, rows in grouped(table.rows, down).items():
        at = grouped(rows, [across])
        cells = (_summary([row[measure] for row in at.get((x,), [])], scale.unit) for x in columns)
        lines.append([*map(format_value, key), *cells])
    title = f"{plot.title or report.manifest.title}: {scale.label}"
    return PaperTable(" ".join([title, *remarks_on(report, table)]), lines, len(down))


def results_table(report: "SweepReport") -> PaperTable:
    """Every measurement, with a line for each row of each setting."""
    labels = label_columns(report)
    down = [name for name in dict.fromkeys([*report.axes, *labels]) if name != "seed"]
    measured = {n: v for n, v in measured_columns(report).items() if n not in down}
    scales = {name: scale_of(name, values) for name, values in measured.items()}
    groups = grouped(report.rows(), down)
    failures = ["not finished"] * any(cell.status != "ok" for cell in report.cells)
    lines = [[*map(_name, down), *(scale.label for scale in scales.values()), *failures]]
    for key, rows in groups.items():
        cells = [_summary([row.get(name) for row in rows], s.unit) for name, s in scales.items()]
        statuses = [status for status in distinct(rows, "cell_status") if status != "ok"]
        lines.append([*map(format_value, key), *cells, *[", ".join(statuses)] * len(failures)])
    seeds = " (mean and range over seeds)" * any(len(rows) > 1 for rows in groups.values())
    return PaperTable(report.manifest.title + seeds, lines, len(down))


def _name(column: str) -> str:
    return scale_of(column, []).label


def _heading(column: str, value: object) -> str:
    return value if isinstance(value, str) else f"{_name(column)}: {format_value(value)}"


def _summary(found: Sequence[Any], unit: float) -> str:
    values = [value for value in found if value is not None]
    if not values or not all(map(is_number, values)):
        return ", ".join(dict.fromkeys(map(format_value, values))) or "-"
    if lost := [value for value in values if not math.isfinite(value)]:
        return str(lost[0]) + f" in {len(lost)} of {len(values)}" * (len(values) > 1)
    if min(values) == max(values):
        return _number(values[0] if unit == 1 else values[0] / unit)
    mean, low, high = (_number(f(values) / unit) for f in (statistics.fmean, min, max))
    return f"{mean} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else format_value(value)
