"""The benchmark's figures."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from abnkit.reports import Row
from abnkit.reports.figures import look_of, new_figure

if TYPE_CHECKING:
    from abnkit.lab.bench.layers import Timing

_SERIES = {
    "stock": "BatchNorm + LeakyReLU",
    "compile": "torch.compile",
    "inplace_abn": "inplace_abn",
    "inplace": "InPlaceABN",
    "copy": "one copy",
}


def layer_figure(timings: Sequence["Timing"]) -> Figure:
    layouts = list(dict.fromkeys(timing.layout for timing in timings))
    dtypes = list(dict.fromkeys(timing.dtype for timing in timings))
    figure = new_figure(2.5 + 3.2 * len(dtypes), 1.2 + 2.6 * len(layouts))
    grid = figure.subplots(len(layouts), len(dtypes), sharex=True, sharey=True, squeeze=False)
    lines = {}
    for row, layout in zip(grid, layouts, strict=True):
        for axes, dtype in zip(row, dtypes, strict=True):
            shown = [t for t in timings if (t.layout, t.dtype) == (layout, dtype)]
            names = [f"{t.shape[1]} x {t.shape[2]}²" for t in shown]
            for index, (name, label) in enumerate(_SERIES.items()):
                if all(name in t.seconds for t in shown):
                    look = look_of(name, index)
                    times = [1e9 * t.seconds[name] / math.prod(t.shape) for t in shown]
                    lines[label] = axes.scatter(names, times, color=look.colour, marker=look.marker)
            axes.set(title=f"{layout}, {dtype}", yscale="log")
            axes.tick_params("x", rotation=90)
            axes.grid(axis="y", alpha=0.3)
    figure.supxlabel("ResNet-50's shapes (channels x pixels)")
    figure.supylabel("forward plus backward (ns a value)")
    figure.legend(lines.values(), lines, loc="outside right center")
    return figure


def step_figure(seconds: Mapping[str, Mapping[str, float]], batch: int) -> Figure:
    layouts, looks = list(seconds["stock"]), [look_of(method) for method in seconds]
    figure = new_figure(4.5 * len(layouts))
    for axes, layout in zip(
        figure.subplots(1, len(layouts), sharey=True, squeeze=False)[0], layouts, strict=True
    ):
        bars = axes.bar(
            list(seconds),
            [times[layout] for times in seconds.values()],
            color=[look.colour for look in looks],
            hatch=[look.hatch for look in looks],
        )
        axes.bar_label(bars, fmt="{:.3g}")
        axes.set_title(layout)
        axes.margins(y=0.1)
        axes.tick_params("x", rotation=20)
    figure.supylabel("training step (s)")
    figure.suptitle(f"ResNet-50 with ReLU, float32, batch {batch}")
    return figure


def cost_figure(rows: Sequence[Row]) -> Figure:
    cases = list(dict.fromkeys(row["case"] for row in rows)) or ["nothing was measured"]
    lines = math.ceil(len(cases) / 3)
    columns = math.ceil(len(cases) / lines)
    figure = new_figure(3.4 * columns + 1.8, 0.6 + 3 * lines)
    panels = figure.subplots(lines, columns, sharex=True, sharey=True, squeeze=False).ravel()
    points = {}
    for axes, case in zip(panels, cases, strict=False):
        for row in (row for row in rows if row["case"] == case):
            look, place = look_of(row["method"]), (row["peak_share"], row["wall_share"])
            points[row["method"]] = axes.scatter(*place, 70, color=look.colour, marker=look.marker)
            if row.get("budget") is not None:
                text = str(row["budget"])
                axes.annotate(text, place, (0, 7), textcoords="offset points", ha="center", size=8)
        axes.set_title(case, fontsize="small")
        axes.tick_params(labelbottom=True)
        axes.margins(y=0.15)
        axes.grid(alpha=0.3)
    for spare in panels[len(cases) :]:
        spare.remove()
    panels[0].set_xlim(left=0)
    figure.supxlabel("peak memory (share of stock)")
    figure.supylabel("wall time (share of stock)")
    figure.legend(points.values(), points, loc="outside right center")
    return figure
