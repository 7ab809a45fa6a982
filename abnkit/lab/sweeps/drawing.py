"""Lays out one plot of a sweep: its panels and its title."""

import math
import textwrap
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.curves import draw_curves
from abnkit.lab.sweeps.labels import key_text, remarks_on
from abnkit.lab.sweeps.maps import draw_map
from abnkit.lab.sweeps.series import grouped, table_for
from abnkit.lab.sweeps.settings import Plot
from abnkit.reports.figures import as_text, new_figure

if TYPE_CHECKING:
    from abnkit.lab.sweeps.report import SweepReport

_MOST_PANELS, _MOST_SERIES = 24, 24


def draw(report: "SweepReport", plot: Plot) -> Figure:
    table = table_for(report, plot)
    plot = table.plot
    panels, series = grouped(table.rows, plot.panels), grouped(table.rows, plot.series)
    if len(panels) > _MOST_PANELS or len(series) > _MOST_SERIES:
        raise InputError(
            f"{len(panels)} panels of {len(series)} series are too many to read. "
            "Choose some with where"
        )
    columns = 2 if len(panels) == 4 else min(len(panels), 3)
    lines = math.ceil(len(panels) / columns)
    width = max(7.5, 3.6 * columns)
    figure = new_figure(width, 1.2 + 2.9 * lines + 0.22 * (len(series) // 3))
    grid = figure.subplots(lines, columns, squeeze=False, sharey=True).ravel()
    for spare in grid[len(panels) :]:
        spare.remove()
    axes = list(grid[: len(panels)])
    for panel, key in zip(axes, panels, strict=True):
        panel.set_title(textwrap.fill(key_text(plot.panels, key), 38), fontsize="medium")
    if plot.colour:
        draw_map(figure, axes, list(panels.values()), table)
    else:
        draw_curves(figure, axes, list(panels.values()), table)
    title = textwrap.fill(as_text(plot.title or report.manifest.title), int(width * 10))
    figure.suptitle("\n".join([title, *remarks_on(report, table)]), fontsize="medium")
    return figure
