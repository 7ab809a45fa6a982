"""The report of `monitor_precision`."""

import html
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abnkit.precision.monitor.sampling import LayerSample
from abnkit.precision.monitor.trends import LayerRisk, Trends
from abnkit.precision.monitor.updates import Stall
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.ranges import FLOAT16_MAX
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN, _MOST_DRAWN, _MOST_LISTED = 8, 6, 3
_LIMITS = {
    "float16": (FLOAT16_MAX, "limit of float16"),
    "bfloat16": (256.0, "bfloat16 skips whole numbers"),
}


def _importance(sample: LayerSample) -> tuple[bool, float]:
    """Puts float16 results first, since only they are near a limit, and then the largest."""
    return sample.dtype != "float16", -max(sample.largest, sample.attention_logit or 0)


@dataclass(repr=False, eq=False)
class MonitorReport(Report):
    """This report fills as the run goes on, and holds neither tensors nor the model."""

    trends: Trends
    rank: int | None
    steps: int = 0  # attempted so far
    scaler_skips: int = 0  # steps that overflowed only through the loss scale
    non_finite_steps: int = 0  # the others
    findings: list[Finding] = field(default_factory=list)  # each cause once, with its first step
    stalls: list[Stall] = field(default_factory=list)  # each kind once
    bundles: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # the stalls, and what it could not check

    @property
    def first(self) -> Finding | None:
        return next(iter(self.findings), None)

    @property
    def at_risk(self) -> list[LayerRisk]:
        """The layers that are close to overflowing, the soonest first."""
        return self.trends.risks()

    def title(self) -> str:
        if self.first is not None:
            return f"First fault: {self.first}"
        steps = f"{self.steps:,} steps"
        if self.non_finite_steps:
            return f"Values were not finite, but no op of this process was at fault in {steps}."
        if self.stalls:
            return f"The run stalls within {steps}: {', '.join(x.kind for x in self.stalls)}."
        if self.at_risk:
            return f"A layer is close to overflowing after {steps}."
        return f"Not all of {steps} could be checked." if self.remarks else f"No fault in {steps}."

    def rows(self) -> list[Row]:
        """Returns a row for each layer at each sampled step. A long run keeps only some steps."""
        return [asdict(sample) for sample in self.trends.history()]

    def shown_rows(self) -> list[Row]:
        """Returns the latest sample's largest values, with what limits them in their dtype.

        Float16 runs out of range. Bfloat16 has float32's range, but its values lie far apart.
        """
        rows = []
        for sample in sorted(self.trends.latest.values(), key=_importance)[:_MOST_SHOWN]:
            row = asdict(sample) | {"module": module_label(sample.module)}
            if sample.dtype != "float16":
                row["headroom"] = row["underflow"] = None
            if sample.dtype == "bfloat16" and sample.largest:
                row["spacing"] = 2.0 ** (math.floor(math.log2(sample.largest)) - 7)
            rows.append({key: value for key, value in row.items() if value is not None})
        return rows

    def notes(self) -> list[str]:
        later = self.findings[1 : 1 + _MOST_LISTED]
        notes = [f"At risk: {risk}" for risk in self.at_risk[:_MOST_LISTED]]
        notes += [f"Later, at step {finding.step}: {finding.in_brief()}." for finding in later]
        if self.non_finite_steps or self.scaler_skips:
            notes.append(
                f"Of {self.steps:,} steps, {self.non_finite_steps:,} went non-finite, and the loss "
                f"scaler skipped {self.scaler_skips:,} as a matter of routine."
            )
        return [*notes, *(f"Saved {path}" for path in self.bundles), *self.remarks]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import as_text, look_of, new_figure

        history = self.trends.history()
        shares = {kind: x for kind, x in self.trends.shares.items() if any(y for _, y in x)}
        figure = new_figure(8.5, 6 if shares else 4)
        column = figure.subplots(1 + bool(shares), sharex=True, squeeze=False)[:, 0]
        series: dict[str, list[tuple[int, float]]] = {}
        for sample in sorted(history, key=_importance):
            name = as_text(module_label(sample.module)[-40:])
            for label, size in ((f"{name}, logit", sample.attention_logit), (name, sample.largest)):
                if size and size > 0:
                    series.setdefault(label, []).append((sample.step, size))
        for axes, curves in zip(column, (series, shares), strict=False):
            for index, (name, points) in enumerate(curves.items()):
                # A legend leaves out a label that starts with an underscore.
                look = look_of("", index)
                style: dict[str, Any] = {
                    "color": look.colour,
                    "marker": look.marker,
                    "ms": 3,
                    "label": f" {name}",
                }
                if index >= _MOST_DRAWN:
                    style = {"color": "#dddddd", "lw": 0.7, "zorder": 1}
                axes.plot(*zip(*sorted(points), strict=True), **style)
        for dtype in sorted({sample.dtype for sample in history} & _LIMITS.keys()):
            column[0].axhline(_LIMITS[dtype][0], color="black", ls="--", label=_LIMITS[dtype][1])
        if self.first is not None:
            column[0].axvline(self.first.step or 0, color="#d55e00", ls=":", label="first fault")
        column[0].set(ylabel="largest magnitude", yscale="log")
        if shares:
            column[1].set(ylabel="share that is affected", ylim=(0, 1.05))
        column[-1].set_xlabel("step")
        for axes in column:
            if axes.get_legend_handles_labels()[0]:
                axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
        return figure

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
