"""Holds the report that `monitor_precision` gives."""

import colorsys
import math
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abnkit.precision.monitor.sampling import LayerSample
from abnkit.precision.monitor.trends import LayerRisk, Trends
from abnkit.precision.monitor.updates import STALLS, Stall
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.ranges import FLOAT16_MAX
from abnkit.precision.trace.reporting import TextReport, stacked_panels
from abnkit.reports import Row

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
class MonitorReport(TextReport):
    """This report fills as the run goes on, and holds neither tensors nor the model."""

    trends: Trends
    rank: int | None
    modules: list[str]  # A module's place in this list gives it its colour in the plot.
    steps: int = 0  # The count includes skipped steps.
    scaler_skips: int = 0  # These steps overflowed only because of the loss scale.
    non_finite_steps: int = 0  # These steps were not finite for any other reason.
    findings: list[Finding] = field(default_factory=list)  # Each cause appears once.
    stalls: list[Stall] = field(default_factory=list)  # Each kind appears once.
    bundles: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # They tell of stalls and of failed checks.

    @property
    def first(self) -> Finding | None:
        return next(iter(self.findings), None)

    @property
    def at_risk(self) -> list[LayerRisk]:
        """These layers are close to overflowing. The one that will be first comes first."""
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
                f"scaler skipped {self.scaler_skips:,} only because its scale was too high."
            )
        return [*notes, *(f"Saved {path}" for path in self.bundles), *self.remarks]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import as_text

        history = self.trends.history()
        shares = {kind: x for kind, x in self.trends.shares.items() if any(y for _, y in x)}
        series: dict[tuple[str, str], list[tuple[int, float]]] = {}
        for sample in sorted(history, key=_importance):
            for part, size in ((", logit", sample.attention_logit), ("", sample.largest)):
                if size and size > 0:
                    series.setdefault((sample.module, part), []).append((sample.step, size))
        places = {name: place for place, name in enumerate(self.modules)}
        with stacked_panels(1 + bool(shares)) as panels:
            for rank, ((name, part), points) in enumerate(series.items()):
                style: dict[str, Any] = {"color": "#dddddd", "lw": 0.7, "zorder": 1}
                if rank < _MOST_DRAWN:
                    style = _style(as_text(module_label(name)[-40:]) + part, places.get(name, 0))
                panels[0].plot(*zip(*sorted(points), strict=True), "--" if part else "-", **style)
            for kind, points in shares.items():
                panels[1].plot(*zip(*points, strict=True), **_style(kind, [*STALLS].index(kind)))
                panels[1].set(ylabel="share that is affected", ylim=(0, 1.05))
            for dtype in sorted({sample.dtype for sample in history} & _LIMITS.keys()):
                panels[0].axhline(_LIMITS[dtype][0], c="black", ls="--", label=_LIMITS[dtype][1])
            if self.first is not None:
                panels[0].axvline(self.first.step or 0, c="#d55e00", ls=":", label="first fault")
        panels[0].set(ylabel="largest magnitude", yscale="log")
        panels[-1].set_xlabel("step")
        figure: Figure = panels[0].figure
        return figure


def _style(label: str, place: int) -> dict[str, Any]:
    """Gives each place its own hue. Steps of the golden ratio keep neighbours far apart."""
    colour = colorsys.hls_to_rgb(place * 0.618 % 1, 0.36, 0.85)
    # The space is needed because a legend leaves out a label that starts with an underscore.
    return {"label": f" {label}", "color": colour, "marker": "osD^vPX"[place % 7], "ms": 3}
