"""Makes tables for a paper from a sweep's results, with seeds merged and units in the header."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

from abnkit.lab.charts.labels import scale_of, value_text, y_scale_of
from abnkit.lab.charts.plot import distinct, is_number
from abnkit.lab.sweeps.plots import SweepChart, measured_columns, remarks_on, varying_columns
from abnkit.lab.sweeps.results import SweepResults
from abnkit.reports.figures import as_text
from abnkit.reports.report import format_value, grouped
from abnkit.reports.typeset import PaperTable

_SPREAD = "mean ± standard deviation"
_MOST_COLUMNS = 8  # more would not fit across a page


def plot_table(report: SweepResults, chart: SweepChart, digits: int | None) -> PaperTable:
    """Returns a plot's numbers, with a line for each series and panel and a column for each x."""
    plot, scale = chart.plot, y_scale_of(chart)
    measure, digits = plot.measure, digits if plot.digits is None else plot.digits
    given = {plot.x: plot.x_label} | ({plot.y: plot.y_label} if plot.colour else {})

    def name(column: str) -> str:
        return scale_of(column, [], given.get(column)).label

    def heading(x: object) -> str:
        return value_text(x) if isinstance(x, str) else f"{name(plot.x)}: {value_text(x)}"

    down, across = [*plot.panels, *plot.series, *([plot.y] if plot.colour else [])], plot.x
    if not down or len(chart.values(plot.x)) > _MOST_COLUMNS:
        down, across = [*down, plot.x], ""
    columns = chart.values(across) if across else [None]
    header = [*map(name, down), *(map(heading, columns) if across else [scale.label])]
    body = []
    by_panel = [row for rows in grouped(chart.rows, plot.panels).values() for row in rows]
    for key, rows in grouped(by_panel, down).items():
        at = grouped(rows, [across])
        found = ([row[measure] for row in at.get((x,), [])] for x in columns)
        body.append([*map(format_value, key), *(_summary(f, scale.unit, digits) for f in found)])
    caption = f"{plot.title or as_text(report.manifest.title)}: {scale.label}"
    return PaperTable(
        " ".join([caption, *remarks_on(report, chart, _SPREAD)]), header, body, len(down)
    )


def results_table(report: SweepResults, digits: int | None) -> PaperTable:
    """Returns every measurement, with a line for each row of each setting."""
    down = varying_columns(report)
    measured = {n: v for n, v in measured_columns(report).items() if n not in down}
    scales = {name: scale_of(name, values) for name, values in measured.items()}
    groups = grouped(report.rows(), down)
    failures = ["not finished"] * any(cell.status != "ok" for cell in report.cells)
    header = [scale.label for scale in (*(scale_of(name, []) for name in down), *scales.values())]
    body = []
    for key, rows in groups.items():
        cells = [_summary([row.get(n) for row in rows], s.unit, digits) for n, s in scales.items()]
        statuses = [status for status in distinct(rows, "cell_status") if status != "ok"]
        body.append([*map(format_value, key), *cells, *[", ".join(statuses)] * len(failures)])
    seeds = f" ({_SPREAD} over seeds)" * any(len(rows) > 1 for rows in groups.values())
    return PaperTable(as_text(report.manifest.title) + seeds, header + failures, body, len(down))


def _summary(found: Sequence[Any], unit: float, digits: int | None) -> str:
    values = [value for value in found if value is not None]
    if not values or not all(map(is_number, values)):
        return ", ".join(dict.fromkeys(map(format_value, values))) or "-"
    if lost := [value for value in values if not math.isfinite(value)]:
        return str(lost[0]) + f" in {len(lost)} of {len(values)}" * (len(values) > 1)
    if min(values) == max(values):
        return _number(values[0] if unit == 1 else values[0] / unit, digits)
    mean, deviation = statistics.fmean(values) / unit, statistics.stdev(values) / unit
    # Show two significant digits of the deviation, and as many decimal places in the mean.
    if digits is None and deviation >= 1e-4:
        digits = max(0, 1 - math.floor(math.log10(deviation)))
    return f"{_number(mean, digits)} ± {_number(deviation, digits)}"


def _number(value: float, digits: int | None) -> str:
    if digits is not None and not isinstance(value, int):
        return f"{value:,.{digits}f}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else format_value(value)
