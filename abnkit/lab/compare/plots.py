"""Draws comparisons of the methods."""

import math
from collections.abc import Sequence

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.lab.compare.measurement import Measurement
from abnkit.reports.figures import as_text, look_of, new_figure
from abnkit.reports.report import byte_unit


def comparison_figure(title: str, methods: Sequence[Measurement], peak_column: str) -> Figure:
    """Draws a row of panels for each dtype."""
    dtypes = list(dict.fromkeys(row.dtype for row in methods))
    computed = any(row.gradient_error is not None for row in methods)
    timed = any(row.step_seconds is not None for row in methods)
    figure = new_figure(11, 0.6 + 3.2 * len(dtypes))
    grid = figure.subplots(len(dtypes), 3, squeeze=False)
    unit, scale = byte_unit(max(row.peak_bytes or 0 for row in methods))
    peak = f"peak of activations ({unit})"
    for dtype, panels in zip(dtypes, grid, strict=True):
        rows = [row for row in methods if row.dtype == dtype and row.peak_bytes]
        _bars(panels[0], rows, "held_bytes", f"held for backward ({unit})", scale)
        panels[0].set_title(dtype, loc="left")
        if timed:
            _memory_against_time(panels[1], rows, peak_column, peak, scale)
        else:
            _bars(panels[1], rows, peak_column, peak, scale)
        if computed:
            _errors(panels[2], rows)
        else:
            _bars(panels[2], rows, "largest_batch", "largest batch (samples)", 1)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(as_text(title), size=11)
    return figure


def _bars(axes: Axes, rows: Sequence[Measurement], column: str, label: str, scale: int) -> None:
    for row in rows:
        look, length = look_of(row.method), getattr(row, column) / scale
        bar = axes.barh(row.label, length, color=look.colour, hatch=look.hatch, edgecolor="white")
        axes.bar_label(bar, fmt="{:,.0f}" if length >= 100 else "{:.3g}", padding=3)
    axes.set_xlabel(label)
    axes.margins(x=0.18)
    axes.invert_yaxis()


def _memory_against_time(
    axes: Axes, rows: Sequence[Measurement], column: str, label: str, scale: int
) -> None:
    points = [(r, r.step_seconds, getattr(r, column) / scale) for r in rows if r.step_seconds]
    for index, (row, time, peak) in enumerate(points):
        look = look_of(row.method)
        again = any(other.method == row.method for other, _, _ in points[:index])
        style = {"color": look.colour, "markersize": 9, "fillstyle": "none" if again else "full"}
        axes.plot(time, peak, look.marker, label=row.label, **style)  # type: ignore[arg-type]
    axes.set(xlabel="training step (s)", ylabel=label)
    if points:
        # From zero, so that distances are ratios. That leaves the left free for the legend.
        axes.set_xlim(0, 1.1 * max(time for _, time, _ in points))
        axes.set_ylim(0, 1.1 * max(peak for _, _, peak in points))
        axes.legend(fontsize=9, loc="best", handletextpad=0.1, facecolor="#f4f4f4")


def _errors(axes: Axes, rows: Sequence[Measurement]) -> None:
    for place, row in enumerate(rows):
        look, error = look_of(row.method), row.gradient_error
        if error is not None and 0 < error < math.inf:
            axes.plot(error, place, look.marker, color=look.colour, markersize=9)
            axes.annotate(f"{error:.1e}", (error, place), (8, -4), textcoords="offset points")
            axes.set_xscale("log")
        else:
            text = "not measured" if error is None else str(error)
            axes.text(0.05, place, text, va="center", transform=axes.get_yaxis_transform())
    if axes.get_xscale() == "log":
        axes.set_xlim(axes.dataLim.x0 / 5, axes.dataLim.x1 * 60)
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set(xlabel="gradient error (relative to float64)", ylim=(len(rows) - 0.4, -0.6))
