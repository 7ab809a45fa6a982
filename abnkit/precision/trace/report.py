"""Holds the report of `trace_precision`, and the parts that the other reports share with it."""

import html
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import torch

from abnkit.precision.autocast_lists import describe_lists
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.forecast import FLOAT16_MAX, Histograms, LayerRange, scale_limits
from abnkit.precision.trace.marks import Candidates
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN, _MOST_LISTED, _MOST_LABELS, _MOST_NAMED = 12, 3, 40, 8
_WORST_FIRST = ("overflows", "underflows", "partly flushed", "fits")
_PANELS = (("activation", "running statistics"), ("gradient", "weight gradient"))
_LIMITS = {
    "float16 overflows": (FLOAT16_MAX, "-"),
    "float16 is subnormal": (torch.finfo(torch.float16).tiny, ":"),
    "float16 rounds to 0": (2.0**-25, "--"),
    "bfloat16 overflows": (torch.finfo(torch.bfloat16).max, "-"),
    "bfloat16 is subnormal": (torch.finfo(torch.bfloat16).tiny, ":"),
}


class TextReport(Report):
    """Shows as plain text in Jupyter too, since findings and cures take several aligned lines."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@contextmanager
def stacked_panels(count: int) -> Iterator[Any]:
    """Yields axes that lie one above the other, and then puts a legend beside each."""
    from abnkit.reports.figures import new_figure

    panels = new_figure(9.5, 2 + 2.3 * count).subplots(count, sharex=True, squeeze=False)[:, 0]
    yield panels
    for axes in panels:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def label_modules(axes: Any, modules: list[str], ranked: Sequence[str | None]) -> None:
    """Names every module of a small model on the x axis, or else the first few of `ranked`."""
    from abnkit.reports.figures import as_text

    ticks = [*range(len(modules))] if len(modules) <= _MOST_LABELS else []
    for place in (modules.index(name) for name in ranked if name is not None and name in modules):
        has_room = all(abs(place - tick) >= len(modules) / _MOST_LABELS for tick in ticks)
        if has_room and len(ticks) < _MOST_NAMED:
            ticks.append(place)
    names = [as_text(module_label(modules[tick])[-36:]) for tick in ticks]
    axes.set_xticks(ticks, names, rotation=90 * (len(modules) > 4), fontsize=7)
    axes.set_xlabel("module, in the order of the forward pass")


@dataclass(frozen=True, repr=False, eq=False)
class PrecisionReport(TextReport):
    """This report fills while the block runs, and holds neither tensors nor the model."""

    _candidates: Candidates
    _histograms: Histograms
    autocast_lists: str  # Autocast followed the op lists of this device, "cpu" or "cuda".

    @property
    def findings(self) -> list[Finding]:
        """These ops corrupted the loss, an output, a statistic or an applied gradient, in order.

        Ops that only passed a fault on are left out.
        """
        return self._candidates.verdicts()[0]

    @property
    def scaler_skips(self) -> list[Finding]:
        """These ops overflowed in scaled gradients, so a loss scaler skips the step."""
        return self._candidates.verdicts()[1]

    @property
    def harmless(self) -> list[Finding]:
        """These ops made an inf or NaN that was thrown away, or that ended as in float64."""
        return self._candidates.verdicts()[2]

    @property
    def first(self) -> Finding | None:
        return next(iter(self.findings), None)

    @property
    def layers(self) -> list[LayerRange]:
        """These give the magnitudes of each module's activations and gradients, in run order."""
        return self._histograms.ranges()

    @property
    def safe_loss_scales(self) -> tuple[float, float] | None:
        """The traced gradients fit in float16 at the loss scales between these powers of 2.

        It is None if no scale is safe, or if the trace was not a faultless float32 backward.
        """
        limits = scale_limits(self.layers) if self.predicts else None
        return limits if limits and limits[0] <= limits[1] else None

    def title(self) -> str:
        if self.first is not None:
            return f"First fault: {self.first}"
        if self.harmless or self.scaler_skips:
            return "No op corrupted the loss, an output, a statistic or an applied gradient."
        return "No op made a non-finite value or refused a dtype."

    def rows(self) -> list[Row]:
        return [
            {
                "module": module_label(layer.module),
                "quantity": layer.quantity,
                "largest": layer.largest,
                "median": layer.quantile(0.5),
                "flushed": layer.flushed(),
                "float16": layer.verdict(),
            }
            for layer in self.layers
        ]

    def shown_rows(self) -> list[Row]:
        """Returns the layers that float16 would harm, the worst first."""
        rows = self._rows_at_risk()[:_MOST_SHOWN]
        return [{**row, "flushed": f"{row['flushed']:.0%}"} for row in rows]

    def notes(self) -> list[str]:
        notes = [
            *_listed("Later", self.findings[1:], "findings"),
            *_listed("Left to the loss scaler", self.scaler_skips, "scaler_skips"),
            *_listed("Harmless", self.harmless, "harmless"),
        ]
        if self._histograms.saw_16_bits or self.first:
            notes.append(describe_lists(self.autocast_lists))
        if self._candidates.unexplained:
            notes.append(
                f"A NaN came from outside the trace, and was first read by "
                f"{self._candidates.unexplained}. Check the data and the weights."
            )
        if not self.layers:
            return [*notes, *["No op of the model was measured."] * (self.first is None)]
        return notes + (self._forecast() if self.predicts else [])

    def plot(self) -> "Figure":
        layers, scales, first = self.layers, self.safe_loss_scales, self.first
        modules = list(dict.fromkeys(layer.module for layer in layers))
        panels = _PANELS if any(layer.is_gradient for layer in layers) else _PANELS[:1]
        with stacked_panels(len(panels)) as column:
            for index, (axes, quantities) in enumerate(zip(column, panels, strict=True)):
                for side, quantity in enumerate(quantities):
                    if shown := [layer for layer in layers if layer.quantity == quantity]:
                        _draw_ranges(axes, shown, modules, 2 * index + side)
                _draw_limits(axes)
                axes.set(yscale="log", ylabel="unscaled magnitude" if index else "magnitude")
                if index and scales is not None:
                    label = f"overflows at loss scale $2^{{{math.log2(scales[1]):.0f}}}$"
                    axes.axhline(FLOAT16_MAX / scales[1], color="#0072b2", ls="-.", label=label)
                if first and first.module in modules and (first.phase == "backward") == bool(index):
                    x = modules.index(first.module)
                    axes.axvspan(x - 0.5, x + 0.5, color="#f0e442", alpha=0.5, label="fault")
        largest = [layer.module for layer in sorted(layers, key=lambda layer: -layer.largest)]
        label_modules(column[-1], modules, [first.module, *largest] if first else largest)
        column[0].set_title("Lines run from the 1st percentile to the maximum, and mark the median")
        return cast("Figure", column[0].figure)

    @property
    def predicts(self) -> bool:
        """A trace can predict float16 only if it has seen no fault and no 16-bit tensor."""
        return not (self._histograms.saw_16_bits or self.first or self._candidates.unexplained)

    def _rows_at_risk(self) -> list[Row]:
        rows = [row for row in self.rows() if row["float16"] != "fits"] if self.predicts else []
        return sorted(rows, key=lambda row: _WORST_FIRST.index(row["float16"]))

    def _forecast(self) -> list[str]:
        layers, hidden = self.layers, len(self._rows_at_risk()) - _MOST_SHOWN
        notes = [f"{hidden} more are in .rows()."] if hidden > 0 else []
        over = [layer for layer in layers if not layer.is_gradient and layer.overflows()]
        if over:
            notes.append(
                f"In a float16 model, forward would first overflow in the {over[0].quantity} of "
                f"{module_label(over[0].module)}, at {over[0].largest:.3g}.\n"
                "No loss scale helps there: keep that module in float32, or use bfloat16."
            )
        else:
            notes.append("In float16 no activation would overflow.")
        if (limits := scale_limits(layers)) is None:
            return [*notes, "Run backward inside the block to learn the safe loss scales."]
        low, high = (f"2^{math.log2(limit):.0f}" for limit in limits)
        if limits[0] <= limits[1]:
            return [*notes, f"Loss scales from {low} to {high} are safe for these gradients."]
        return [
            *notes,
            f"No loss scale is safe: gradients overflow above {high} and underflow below {low}. "
            f"Use bfloat16, or {high} and accept the error in the smallest gradients.",
        ]


def _listed(label: str, findings: list[Finding], field: str) -> list[str]:
    notes = [f"{label}: {finding.in_brief()}." for finding in findings[:_MOST_LISTED]]
    more = len(findings) - _MOST_LISTED
    return [*notes, f"{more} more are in .{field}."] if more > 0 else notes


def _draw_ranges(axes: Any, layers: list[LayerRange], modules: list[str], series: int) -> None:
    from abnkit.reports.figures import look_of

    look = look_of(layers[0].quantity, (3, 0, 4, 1)[series])
    positions = [modules.index(layer.module) + 0.3 * (series % 2) - 0.15 for layer in layers]
    lows, highs = [layer.quantile(0.01) for layer in layers], [layer.largest for layer in layers]
    axes.vlines(positions, lows, highs, color=look.colour, linewidth=1.2)
    medians = [layer.quantile(0.5) for layer in layers]
    axes.plot(positions, medians, look.marker, color=look.colour, ms=4, label=layers[0].quantity)


def _draw_limits(axes: Any) -> None:
    low, high = axes.dataLim.intervaly
    for label, (value, style) in _LIMITS.items():
        # The limits of bfloat16 are 30 decades away, so drawing them always would flatten the rest.
        if label.startswith("float16") or low * 1e-13 < value < high * 1e13:
            colour = "black" if label.startswith("float16") else "#999999"
            axes.axhline(value, color=colour, linestyle=style, linewidth=1, label=label)
