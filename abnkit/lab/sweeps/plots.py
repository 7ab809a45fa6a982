"""Chooses the rows, series and panels of a sweep's plots."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from matplotlib.figure import Figure

from abnkit.lab.charts.drawing import draw
from abnkit.lab.charts.plot import Chart, Plot, distinct, is_number
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import one_of, own_name
from abnkit.lab.sweeps.grid import cell_id, singular
from abnkit.lab.sweeps.results import SweepResults
from abnkit.reports.figures import as_text, formula_error
from abnkit.reports.report import Row, grouped

_STEPS = ("epoch", "step")
_MOST_AUTOMATIC_PLOTS, _MOST_PANELS, _MOST_SERIES = 6, 24, 24


class NothingToDrawError(InputError):
    """The plot is valid, but all of its cells have failed or are pending."""


@dataclass(frozen=True)
class SweepChart(Chart):
    """A chart with enough series and panels that only seeds are averaged."""

    without_baseline: int = 0  # the number of rows that were left out for having no baseline


def figure_for(report: SweepResults, chart: SweepChart) -> Figure:
    plot = chart.plot
    for label in filter(None, (plot.title, plot.x_label, plot.y_label, plot.colour_label)):
        if problem := formula_error(label):
            raise InputError(rf"cannot draw {label!r}: {problem}. Write a dollar sign as \$")
    panels, series = (len(grouped(chart.rows, columns)) for columns in (plot.panels, plot.series))
    if panels > _MOST_PANELS or series > _MOST_SERIES:
        raise InputError(
            f"{panels} panels of {series} series are too many to read. Choose some with where"
        )
    lines = [plot.title or as_text(report.manifest.title), *remarks_on(report, chart)]
    return draw([chart], "" if plot.title == "" else "\n".join(lines))


def remarks_on(
    report: SweepResults, chart: SweepChart, spread: str = "mean and range"
) -> list[str]:
    """Says, for a title or a caption, how seeds were merged and which cells are missing."""
    remarks = []
    seeds = sorted({len(group) for group in grouped(chart.rows, chart.plot.point).values()})
    if seeds[-1] > 1:
        count = seeds[0] if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]}"
        summary = "most common" if chart.has_names else "mean" if chart.plot.colour else spread
        remarks.append(f"{summary} of {count} seeds")
    if missing := sum(cell.status != "ok" for cell in report.cells):
        remarks.append(f"{missing} of {len(report.cells)} cells failed or are pending")
    if chart.without_baseline:
        remarks.append(f"{chart.without_baseline} left out because they have no baseline")
    return [f"({'; '.join(remarks)})"] if remarks else []


def chart_for(report: SweepResults, plot: Plot) -> SweepChart:
    rows = [row for row in report.rows() if row["cell_status"] == "ok"]
    plot = _with_own_names(plot, list(dict.fromkeys(name for row in rows for name in row)))
    finished, rows = rows, _kept(report, rows, plot.where)
    measure = plot.measure
    if plot.colour and not any(is_number(row.get(measure)) for row in rows):
        rows = [row | {measure: "none"} if row.get(measure) is None else row for row in rows]
    rows = [row for row in rows if None not in (row.get(plot.x), row.get(plot.y), row.get(measure))]
    if plot.last:
        rows = list({row["cell"]: row for row in rows}.values())
    if not rows:
        raise NothingToDrawError(f"no finished cell has both {plot.x} and {measure}")
    if not plot.colour and any(isinstance(row[measure], str) for row in rows):
        raise InputError(f"y must be a column of numbers, and {measure} holds text")
    chart = SweepChart(_separated(report, plot, rows), rows)
    return _as_ratios(report, chart, finished) if plot.baseline else chart


def _kept(report: SweepResults, rows: list[Row], where: dict[str, list[Any]]) -> list[Row]:
    for column, wanted in where.items():
        present = distinct([row for row in report.rows() if column in row], column)
        try:
            kept = [v if v in present else one_of(column, v, present) for v in wanted]
        except InputError as error:
            unfinished = any(cell.status != "ok" for cell in report.cells)
            raise (NothingToDrawError(error) if unfinished else error) from None
        rows = [row for row in rows if row.get(column) in kept]
    return rows


def _as_ratios(report: SweepResults, chart: SweepChart, finished: list[Row]) -> SweepChart:
    """Divides each row by the baseline's row at the same point, with the same seed if possible."""
    plot, measure = chart.plot, chart.plot.measure
    if not all(is_number(row[measure]) for row in chart.rows):
        raise InputError(f"a baseline needs numbers, and {measure} holds text")
    # A parameter that the baseline has only one value of, such as a budget, need not match.
    listed = _kept(report, report.rows(), plot.baseline)
    fixed = [name for name in report.axes if len(distinct(listed, name)) == 1]
    free = {*plot.baseline, *fixed}
    where = {name: values for name, values in plot.where.items() if name not in free}
    bases = _kept(report, finished, where | plot.baseline)
    bases = list({row["cell"]: row for row in bases}.values()) if plot.last else bases
    point = [name for name in plot.point if name not in free]
    by_point, rows = grouped((row for row in bases if is_number(row.get(measure))), point), []
    for row in chart.rows:
        found = by_point.get(tuple(row.get(name) for name in point), [])
        if len(distinct(found, "seed")) < len(found):
            raise InputError(
                "the baseline matches several rows at one point. Name more of its columns"
            )
        found = [base for base in found if base.get("seed") == row.get("seed")] or found
        if found and (mean := sum(base[measure] for base in found) / len(found)):
            rows.append(row | {measure: row[measure] / mean})
    if not rows:
        raise NothingToDrawError(f"no finished cell of the baseline has a {measure} to divide by")
    return SweepChart(plot, rows, without_baseline=len(chart.rows) - len(rows))


def _with_own_names(plot: Plot, columns: list[str]) -> Plot:
    def own(name: str) -> str:
        return name if name in columns else own_name("column", name, columns)

    return replace(
        plot,
        x=own(plot.x),
        y=own(plot.y),
        colour=plot.colour and own(plot.colour),
        series=tuple(map(own, plot.series)),
        panels=tuple(map(own, plot.panels)),
        where={own(name): values for name, values in plot.where.items()},
        baseline={own(name): values for name, values in plot.baseline.items()},
    )


def _separated(report: SweepResults, plot: Plot, rows: list[Row]) -> Plot:
    """Adds series, or panels to a map, until no mean is taken over anything but seeds."""
    configs = {cell.id: cell.config for cell in report.cells}
    settings = {name: cell_id(config | {"seed": None}) for name, config in configs.items()}

    def mixed(columns: list[str]) -> int:
        """Counts the rows that would be averaged with something other than another seed."""
        return sum(
            len(group) - len({r["cell"] for r in group if settings[r["cell"]] == first})
            for group in grouped(rows, [*plot.point, *columns]).values()
            for first in [settings[group[0]["cell"]]]
        )

    added: list[str] = []
    for column in varying_columns(report):
        if column not in (plot.y, plot.colour) and mixed([*added, column]) < mixed(added):
            added.append(column)
    if mixed(added):
        raise InputError(
            f"several rows of one cell fall on the same {plot.x}. Tell them apart with series, "
            "panels or where, or keep each cell's last row with last = true"
        )
    if plot.colour:
        return replace(plot, panels=(*plot.panels, *plot.series, *added), series=())
    return replace(plot, series=(*plot.series, *added))


def measured_columns(report: SweepResults) -> dict[str, list[Any]]:
    """Returns the values in each column that does not just repeat a parameter."""
    columns = defaultdict(list)
    for cell in report.tabled:
        lists = [name for name, value in cell.config.items() if isinstance(value, list)]
        parameters = {*cell.config, *map(singular, lists)}
        for row in cell.rows:
            for name, value in row.items():
                if value is not None and name not in parameters:
                    columns[name].append(value)
    return columns


def label_columns(report: SweepResults) -> list[str]:
    """Returns the fewest columns, taken from the left, that tell one cell's rows apart."""
    labels: list[str] = []

    def count(columns: list[str]) -> int:
        return sum(len(grouped(cell.rows, columns)) for cell in report.tabled)

    for column in dict.fromkeys(name for c in report.tabled for row in c.rows for name in row):
        if count([*labels, column]) > count(labels):
            labels.append(column)
    return labels


def varying_columns(report: SweepResults) -> list[str]:
    """Returns the parameters and columns that tell any two rows apart, except for the seed."""
    columns = dict.fromkeys([*report.axes, *label_columns(report)])
    return [name for name in columns if name != "seed"]


def named_plots(report: SweepResults) -> dict[str, Plot]:
    """Returns the sweep file's plots by name. If it has none, the first measurements get one."""
    declared = report.manifest.plots
    taken, plots = {"results", *(plot.name for plot in declared)}, {}
    for plot in declared or _automatic_plots(report):
        name = plot.name
        if name is None:
            name = stem = re.sub(r"\W+", "_", plot.measure).lower()[:60]
            number = 1
            while name in taken:
                name = f"{stem}-{(number := number + 1)}"
            taken.add(name)
        plots[name] = plot
    return plots


def _automatic_plots(report: SweepResults) -> list[Plot]:
    rows = [row for row in report.rows() if row["cell_status"] == "ok"]
    labels, columns = label_columns(report), measured_columns(report)
    varying = [name for name in dict.fromkeys([*labels, *report.axes]) if name != "seed"]
    numeric = [name for name in varying if all(is_number(row.get(name)) for row in rows)]
    numeric = [name for name in numeric if name != "budget"]  # most methods ignore it
    numeric.sort(key=lambda name: (name not in _STEPS, -len(distinct(rows, name))))
    x = [*numeric, *varying, *report.axes, "cell"][0]
    series = [name for name in varying if name != x]
    series.sort(key=lambda name: name != "method")
    measures = [
        name
        for name, values in columns.items()
        if name not in (*labels, *_STEPS) and all(map(is_number, values))
    ]
    # Counts such as the number of parameters interest less than bytes, seconds and errors.
    measures.sort(key=lambda n: not (n.endswith("bytes") or isinstance(columns[n][0], float)))
    return [
        Plot(
            x,
            y,
            series=tuple(series[:1]),
            panels=tuple(series[1:]),
            log_x=x not in _STEPS and _spans_decades(distinct(rows, x), 1.2),
            log_y=_spans_decades(columns[y], 2),
        )
        for y in measures[:_MOST_AUTOMATIC_PLOTS]
    ]


def _spans_decades(values: list[Any], decades: float) -> bool:
    sizes = [value for value in values if is_number(value) and abs(value) < float("inf")]
    positive = [size for size in sizes if size > 0]
    return bool(positive) and min(sizes) >= 0 and max(positive) > min(positive) * 10**decades
