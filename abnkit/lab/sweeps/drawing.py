"""Lays out one plot of a sweep: its panels and its title."""

import math

import matplotlib
from matplotlib.figure import Figure

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.curves import draw_curves
from abnkit.lab.sweeps.labels import key_text, remarks_on
from abnkit.lab.sweeps.maps import draw_map
from abnkit.lab.sweeps.results import SweepResults
from abnkit.lab.sweeps.series import Table, table_for
from abnkit.lab.sweeps.settings import Plot
from abnkit.reports.figures import as_text, formula_error, new_figure, wrapped
from abnkit.reports.report import grouped

_MOST_PANELS, _MOST_SERIES = 24, 24


def draw(report: SweepResults, plot: Plot) -> Figure:
    table = table_for(report, plot)
    for label in filter(None, (plot.title, plot.x_label, plot.y_label, plot.colour_label)):
        if problem := formula_error(label):
            raise InputError(rf"cannot draw {label!r}: {problem}. Write a dollar sign as \$")
    with matplotlib.rc_context({"font.size": plot.font_size}):
        figure = _figure(report, table)
    for axes in figure.axes:  # ticks are made when the figure is rendered, outside that context
        axes.tick_params(which="both", labelsize=plot.font_size)
    return figure


def _figure(report: SweepResults, table: Table) -> Figure:
    plot = table.plot
    panels, series = grouped(table.rows, plot.panels), grouped(table.rows, plot.series)
    if len(panels) > _MOST_PANELS or len(series) > _MOST_SERIES:
        raise InputError(
            f"{len(panels)} panels of {len(series)} series are too many to read. "
            "Choose some with where"
        )
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    lines = math.ceil(len(panels) / columns)
    usual = max(7.5, 3.6 * columns), 1.2 + 2.9 * lines + 0.22 * (len(series) // 3)
    width, height = plot.size or usual
    figure = new_figure(width, height)
    grid = figure.subplots(lines, columns, squeeze=False, sharey=True).ravel()
    for spare in grid[len(panels) :]:
        spare.remove()
    axes = list(grid[: len(panels)])
    for panel, key in zip(axes, panels, strict=True):
        title = wrapped(key_text(plot.panels, key), width / columns, plot.font_size)
        panel.set_title(title, fontsize="medium")
    if plot.colour:
        draw_map(figure, axes, list(panels.values()), table)
    else:
        draw_curves(figure, axes, list(panels.values()), table)
    if plot.title != "":
        lines_of_title = [plot.title or as_text(report.manifest.title), *remarks_on(report, table)]
        title = "\n".join(wrapped(line, width, plot.font_size) for line in lines_of_title)
        figure.suptitle(title, fontsize="medium")
    return figure
