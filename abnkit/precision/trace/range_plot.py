"""Draws each layer's magnitudes against the limits of the formats."""

import math

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.ranges import FLOAT16_MAX, FLOAT16_NORMAL, FLOAT16_ZERO, LayerRange
from abnkit.precision.trace.reporting import label_modules, stacked_panels
from abnkit.reports.figures import look_of

_PANELS = (("activation", "running statistics"), ("gradient", "weight gradient"))
_BFLOAT16 = torch.finfo(torch.bfloat16)


def plot_ranges(
    layers: list[LayerRange], scales: tuple[float, float] | None, first: Finding | None
) -> Figure:
    modules = list(dict.fromkeys(layer.module for layer in layers))
    panels = _PANELS if any(layer.is_gradient for layer in layers) else _PANELS[:1]
    with stacked_panels(len(panels)) as column:
        for index, (axes, quantities) in enumerate(zip(column, panels, strict=True)):
            for side, quantity in enumerate(quantities):
                if shown := [layer for layer in layers if layer.quantity == quantity]:
                    _draw_ranges(axes, shown, modules, side, 2 * index + side)
            _draw_limits(axes)
            axes.set(yscale="log", ylabel="unscaled magnitude" if index else "magnitude")
            if index and scales is not None:
                label = f"overflows at loss scale $2^{{{math.log2(scales[1]):.0f}}}$"
                axes.axhline(FLOAT16_MAX / scales[1], color="#0072b2", ls="-.", label=label)
            if first and first.module in modules and (first.phase == "backward") == bool(index):
                place = modules.index(first.module)
                axes.axvspan(place - 0.5, place + 0.5, color="#f0e442", alpha=0.5, label="fault")
    largest = [layer.module for layer in sorted(layers, key=lambda layer: -layer.largest)]
    label_modules(column[-1], modules, [first.module, *largest] if first else largest)
    column[0].set_title("Lines run from the 1st percentile to the maximum, and mark the median")
    figure: Figure = column[0].figure
    return figure


def _draw_ranges(
    axes: Axes, layers: list[LayerRange], modules: list[str], side: int, series: int
) -> None:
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
