"""Draws lines, points or bars for each series, with their range over seeds."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import MaxNLocator, NullLocator

from abnkit.lab.sweeps.labels import Scale, key_text, scale_of, tick_texts, y_scale_of
from abnkit.lab.sweeps.series import Key, Table, distinct, is_number
from abnkit.reports import Row
from abnkit.reports.figures import look_of, mark_log_axis, wrapped
from abnkit.reports.report import grouped

_DASHES = ("-", "--", ":", "-.")
_HATCHES = ("", "++", "OO", "||")
_AMOUNTS = (
    "bytes",
    "seconds",
    "per_second",
    "_fps",
    "_ratio",
    "largest_batch",
    "largest_resolution",
)
Style = dict[str, Any]
_NO_LINE: Style = {"linestyle": ""}


def draw_curves(figure: Figure, axes: list[Axes], panels: list[list[Row]], table: Table) -> None:
    plot, xs = table.plot, table.values(table.plot.x)
    styles = _styles(list(grouped(table.rows, plot.series)), plot.series)
    is_quantity = len(xs) > 1 and plot.x != "seed" and not plot.bars
    continuous = is_quantity and all(is_number(x) and math.isfinite(x) for x in xs)
    joined = continuous and plot.lines is not False
    is_amount = bool(plot.baseline) or plot.y.endswith(_AMOUNTS)
    # A bar's length is its value, so its axis has to start at 0.
    suits_bars = is_amount and not (continuous or plot.log_y or plot.y_min)
    bars = suits_bars if plot.bars is None else plot.bars
    y_scale = y_scale_of(table)
    x_scale = scale_of(plot.x, xs if continuous else [], plot.x_label)
    ys = [row[plot.y] for row in table.rows]
    log_y = plot.log_y and any(0 < y < math.inf for y in ys)
    lines, columns = axes[0].get_gridspec().get_geometry()  # type: ignore[union-attr]
    height = 0.7 * figure.get_figheight() / lines
    room = 95 * figure.get_figwidth() / columns / plot.font_size
    for panel, rows in zip(axes, panels, strict=True):
        if log_y:
            panel.set_yscale("log")
        at_x = {x: list(grouped(own, plot.series)) for (x,), own in grouped(rows, [plot.x]).items()}
        width = 0.8 / max(map(len, at_x.values()))
        for key, own in grouped(rows, plot.series).items():
            points = {}
            for (x,), group in grouped(own, [plot.x]).items():
                # The series of one category stand side by side, so that no series hides another.
                beside = [other for other in styles if other in at_x[x]]
                shift = width * (beside.index(key) - (len(beside) - 1) / 2)
                place = x / x_scale.unit if continuous else xs.index(x) + shift
                points[place] = [row[plot.y] / y_scale.unit for row in group]
            parts = [(dict(sorted(points.items())), styles[key])]
            if plot.x == "method":  # whose colours are the same in every figure
                parts = [
                    ({place: values}, _in_look(styles[key], xs, round(place), bool(plot.series)))
                    for place, values in points.items()
                ]
            elif not plot.series and len(methods := distinct(own, "method")) == 1:
                parts = [(parts[0][0], _in_look(styles[key], methods, 0, has_series=False))]
            for part, style in parts:
                if bars:
                    _draw_bars(panel, part, style, width)
                else:
                    _draw_points(panel, part, _line_style(style), joined, log_y)
        if plot.baseline or plot.y.endswith("_ratio"):
            panel.axhline(1, color="black", linewidth=0.7, linestyle=":")
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
        _mark_x(panel, xs, x_scale, continuous, plot.log_x, room)
        panel.grid(alpha=0.25, axis="both" if continuous else "y")
        if panel.get_subplotspec().is_first_col():  # type: ignore[union-attr]
            panel.set_ylabel(wrapped(y_scale.label, height, plot.font_size))
    from_zero = not log_y and is_amount and not any(y < 0 for y in ys)
    low, high = (None if end is None else end / y_scale.unit for end in (plot.y_min, plot.y_max))
    axes[0].set_ylim(0 if low is None and from_zero else low, high)

    if log_y:
        mark_log_axis(axes[0].yaxis)
    plain: Style = {} if joined else dict(_NO_LINE)
    plain |= {"color": "dimgrey"} if plot.x == "method" else {}
    legend: list[tuple[Any, str]] = [
        (
            Patch(**_bar_style(style | plain))
            if bars
            else Line2D([], [], **_line_style(style | plain)),
            key_text(plot.series, key),
        )
        for key, style in styles.items()
        if plot.series
    ]
    hollow: Style = {"color": "black", "marker": "o", "fillstyle": "none", "linestyle": ""}
    if not all(map(math.isfinite, ys)):
        legend.append((Line2D([], [], **hollow), "hollow, top edge: inf or NaN"))
    if log_y and any(y <= 0 for y in ys):
        legend.append((Line2D([], [], **hollow), "hollow, bottom edge: 0 or less"))
    if legend:
        fitting = int(
            figure.get_figwidth()
            * 135
            / plot.font_size
            / (max(len(text) for _, text in legend) + 8)
        )
        legend_rows = math.ceil(len(legend) / max(1, fitting))
        figure.legend(
            *zip(*legend, strict=True),
            loc="outside lower center",
            ncols=math.ceil(len(legend) / legend_rows),
            frameon=False,
        )


def _styles(keys: list[Key], columns: Sequence[str]) -> dict[Key, Style]:
    """Gives each method, or each value of the first column, a colour. Other columns set dashes."""
    main = columns.index("method") if "method" in columns else 0
    firsts = list(dict.fromkeys(key[main : main + 1] for key in keys))
    styles: dict[Key, Style] = {}
    for key in keys:
        first = key[main : main + 1]
        look = look_of(str(*first), firsts.index(first))
        alike = sum(style["color"] == look.colour for style in styles.values())
        styles[key] = {
            "color": look.colour,
            "marker": look.marker,
            "linestyle": _DASHES[alike % len(_DASHES)],
            "hatch": look.hatch if columns and not alike else _HATCHES[alike % len(_HATCHES)],
            "markerfacecoloralt": "white",
            "fillstyle": ("full", "left", "top", "right", "bottom")[alike % 5],
        }
    return styles


def _in_look(style: Style, methods: list[Any], index: int, has_series: bool) -> Style:
    look = look_of(methods[index], index)
    return (
        style
        | {"color": look.colour}
        | ({} if has_series else {"marker": look.marker, "hatch": look.hatch})
    )


def _line_style(style: Style) -> Style:
    return {name: value for name, value in style.items() if name != "hatch"}


def _bar_style(style: Style) -> Style:
    return {"facecolor": style["color"], "hatch": style["hatch"], "edgecolor": "white"}


def _draw_bars(axes: Axes, points: dict[float, list[float]], style: Style, width: float) -> None:
    for x, ys in points.items():
        if finite := list(filter(math.isfinite, ys)):
            axes.bar(x, statistics.fmean(finite), width, **_bar_style(style))
        if len(set(finite)) > 1:
            axes.plot([x, x], [min(finite), max(finite)], color="black", marker="_", linewidth=1)
        if len(finite) < len(ys):
            _mark_edge(axes, [x], 1, _line_style(style))


def _mark_edge(axes: Axes, places: list[float], edge: int, style: Style) -> None:
    hollow: Style = {**style, **_NO_LINE, "fillstyle": "none", "clip_on": False}
    axes.plot(places, [edge] * len(places), transform=axes.get_xaxis_transform(), **hollow)


def _draw_points(
    axes: Axes, points: dict[float, list[float]], style: Style, joined: bool, log_y: bool
) -> None:
    finite = {x: [y for y in ys if math.isfinite(y)] or [math.nan] for x, ys in points.items()}
    means = [statistics.fmean(ys) for ys in finite.values()]
    shown = [mean if mean > 0 or not log_y else math.nan for mean in means]
    xs, lows, highs = list(finite), list(map(min, finite.values())), list(map(max, finite.values()))
    if joined:
        axes.plot(xs, shown, markevery=max(1, len(xs) // 12), markersize=5.5, **style)
        axes.fill_between(xs, lows, highs, color=style["color"], alpha=0.2, linewidth=0)
    else:
        axes.plot(xs, shown, markersize=7, **style | _NO_LINE)
    if not joined or len(xs) == 1:
        axes.vlines(xs, lows, highs, color=style["color"])
    edges = {
        1: [x for x, ys in points.items() if not all(map(math.isfinite, ys))],
        0: [x for x, mean in zip(xs, means, strict=True) if log_y and mean <= 0],
    }
    for edge, places in edges.items():
        if places:
            _mark_edge(axes, places, edge, style)


def _mark_x(
    axes: Axes, xs: list[Any], scale: Scale, continuous: bool, log: bool, room: float
) -> None:
    """`room` is about how many characters fit along the axis."""
    axes.set_xlabel(scale.label)
    if not continuous:
        texts = tick_texts(xs)
        crowded = max(map(len, texts)) * len(texts) > room
        slant: Style = {"rotation": 30, "ha": "right"} if crowded else {}
        axes.set_xticks(range(len(xs)), texts, **slant)
        axes.set_xlim(-0.5, len(xs) - 0.5)
        return
    log = log and xs[0] > 0
    if log:
        axes.set_xscale("log")
    places = [x / scale.unit for x in xs]
    texts = tick_texts(places)
    spaced = [math.log(place) for place in places] if log else places
    gap = min(b - a for a, b in pairwise(spaced)) / (spaced[-1] - spaced[0])
    if gap * room > max(map(len, texts)) + 0.5:  # there is room to label the values themselves
        axes.set_xticks(places, texts)
        axes.xaxis.set_minor_locator(NullLocator())
    elif log:
        mark_log_axis(axes.xaxis)
    else:
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=all(isinstance(x, int) for x in xs)))
