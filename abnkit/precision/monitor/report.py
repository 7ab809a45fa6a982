"""Holds the report of `monitor_precision`, with a bounded history of its samples."""

import colorsys
import math
import statistics
from collections import deque
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from abnkit.precision.monitor.sampling import LayerSample
from abnkit.precision.monitor.updates import STALLS, Stall
from abnkit.precision.trace.findings import Finding, module_label
from abnkit.precision.trace.forecast import FLOAT16_MAX
from abnkit.precision.trace.report import TextReport, stacked_panels
from abnkit.reports import Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Samples = dict[str, LayerSample]  # It maps each module's name to its sample of one step.

MOST_KEPT = 128
_WINDOW = 5  # The rate of growth is fitted to so many samples.
# A layer is at risk with this much headroom or less, if it will overflow within so many samples.
# Values grow fast early in a healthy run, so a layer far from the limit must be due very soon.
_RISKS = ((4, math.inf), (16, 20), (1024, 3))
_MOST_SHOWN, _MOST_DRAWN, _MOST_LISTED = 8, 6, 3
_LIMITS = {
    "float16": (FLOAT16_MAX, "limit of float16"),
    "bfloat16": (256.0, "bfloat16 skips whole numbers"),
}


@dataclass
class LayerRisk(LayerSample):
    """Describes a layer that is close to overflowing, as of the latest finite sample."""

    steps_left: int | None = None  # It assumes the present growth, and is None without any.

    def __str__(self) -> str:
        text = (
            f"{module_label(self.module)} has reached {self.largest:.4g} in {self.op} at step "
            f"{self.step}, a factor of {self.headroom:.2g} under the limit of {self.dtype}"
        )
        if self.steps_left is None:
            return f"{text}."
        return f"{text}. At its present growth it overflows in about {self.steps_left} steps."


class Trends:
    """Keeps the latest samples, and a bounded number that are evenly spaced over the run."""

    def __init__(self, every: int) -> None:
        self.every, self.latest = every, Samples()
        self._recent: deque[Samples] = deque(maxlen=_WINDOW)
        self._spaced: list[Samples] = []
        self._count, self._stride = 0, 1
        # This maps each kind of stall to its measured shares, each with its step.
        self.shares: dict[str, list[tuple[int, float]]] = {}

    def add_share(self, kind: str, step: int, share: float) -> None:
        points = self.shares.get(kind, [])
        self.shares[kind] = [*points[:: 1 if len(points) < MOST_KEPT else 2], (step, share)]

    def add(self, samples: Samples) -> None:
        self.latest = samples
        self._recent.append(samples)
        if self._count % self._stride == 0:
            self._spaced.append(samples)
        self._count += 1
        if len(self._spaced) > MOST_KEPT:
            self._spaced, self._stride = self._spaced[::2], 2 * self._stride

    def history(self) -> list[LayerSample]:
        kept = {id(samples): samples for samples in (*self._spaced, *self._recent)}
        layers = (layer for samples in kept.values() for layer in samples.values())
        return sorted(layers, key=lambda layer: layer.step)

    def risks(self) -> list[LayerRisk]:
        risks = []
        for now in self.latest.values():
            if now.headroom > _RISKS[-1][0]:
                continue
            left = _steps_left([past[now.module] for past in self._recent if now.module in past])
            if any(now.headroom <= room and left <= n * self.every for room, n in _RISKS):
                steps_left = math.ceil(left) if left < 1e9 else None
                risks.append((left, LayerRisk(**asdict(now), steps_left=steps_left)))
        return [risk for _, risk in sorted(risks, key=lambda pair: (pair[0], pair[1].headroom))]


def _steps_left(samples: list[LayerSample]) -> float:
    """Extrapolates exponential growth to the limit. Far from it, three samples are needed."""
    now = samples[-1]
    samples = [x for x in samples if x.dtype == now.dtype and x.largest > 0]
    if len(samples) < (2 if now.headroom <= _RISKS[1][0] else 3):
        return math.inf
    steps, logarithms = [x.step for x in samples], [math.log(x.largest) for x in samples]
    growth = statistics.linear_regression(steps, logarithms).slope
    return math.log(now.headroom) / growth if growth > 0 else math.inf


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
        """These layers are close to overflowing, and the most urgent one comes first."""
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
        return cast("Figure", panels[0].figure)


def _style(label: str, place: int) -> dict[str, Any]:
    """Gives each place a colour. Hues step by the golden ratio, and near hues differ in shade."""
    colour = colorsys.hls_to_rgb(place * 0.618 % 1, (0.22, 0.38, 0.58)[place % 3], 0.85)
    # The space is needed because a legend leaves out a label that starts with an underscore.
    return {"label": f" {label}", "color": colour, "marker": "osD^vPX"[place % 7], "ms": 4}
