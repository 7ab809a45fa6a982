"""Draws a heat map of one measurement over two other columns."""

import math
import statistics
from collections.abc import Callable
from itertools import cycle
from typing import Any

from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle

from abnkit.lab.sweeps.labels import has_names, scale_of, tick_texts, value_text, y_scale_of
from abnkit.lab.sweeps.series import Table
from abnkit.reports import Row
from abnkit.reports.figures import mark_log_axis
from abnkit.reports.report import grouped

Fill = tuple[Any, str]  # a colour and a hatch
Painter = Callable[[list[Any]], Fill]  # from the values of one square's seeds

_NOT_FINITE = ("#333333", "xxx")
_ACCURACY_FILLS = {
    "none": ("#f0f0f0", ""),
    "right": ("#dddddd", ""),
    "inaccurate": ("#e69f00", "//"),
    "non-finite": _NOT_FINITE,
}
_OTHER_FILLS = (("#d55e00", "\\\\"), ("#0072b2", "oo"), ("#009e73", ".."), ("#cc79a7", "++"))
_MOST_TICKS = 12


def draw_map(figure: Figure, axes: list[Axes], panels: list[list[Row]], table: Table) -> None:
    plot = table.plot
    assert plot.colour is not None
    xs, ys = table.values(plot.x), table.values(plot.y)
    paint = (_name_painter if has_names(table) else _number_painter)(
        figure, axes, table, plot.colour
    )
    for panel, rows in zip(axes, panels, strict=True):
        for (x, y), group in grouped(rows, [plot.x, plot.y]).items():
            fill = _style(paint([row[plot.colour] for row in group]))
            panel.add_patch(Rectangle((xs.index(x) - 0.5, ys.index(y) - 0.5), 1, 1, **fill))
        panel.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5))
        panel.set_xticks(*_ticks(xs), rotation=45, ha="right", rotation_mode="anchor")
        panel.set_yticks(*_ticks(ys))
        panel.set_xlabel(scale_of(plot.x, [], plot.x_label).label)
        if panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            panel.set_ylabel(scale_of(plot.y, [], plot.y_label).label)


def _name_painter(figure: Figure, axes: list[Axes], table: Table, column: str) -> Painter:
    others = cycle(_OTHER_FILLS)
    names = table.values(column)
    fills = {name: fill for name, fill in _ACCURACY_FILLS.items() if name in names}
    fills |= {name: next(others) for name in names if name not in fills}
    title = y_scale_of(table).label
    _add_legend(figure, {value_text(name): fill for name, fill in fills.items()}, title)
    return lambda found: fills[statistics.mode(found)]


def _number_painter(figure: Figure, axes: list[Axes], table: Table, column: str) -> Painter:
    values = table.values(column)
    scale = y_scale_of(table)
    finite = [value / scale.unit for value in values if math.isfinite(value)]
    logarithmic = [value for value in finite if value > 0] if table.plot.log_colour else []
    low, high = min(logarithmic or finite, default=0), max(finite, default=1)
    colours = ScalarMappable(
        (LogNorm if logarithmic else Normalize)(low, high), colormaps["viridis"]
    )
    bar = figure.colorbar(colours, ax=axes, label=scale.label, aspect=30)
    if logarithmic:
        mark_log_axis(bar.ax.yaxis)
    if len(finite) < len(values):
        _add_legend(figure, {"inf or NaN": _NOT_FINITE})

    def paint(measured: list[Any]) -> Fill:
        if not all(map(math.isfinite, measured)):
            return _NOT_FINITE
        mean = max(statistics.fmean(measured) / scale.unit, low)  # a log scale has no 0
        return colours.to_rgba(mean), ""  # type: ignore[arg-type]

    return paint


def _style(fill: Fill) -> dict[str, Any]:
    return {"facecolor": fill[0], "hatch": fill[1], "edgecolor": "white", "linewidth": 0.6}


def _add_legend(figure: Figure, fills: dict[str, Fill], title: str | None = None) -> None:
    patches = [Patch(**_style(fill)) for fill in fills.values()]
    figure.legend(patches, fills, loc="outside lower center", ncols=4, title=title, frameon=False)


def _ticks(values: list[object]) -> tuple[range, list[str]]:
    places = range(0, len(values), math.ceil(len(values) / _MOST_TICKS))
    return places, tick_texts([values[place] for place in places])
