"""Draws the studies' figures. Most are a `Chart`, which is a grid of panels with curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.reports.figures import as_text, look_of, new_figure

_NON_FINITE_HEIGHT = 1.05  # as a share of the axes' height, so just above them
_MOST_MARKERS = 30


class Panel(NamedTuple):
    title: str
    points: Sequence[tuple[str, float, float]]  # the series' name, x and y
    x_label: str
    y_label: str
    tolerance: float | None = None  # makes y an error, on a log scale with this value marked
    # On "index" and "evenly spaced" scales, points are not joined.
    x_scale: Literal["linear", "log", "index", "evenly spaced"] = "linear"
    note: str = ""


@dataclass(frozen=True)
class Chart:
    """A grid of panels, which is drawn by calling it. A series has one colour in all panels."""

    rows: Sequence[Sequence[Panel]]
    share_y: bool | Literal["row", "col"] = "row"

    def __call__(self, title: str) -> Figure:
        width = 4 if len(self.rows[0]) < 3 else 3
        figure, grid = panels(len(self.rows), len(self.rows[0]), (width, 2.6), sharey=self.share_y)
        listed = [panel for row in self.rows for panel in row]
        names = list(dict.fromkeys(name for panel in listed for name, _, _ in panel.points))
        for axes, panel in zip(grid.flat, listed, strict=True):
            _draw_panel(axes, panel, names)
        for axes, row in zip(grid[:, 0], self.rows, strict=True):
            axes.set_ylabel(row[0].y_label)
        add_legend(figure, title)
        return figure


def _draw_panel(axes: Axes, panel: Panel, names: list[str]) -> None:
    values = sorted({x for _, x, _ in panel.points})
    for index, name in enumerate(names):
        if points := sorted((x, y) for series, x, y in panel.points if series == name):
            xs, ys = [x for x, _ in points], [y for _, y in points]
            style: dict[str, Any] = {"linewidth": int(panel.x_scale in ("linear", "log"))}
            if panel.x_scale == "evenly spaced":
                xs = list(map(values.index, xs))
            elif panel.x_scale == "linear" and len(xs) > _MOST_MARKERS:
                # The markers are staggered, so that curves which coincide all show.
                style["markevery"] = slice(index * len(xs) // _MOST_MARKERS, None, len(xs) // 6)
            draw_series(axes, xs, ys, name, index, **style)
    if panel.x_scale == "evenly spaced":
        axes.set_xticks(range(len(values)), [f"{x:,}" for x in values], rotation=45, ha="right")
    elif panel.x_scale == "log":
        axes.set_xscale("log")
    else:
        axes.locator_params(axis="x", integer=True)
    if panel.tolerance is not None:
        axes.set_yscale("log", nonpositive="mask")
        axes.axhline(panel.tolerance, c="black", linestyle="--", linewidth=0.8, label="tolerance")
    set_title(axes, panel.title)
    axes.set_xlabel(panel.x_label)
    axes.text(1, 1, panel.note, transform=axes.transAxes, ha="right", va="top", size="small")


def panels(rows: int, columns: int, size: tuple[float, float], **shared: Any) -> tuple[Figure, Any]:
    """Returns a figure and its grid of axes, each of `size` inches."""
    figure = new_figure(max(7, size[0] * columns + 1), size[1] * rows + 1)
    grid = figure.subplots(rows, columns, squeeze=False, **shared)
    for axes in grid.flat:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, grid


def draw_series(
    axes: Axes, xs: Sequence[float], ys: Sequence[float], method: str, index: int, **style: Any
) -> None:
    """Draws a series, with any inf or NaN in a strip above the axes so that it is not missed."""
    look = look_of(method, index)
    style = {"color": look.colour, "marker": look.marker, "fillstyle": "none", **style}
    axes.plot(xs, [y if math.isfinite(y) else math.nan for y in ys], label=method, **style)
    if lost := [x for x, y in zip(xs, ys, strict=True) if not math.isfinite(y)]:
        style |= {"linestyle": "", "clip_on": False, "transform": axes.get_xaxis_transform()}
        axes.plot(lost, [_NON_FINITE_HEIGHT] * len(lost), **style)
        if not any(text.get_text() == "inf, NaN" for text in axes.texts):
            place: dict[str, Any] = {"transform": axes.transAxes, "ha": "right", "va": "center"}
            axes.text(-0.01, _NON_FINITE_HEIGHT, "inf, NaN", fontsize="small", **place)


def set_title(axes: Axes, title: str) -> None:
    axes.set_title(title, fontsize="medium", pad=18 if axes.texts else 6)  # clear of any strip


def add_legend(figure: Figure, title: str) -> None:
    """Puts one legend under all the axes, and the title over them."""
    entries = {
        label: handle
        for axes in figure.axes
        for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
    }
    figure.legend(
        entries.values(),
        entries,
        loc="outside lower center",
        ncols=min(len(entries), 6),
        frameon=False,
    )
    figure.suptitle(as_text(title))
