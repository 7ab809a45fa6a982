"""Keeps a bounded history of the samples, and tells which layers are about to overflow."""

import math
import statistics
from collections import deque
from dataclasses import asdict, dataclass

from abnkit.precision.monitor.sampling import LayerSample
from abnkit.precision.trace.findings import module_label

Samples = dict[str, LayerSample]  # It holds one step, with the modules' names as keys.

MOST_KEPT = 128
_WINDOW = 5  # The rate of growth is fitted to so many samples.
# A layer is at risk with this much headroom or less, if it will overflow within so many samples.
# Values grow fast early in a healthy run, so a layer far from the limit must be due very soon.
_RISKS = ((4, math.inf), (16, 20), (1024, 3))


@dataclass(frozen=True)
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
    def __init__(self, every: int) -> None:
        self.every = every
        self._recent: deque[Samples] = deque(maxlen=_WINDOW)
        self._spaced: list[Samples] = []
        self._count, self._stride = 0, 1
        self.shares: dict[str, list[tuple[int, float]]] = {}  # Each kind of stall has a series.

    def add_share(self, kind: str, step: int, share: float) -> None:
        points = self.shares.setdefault(kind, [])
        points.append((step, share))
        if len(points) > MOST_KEPT:
            del points[1::2]

    def add(self, samples: Samples) -> None:
        self._recent.append(samples)
        if self._count % self._stride == 0:
            self._spaced.append(samples)
        self._count += 1
        if len(self._spaced) > MOST_KEPT:
            self._spaced, self._stride = self._spaced[::2], 2 * self._stride

    @property
    def latest(self) -> Samples:
        return self._recent[-1] if self._recent else {}

    def history(self) -> list[LayerSample]:
        """Returns samples that are evenly spaced over the run, and the latest ones."""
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
