"""Draws each layer's magnitudes against the limits of the formats."""

import math
from collections.abc import Sequence

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.ranges import FLOAT16_MAX, FLOAT16_NORMAL, FLOAT16_ZERO, LayerRange
from abnkit.reports.figures import as_text, look_of, new_figure

_MOST_LABELS, _MOST_NAMED = 40, 8
_PANELS = (("activation", "running statistics"), ("gradient", "weight gradient"))
_BFLOAT16 = torch.finfo(torch.bfloat16)


def plot_ranges(
    layers: list[LayerRange], scales: tuple[float, float] | None, first: Finding | None
) -> Figure:
    modules = list(dict.fromkeys(layer.module for layer in layers))
    panels = _PANELS if any(layer.is_gradient for layer in layers) else _PANELS[:1]
    figure = new_figure(9.5, 2.2 + 2.5 * len(panels))
    column = figure.subplots(len(panels), sharex=True, squeeze=False)[:, 0]
    for index, (axes, quantities) in enumerate(zip(column, panels, strict=True)):
        for side, quantity in enumerate(quantities):
            shown = [layer for layer in layers if layer.quantity == quantity]
            _draw_ranges(axes, shown, modules, side, 2 * index + side)
        _draw_limits(axes)
        axes.set(yscale="log", ylabel="unscaled magnitude" if index else "magnitude")
        if index and scales is not None:
            label = f"overflows at loss scale $2^{{{math.log2(scales[1]):.0f}}}$"
            axes.axhline(FLOAT16_MAX / scales[1], color="#0072b2", linestyle="-.", label=label)
        if first and first.module in modules and (first.phase == "backward") == bool(index):
            position = modules.index(first.module)
            axes.axvspan(position - 0.5, position + 0.5, color="#f0e442", alpha=0.5, label="fault")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
    largest = [layer.module for layer in sorted(layers, key=lambda layer: -layer.largest)]
    label_modules(column[-1], modules, [first.module, *largest] if first else largest)
    column[0].set_title("From the 1st percentile to the largest value; markers at the median")
    return figure


def label_modules(axes: Axes, modules: list[str], ranked: Sequence[str | None]) -> None:
    """Names every module of a small model, and of a large one the first few of `ranked`."""
    ticks = [*range(len(modules))] if len(modules) <= _MOST_LABELS else []
    for place in (modules.index(name) for name in ranked if name is not None and name in modules):
        has_room = all(abs(place - tick) >= len(modules) / _MOST_LABELS for tick in ticks)
        if has_room and len(ticks) < _MOST_NAMED:
            ticks.append(place)
    names = [as_text(module_label(modules[tick])[-36:]) for tick in ticks]
    axes.set_xticks(ticks, names, rotation=90 * (len(modules) > 4), fontsize=7)
    axes.set_xlabel("module, in the order of the forward pass")


def _draw_ranges(
    axes: Axes, layers: list[LayerRange], modules: list[str], side: int, series: int
) -> None:
    if not layers:
        return
    look = look_of(layers[0].quantity, (3, 0, 4, 1)[series])
    positions = [modules.index(layer.module) + 0.3 * side - 0.15 for layer in layers]
    lows, highs = [layer.quantile(0.01) for layer in layers], [layer.largest for layer in layers]
    axes.vlines(positions, lows, highs, color=look.colour, linewidth=1.2)
    medians = [layer.quantile(0.5) for layer in layers]
    axes.plot(positions, medians, look.marker, color=look.colour, ms=4, label=layers[0].quantity)


def _draw_limits(axes: Axes) -> None:
    low, high = axes.dataLim.intervaly
    limits = [
        (FLOAT16_MAX, "-", "float16 overflows"),
        (FLOAT16_NORMAL, ":", "float16 is subnormal"),
        (FLOAT16_ZERO, "--", "float16 rounds to 0"),
    ]
    # These are 30 decades away, so drawing them always would flatten the rest.
    if high > 1e25:
        limits.append((_BFLOAT16.max, "-", "bfloat16 overflows"))
    if low < 1e-25:
        limits.append((_BFLOAT16.smallest_normal, ":", "bfloat16 is subnormal"))
    for value, style, label in limits:
        colour = "#999999" if label.startswith("b") else "black"
        axes.axhline(value, color=colour, linestyle=style, linewidth=1, label=label)
