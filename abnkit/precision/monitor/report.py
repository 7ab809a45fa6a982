"""The report of `monitor_precision`."""

import html
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from abnkit.precision.monitor.trends import LayerRisk, Trends
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.ranges import FLOAT16_MAX
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_SHOWN, _MOST_DRAWN, _MOST_LISTED = 8, 6, 3


@dataclass(repr=False, eq=False)
class MonitorReport(Report):
    """It fills as the run goes on, and holds neither tensors nor the model."""

    _trends: Trends
    rank: int | None
    steps: int = 0  # attempted so far
    scaler_skips: int = 0  # steps that overflowed only through the loss scale
    non_finite_steps: int = 0  # the others
    findings: list[Finding] = field(default_factory=list)  # each cause once, with its first step
    bundles: list[Path] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)  # on what the monitor could not do

    @property
    def first(self) -> Finding | None:
        return next(iter(self.findings), None)

    @property
    def at_risk(self) -> list[LayerRisk]:
        """The layers that are close to overflowing, the soonest first."""
        return self._trends.risks()

    def title(self) -> str:
        if self.first is not None:
            return f"First fault: {self.first}"
        if self.non_finite_steps:
            return f"No op of this process was found at fault in {self.steps:,} steps."
        return f"No fault in {self.steps:,} steps."

    def rows(self) -> list[Row]:
        """Each layer at each sampled step. A long run's are thinned."""
        return [asdict(sample) for sample in self._trends.history()]

    def shown_rows(self) -> list[Row]:
        """The layers with the least headroom, at the latest sample."""
        samples = sorted(self._trends.latest.values(), key=lambda sample: sample.headroom)
        return [
            asdict(sample) | {"module": module_label(sample.module)}
            for sample in samples[:_MOST_SHOWN]
        ]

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

        history, figure = self._trends.history(), new_figure(8.5, 4)
        axes = figure.subplots()
        series: dict[str, list[tuple[int, float]]] = {}
        for sample in history:
            if sample.largest > 0:
                series.setdefault(sample.module, []).append((sample.step, sample.largest))
        tightest = dict.fromkeys(x.module for x in sorted(history, key=lambda x: x.headroom))
        for index, module in enumerate(module for module in tightest if module in series):
            steps, sizes = zip(*series[module], strict=True)
            if index >= _MOST_DRAWN:
                axes.plot(steps, sizes, color="#dddddd", lw=0.7, zorder=1)
                continue
            look, name = look_of("", index), as_text(module_label(module)[-40:])
            # A legend leaves out a label that starts with an underscore.
            axes.plot(steps, sizes, color=look.colour, marker=look.marker, ms=3, label=f" {name}")
        axes.axhline(FLOAT16_MAX, color="black", ls="--", lw=1, label="limit of float16")
        if self.first is not None:
            axes.axvline(self.first.step or 0, color="#d55e00", ls=":", label="first fault")
        axes.set(xlabel="step", ylabel="largest magnitude", yscale="log")
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)
        return figure

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"
