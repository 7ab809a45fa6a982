"""Draws a heat map of one measurement over two other columns."""

import math
import statistics
from collections.abc import Sequence
from itertools import cycle
from typing import Any

from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize
from matplotlib.patches import Patch, Rectangle

from abnkit.lab.charts.labels import scale_of, tick_texts, value_text, y_scale_of
from abnkit.lab.charts.plot import Chart, is_number
from abnkit.reports import Row
from abnkit.reports.figures import mark_log_axis
from abnkit.reports.report import grouped

Fill = tuple[Any, str]  # a colour and a hatch

_NOT_FINITE = ("#333333", "xxx")
_ACCURACY_FILLS = {
    "none": ("#f0f0f0", ""),
    **dict.fromkeys(("right", "no failure"), ("#dddddd", "")),
    "inaccurate": ("#e69f00", "//"),
    "non-finite": _NOT_FINITE,
}
_OTHER_FILLS = (
    ("#d55e00", "\\\\"),
    ("#0072b2", "oo"),
    ("#009e73", ".."),
    ("#cc79a7", "++"),
    ("#882255", "||"),
    ("#56b4e9", "--"),
)
_MOST_TICKS = 12


def draw_map(chart: Chart, axes: Sequence[Axes], panels: Sequence[list[Row]]) -> dict[str, Any]:
    """Draws the panels, and returns the legend's symbols by their labels."""
    plot, scale = chart.plot, y_scale_of(chart)
    xs, ys, values = (chart.values(column) for column in (plot.x, plot.y, plot.measure))
    if has_names := chart.has_names:
        others = cycle(_OTHER_FILLS)
        fills = {name: fill for name, fill in _ACCURACY_FILLS.items() if name in values}
        fills |= {name: next(others) for name in values if name not in fills}
    else:
        finite = [value / scale.unit for value in values if math.isfinite(value)]
        fills = {"inf or NaN": _NOT_FINITE} if len(finite) < len(values) else {}
        positive = [value for value in finite if value > 0] if plot.log_colour else []
        low, high = min(positive or finite, default=0), max(finite, default=1)
        colours = ScalarMappable((LogNorm if positive else Normalize)(low, high), "viridis")
        bar = axes[0].figure.colorbar(colours, ax=axes, label=scale.label, aspect=30)
        if positive:
            mark_log_axis(bar.ax.yaxis)

    def fill_of(seeds: list[Any]) -> Fill:
        if has_names:
            return fills[statistics.mode(seeds)]
        if not all(map(math.isfinite, seeds)):
            return _NOT_FINITE
        mean = max(statistics.fmean(seeds) / scale.unit, low)  # a log scale has no 0
        return colours.to_rgba(mean), ""  # type: ignore[arg-type]

    for panel, rows in zip(axes, panels, strict=True):
        for (x, y), group in grouped(rows, [plot.x, plot.y]).items():
            style = _style(fill_of([row[plot.measure] for row in group]))
            panel.add_patch(Rectangle((xs.index(x) - 0.5, ys.index(y) - 0.5), 1, 1, **style))
        panel.set(xlim=(-0.5, len(xs) - 0.5), ylim=(-0.5, len(ys) - 0.5))
        panel.set_xticks(*_ticks(xs), rotation=45, ha="right", rotation_mode="anchor")
        panel.set_yticks(*_ticks(ys))
        panel.set_xlabel(scale_of(plot.x, [], plot.x_label).label)
    return {value_text(name): Patch(**_style(fill)) for name, fill in fills.items()}


def _style(fill: Fill) -> dict[str, Any]:
    return {"facecolor": fill[0], "hatch": fill[1], "edgecolor": "white", "linewidth": 0.6}


def _ticks(values: list[object]) -> tuple[range, list[str]]:
    """Leaves labels out of a crowded axis, and sooner for numbers than for categories."""
    every = (
        math.ceil(len(values) / _MOST_TICKS)
        if all(map(is_number, values))
        else len(values) // 20 + 1
    )
    places = range(0, len(values), every)
    return places, tick_texts([values[place] for place in places])
