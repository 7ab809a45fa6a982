"""Lays out a figure: the panels of its charts, one under the other, its legend and its title."""

import math
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure, FigureBase

from abnkit.lab.charts.curves import Curves
from abnkit.lab.charts.labels import key_text, scale_of, y_scale_of
from abnkit.lab.charts.maps import draw_map
from abnkit.lab.charts.plot import Chart
from abnkit.reports.figures import new_figure, wrapped
from abnkit.reports.report import grouped


def draw(charts: Sequence[Chart], title: str) -> Figure:
    """Draws the charts in one figure, whose size and font come from the first.

    `title` may hold `$formulas$`.
    """
    if not (charts := [chart for chart in charts if chart.rows]):
        return new_figure()
    plot, shapes = charts[0].plot, list(map(_grid_shape, charts))
    lines, columns = sum(lines for lines, _ in shapes), max(columns for _, columns in shapes)
    legend_lines = len(grouped(charts[0].rows, plot.series)) // 3
    usual = max(7.5, min(3.6 * columns, 12)), 1.2 + 2.9 * lines + 0.22 * legend_lines
    width, height = plot.size or usual
    with matplotlib.rc_context({"font.size": plot.font_size}):
        figure, legend, colours = new_figure(width, height), dict[str, Any](), list[object]()
        grid = figure.add_gridspec(len(charts), 1, height_ratios=[lines for lines, _ in shapes])
        for index, chart in enumerate(charts):
            part = figure.add_subfigure(grid[index]) if len(charts) > 1 else figure
            legend |= _draw_chart(part, chart, colours, width, height / lines)
        if legend:
            fitting = int(135 * width / plot.font_size / (max(map(len, legend)) + 8))
            across = math.ceil(len(legend) / math.ceil(len(legend) / max(1, fitting)))
            heading = y_scale_of(charts[0]).label if charts[0].has_names else None
            place: dict[str, Any] = {"loc": "outside lower center", "ncols": across}
            figure.legend(legend.values(), legend, title=heading, frameon=False, **place)
        if title:
            figure.suptitle(wrapped(title, width, plot.font_size), fontsize="medium")
    for axes in figure.axes:  # ticks are made when the figure is rendered, outside that context
        axes.tick_params(which="both", labelsize=plot.font_size)
    return figure


def _grid_shape(chart: Chart) -> tuple[int, int]:
    count = len(grouped(chart.rows, chart.plot.panels))
    columns = chart.columns or (2 if count == 4 else min(count, 3))
    return math.ceil(count / columns), columns


def _draw_chart(
    figure: FigureBase, chart: Chart, colours: list[object], width: float, panel_height: float
) -> dict[str, Any]:
    """Returns the legend's symbols by their labels. Sizes are in inches."""
    plot, panels = chart.plot, grouped(chart.rows, chart.plot.panels)
    lines, columns = _grid_shape(chart)
    grid = figure.subplots(lines, columns, squeeze=False, sharey=chart.share_y)
    y_label = (scale_of(plot.y, [], plot.y_label) if plot.colour else y_scale_of(chart)).label
    for first in grid[:, 0]:
        first.set_ylabel(wrapped(y_label, 0.7 * panel_height, plot.font_size))
    for spare in grid.flat[len(panels) :]:
        spare.remove()
    axes = list(grid.flat[: len(panels)])
    for panel, key in zip(axes, panels, strict=True):
        title = wrapped(key_text(plot.panels, key), width / columns, plot.font_size)
        panel.set_title(title, fontsize="medium")
    if plot.colour:
        return draw_map(chart, axes, list(panels.values()))
    curves = Curves(chart, colours)
    curves.draw(axes, list(panels.values()), room=95 * width / columns / plot.font_size)
    return curves.legend()
