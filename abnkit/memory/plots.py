"""Draws a memory report."""

from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.memory.timeline import Moment
from abnkit.reports import byte_unit, format_bytes
from abnkit.reports.figures import as_text, look_of, new_figure

_INK = "#332288"
_SPANS = {"forward": (0.0, 1.0), "backward": (1.0, 2.0), "optimizer": (2.0, 2.25)}


def memory_figure(
    title: str,
    timeline: Sequence[Moment],
    resident_bytes: int,
    layers: Mapping[str, int],
    ops: Mapping[str, int],
) -> Figure:
    """Draws one report. `resident_bytes` counts the parameters and the optimizer's state."""
    figure = new_figure(9, 6.4)
    grid = figure.add_gridspec(2, 1, height_ratios=(1.15, 1))
    top, bottom = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
    _draw_timeline(top.add_subplot(), timeline, resident_bytes)
    _draw_bars(bottom.add_subplot(1, 2, 1), "Largest layers", layers)
    _draw_bars(bottom.add_subplot(1, 2, 2), "By op", ops)
    figure.suptitle(as_text(title))
    return figure


def timelines_figure(reports: Mapping[str, Any]) -> Figure:
    """Draws the activation memory of several `MemoryReport`s, with their passes lined up."""
    figure = new_figure(8, 3.8)
    axes = figure.add_subplot()
    unit, scale = byte_unit(max(m.activation_bytes for r in reports.values() for m in r.timeline))
    for index, (name, report) in enumerate(reports.items()):
        moments = [moment for moment in report.timeline if moment.phase != "optimizer"]
        times, sizes = _times(moments), [moment.activation_bytes / scale for moment in moments]
        look = look_of(name, index)
        style = {"color": look.colour, "marker": look.marker, "markevery": 0.12, "linewidth": 1.1}
        axes.plot(times, sizes, label=as_text(name), **style)  # type: ignore[arg-type]
    _mark_phases(axes, {"forward", "backward"})
    axes.set(ylabel=f"activation memory ({unit})", ylim=(0, None))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def _times(moments: Sequence[Moment]) -> list[float]:
    times = []
    for phase, group in groupby(moment.phase for moment in moments):
        (start, end), count = _SPANS[phase], len(list(group))
        times += [start + (end - start) * (index + 1) / count for index in range(count)]
    return times


def _mark_phases(axes: Axes, phases: Collection[str]) -> None:
    spans = {phase: span for phase, span in _SPANS.items() if phase in phases}
    for start, _ in list(spans.values())[1:]:
        axes.axvline(start, color="black", linewidth=0.6, linestyle=":")
    axes.set_xticks([sum(span) / 2 for span in spans.values()], list(spans))
    axes.tick_params(axis="x", length=0)
    axes.set(xlabel="allocations, in order", xlim=(0, max(end for _, end in spans.values())))


def _draw_timeline(axes: Axes, moments: Sequence[Moment], resident_bytes: int) -> None:
    bands = {
        "parameters, optimizer state": [resident_bytes] * len(moments),
        "gradients, optimizer's temporaries": [m.gradient_bytes + m.update_bytes for m in moments],
        "activations": [m.activation_bytes for m in moments],
    }
    unit, scale = byte_unit(max(map(sum, zip(*bands.values(), strict=True))))
    sizes = ([size / scale for size in band] for band in bands.values())
    colours = ("#dddddd", "#cc79a7", _INK)
    times = _times(moments)
    axes.stackplot(times, *sizes, labels=list(bands), colors=colours, step="pre")
    _mark_phases(axes, {moment.phase for moment in moments})
    axes.set_ylabel(f"memory in use ({unit})")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper center", bbox_to_anchor=(0.5, -0.2))


def _draw_bars(axes: Axes, title: str, sizes: Mapping[str, int]) -> None:
    unit, scale = byte_unit(max(sizes.values(), default=0))
    bars = axes.barh(range(len(sizes)), [size / scale for size in sizes.values()], color=_INK)
    axes.bar_label(bars, [format_bytes(size) for size in sizes.values()], padding=3, fontsize=8)
    names = (name if len(name) <= 32 else f"…{name[-31:]}" for name in sizes)
    axes.set_yticks(range(len(sizes)), map(as_text, names), fontsize=8)
    axes.set(title=title, xlabel=f"held for backward ({unit})", ylim=(9.6, -0.6))
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)
