"""Holds the report that `trace_precision` gives."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abnkit.precision.autocast_lists import describe_lists
from abnkit.precision.trace.candidates import Candidates
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.ranges import Histograms, LayerRange, scale_limits
from abnkit.precision.trace.reporting import TextReport
from abnkit.reports import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN, _MOST_LISTED = 12, 3
_WORST_FIRST = ("overflows", "underflows", "partly flushed", "fits")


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
        from abnkit.precision.trace.range_plot import plot_ranges

        return plot_ranges(self.layers, self.safe_loss_scales, self.first)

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
            f"Use bfloat16, or {high} and accept the error in the smallest.",
        ]


def _listed(label: str, findings: list[Finding], field: str) -> list[str]:
    notes = [f"{label}: {finding.in_brief()}." for finding in findings[:_MOST_LISTED]]
    more = len(findings) - _MOST_LISTED
    return [*notes, f"{more} more are in .{field}."] if more > 0 else notes
