"""Draws lines, points or bars for each series, with their range over seeds."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from abnkit.lab.charts.labels import key_text, scale_of, tick_texts, y_scale_of
from abnkit.lab.charts.plot import Chart, distinct, is_number
from abnkit.reports import Row
from abnkit.reports.figures import look_of, mark_log_axis
from abnkit.reports.report import grouped

Style = dict[str, Any]
Points = dict[float, list[float]]  # the values of each seed, at each place along the x axis

_DASHES = ("-", "--", ":", "-.")
_HATCHES = ("", "++", "OO", "**")
_FILLS = ("full", "left", "top", "right", "bottom")
# A column whose name ends like this has a natural zero, so it suits bars.
_AMOUNTS = (
    "bytes",
    "seconds",
    "per_second",
    "_fps",
    "_ratio",
    "largest_batch",
    "largest_resolution",
)
_TOLERANCE: Style = {"color": "black", "linestyle": "--", "linewidth": 0.8}
_HOLLOW: Style = {"linestyle": "", "fillstyle": "none"}


class Curves:
    """Draws one chart. `colours` lists the series that the figure has so far, and is extended."""

    def __init__(self, chart: Chart, colours: list[object]) -> None:
        self.chart, self.plot = chart, (plot := chart.plot)
        self.xs, self.ys = chart.values(plot.x), [row[plot.y] for row in chart.rows]
        is_quantity = len(self.xs) > 1 and plot.x != "seed" and not plot.bars
        self.continuous = is_quantity and all(is_number(x) and math.isfinite(x) for x in self.xs)
        self.joined = self.continuous and plot.lines is not False
        self.log_y = plot.log_y and any(0 < y < math.inf for y in self.ys)
        self.is_amount = bool(plot.baseline) or plot.y.endswith(_AMOUNTS)
        # A bar's length is its value, so its axis has to start at 0.
        suits_bars = self.is_amount and not (self.continuous or plot.log_y or plot.y_min)
        self.bars = suits_bars if plot.bars is None else plot.bars
        self.x_scale = scale_of(plot.x, self.xs if self.continuous else [], plot.x_label)
        self.y_scale = y_scale_of(chart)
        self.styles = self._styles(colours)

    def draw(self, axes: Sequence[Axes], panels: Sequence[list[Row]], room: float) -> None:
        """Draws the panels. `room` is about how many characters fit along one x axis."""
        plot, unit = self.plot, self.y_scale.unit
        for panel, rows in zip(axes, panels, strict=True):
            self._draw_panel(panel, rows)
            if plot.baseline or plot.y.endswith("_ratio"):
                panel.axhline(1, color="black", linewidth=0.7, linestyle=":")
            if self.chart.tolerances:
                panel.axhline(self.chart.tolerances[rows[0]["dtype"]], **_TOLERANCE)
            panel.set_axisbelow(True)
            panel.spines[["top", "right"]].set_visible(False)
            panel.grid(alpha=0.25, axis="both" if self.continuous else "y")
            self._mark_x(panel, room)
        # A log scale comes after the data, since it would warn if the first curve had only zeros.
        for panel in axes if self.log_y else ():
            panel.set_yscale("log")
            panel.autoscale_view(scalex=False)
        from_zero = self.is_amount and not self.log_y and not any(y < 0 for y in self.ys)
        low, high = (None if end is None else end / unit for end in (plot.y_min, plot.y_max))
        # The limits are set last, because setting one stops a shared axis from autoscaling.
        for panel in axes:
            panel.set_ylim(0 if low is None and from_zero else low, high)
            if self.log_y:
                mark_log_axis(panel.yaxis)

    def legend(self) -> dict[str, Any]:
        """Returns the legend's symbols by their labels."""
        plain: Style = {} if self.joined else {"linestyle": ""}
        plain |= {"color": "dimgrey"} if self.plot.x == "method" else {}
        entries: dict[str, Any] = {}
        for key, style in self.styles.items() if self.plot.series else ():
            entries[key_text(self.plot.series, key)] = (
                Patch(**_bar(style | plain))
                if self.bars
                else Line2D([], [], **_line(style | plain))
            )
        if self.chart.tolerances:
            entries["tolerance"] = Line2D([], [], **_TOLERANCE)
        on_edge = Line2D([], [], color="black", marker="o", **_HOLLOW)
        if not all(map(math.isfinite, self.ys)):
            entries["on the top edge: inf or NaN"] = on_edge
        if self.log_y and any(y <= 0 for y in self.ys):
            entries["on the bottom edge: 0 or less"] = on_edge
        return entries

    def _styles(self, colours: list[object]) -> dict[tuple[Any, ...], Style]:
        """Gives a colour to each method, or else to each value of the first series column.

        Series that share a colour get different dashes.
        """
        columns, styles = self.plot.series, dict[tuple[Any, ...], Style]()
        main = columns.index("method") if "method" in columns else 0
        for key in grouped(self.chart.rows, columns):
            if (name := key[main] if key else "") not in colours:
                colours.append(name)
            look = look_of(str(name), colours.index(name))
            alike = sum(style["color"] == look.colour for style in styles.values())
            styles[key] = {
                "color": look.colour,
                "marker": look.marker,
                "linestyle": _DASHES[alike % len(_DASHES)],
                "hatch": look.hatch if columns and not alike else _HATCHES[alike % len(_HATCHES)],
                "markerfacecoloralt": "white",
                "fillstyle": "none" if self.chart.hollow else _FILLS[alike % len(_FILLS)],
            }
        return styles

    def _draw_panel(self, axes: Axes, rows: list[Row]) -> None:
        plot = self.plot
        at_x = {x: grouped(own, plot.series) for (x,), own in grouped(rows, [plot.x]).items()}
        width = 0.8 / max(map(len, at_x.values()))
        # A method keeps its own colour, even where the methods are not the series.
        by_method = plot.x == "method" or (not plot.series and len(distinct(rows, "method")) == 1)
        for own in grouped(rows, [*plot.series, *["method"] * by_method]).values():
            key = tuple(own[0].get(column) for column in plot.series)
            style, points = self.styles[key], Points()
            if by_method:
                method = own[0].get("method")
                look = look_of(str(method), self.xs.index(method) if plot.x == "method" else 0)
                style = style | {"color": look.colour}
                style |= {} if plot.series else {"marker": look.marker, "hatch": look.hatch}
            for (x,), group in grouped(own, [plot.x]).items():
                # The series of one category stand side by side, so that no series hides another.
                beside = [other for other in self.styles if other in at_x[x]]
                shift = width * (beside.index(key) - (len(beside) - 1) / 2)
                place = x / self.x_scale.unit if self.continuous else self.xs.index(x) + shift
                points[place] = [row[plot.y] / self.y_scale.unit for row in group]
            points = dict(sorted(points.items()))
            if self.bars:
                self._draw_bars(axes, points, style, width)
            else:
                self._draw_points(axes, points, style, list(self.styles).index(key))
            self._mark_edges(axes, points, style)

    def _draw_bars(self, axes: Axes, points: Points, style: Style, width: float) -> None:
        for x, ys in points.items():
            if finite := list(filter(math.isfinite, ys)):
                axes.bar(x, statistics.fmean(finite), width, **_bar(style))
            if len(set(finite)) > 1:
                axes.plot([x, x], [min(finite), max(finite)], c="black", marker="_", linewidth=1)

    def _draw_points(self, axes: Axes, points: Points, style: Style, index: int) -> None:
        xs = list(points)
        finite = [list(filter(math.isfinite, ys)) or [math.nan] for ys in points.values()]
        means = [m if m > 0 or not self.log_y else math.nan for m in map(statistics.fmean, finite)]
        lows, highs = list(map(min, finite)), list(map(max, finite))
        if self.joined:
            # The markers of a long curve are staggered, so that curves which coincide all show.
            every = len(xs) // 6 if len(xs) > 24 else 1
            marked = index * every // len(self.styles), every
            axes.plot(xs, means, markevery=marked, markersize=5.5, **_line(style))
            axes.fill_between(xs, lows, highs, color=style["color"], alpha=0.2, linewidth=0)
        else:
            axes.plot(xs, means, markersize=7, **_line(style | {"linestyle": ""}))
        if not self.joined or len(xs) == 1:
            axes.vlines(xs, lows, highs, color=style["color"])

    def _mark_edges(self, axes: Axes, points: Points, style: Style) -> None:
        """Marks the values that the y axis cannot show on its top or bottom edge."""
        top = [x for x, ys in points.items() if not all(map(math.isfinite, ys))]
        bottom = [x for x, ys in points.items() if self.log_y and x not in top and sum(ys) <= 0]
        style = _line(style) | _HOLLOW | {"clip_on": False, "transform": axes.get_xaxis_transform()}
        for height, places in ((1, top), (0, bottom)):
            if places:
                axes.plot(places, [height] * len(places), **style)

    def _mark_x(self, axes: Axes, room: float) -> None:
        axes.set_xlabel(self.x_scale.label)
        if not self.continuous:
            texts = tick_texts(self.xs)
            crowded = max(map(len, texts)) * len(texts) > room
            slant: Style = {"rotation": 30, "ha": "right"} if crowded else {}
            axes.set_xticks(range(len(texts)), texts, **slant)
            axes.set_xlim(-0.5, len(texts) - 0.5)
            return
        if log := self.plot.log_x and self.xs[0] > 0:
            axes.set_xscale("log")
        places = [x / self.x_scale.unit for x in self.xs]
        texts = tick_texts(places)
        spaced = [math.log(place) for place in places] if log else places
        gap = min(b - a for a, b in pairwise(spaced)) / (spaced[-1] - spaced[0])
        if gap * room > max(map(len, texts)) + 0.5:  # there is room to label the values themselves
            axes.set_xticks(places, texts)
            axes.xaxis.set_minor_locator(NullLocator())
        elif log:
            mark_log_axis(axes.xaxis)
        else:
            whole = all(isinstance(x, int) for x in self.xs)
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=whole))


def _line(style: Style) -> Style:
    return {name: value for name, value in style.items() if name != "hatch"}


def _bar(style: Style) -> Style:
    return {"facecolor": style["color"], "hatch": style["hatch"], "edgecolor": "white"}
