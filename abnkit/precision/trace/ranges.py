"""Collects each layer's magnitudes, and predicts what float16 would make of them."""

import math
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from abnkit.precision.trace.scans import Extent, sample_of

Quantity = Literal["activation", "running statistics", "gradient", "weight gradient"]

FLOAT16_MAX = 65504.0
FLOAT16_ZERO = 2.0**-25  # This is half the smallest subnormal number, and it rounds to 0.
FLOAT16_NORMAL = 2.0**-14
_ROUNDS_TO_INF = 65520.0
_NOISE = 2.0**-20  # A gradient this far below its module's largest is a rounding error of 0.
_TOLERATED = 0.01  # Underflow may flush this share of the values, or cause this relative error.

# Bin i holds the magnitudes from _EDGES[i] to twice that, whose float32 exponent bits are i + 1.
_EDGES = 2.0 ** np.arange(-126, 128)
_MIDDLES = _EDGES * math.sqrt(2)


@dataclass(frozen=True)
class LayerRange:
    """Describes one quantity of one module. Gradients are unscaled. Shares come from a sample."""

    module: str
    quantity: Quantity
    largest: float  # This magnitude is exact.
    _parts: NDArray[np.float64] = field(repr=False, compare=False)  # Each op has a histogram.

    @property
    def is_gradient(self) -> bool:
        return self.quantity.endswith("gradient")

    def quantile(self, share: float) -> float:
        """Returns a quantile of the magnitudes that are not 0, within a factor of 2."""
        total = np.cumsum(self._parts.sum(0))
        return min(float(_MIDDLES[np.searchsorted(total, share * total[-1])]), self.largest)

    def overflows(self, loss_scale: float = 1.0) -> bool:
        return self.largest * self._factor(loss_scale) >= _ROUNDS_TO_INF

    def flushed(self, loss_scale: float = 1.0) -> float:
        """Returns the share of the non-zero values that float16 rounds to 0."""
        lost = _MIDDLES * self._factor(loss_scale) < FLOAT16_ZERO
        return float(self._parts[:, lost].sum() / self._parts.sum())

    def underflow_error(self, loss_scale: float = 1.0) -> float:
        """Returns the relative L2 error from values that are flushed or subnormal in float16.

        For gradients it is that of the worst op, since all that comes after depends on each.
        """
        values = _MIDDLES * self._factor(loss_scale)
        errors = np.where(values < FLOAT16_ZERO, values, FLOAT16_ZERO / math.sqrt(3))
        errors[values >= FLOAT16_NORMAL] = 0
        return math.sqrt(((self._parts @ errors**2) / (self._parts @ values**2)).max())

    def verdict(self, loss_scale: float = 1.0) -> str:
        """Returns "overflows", "underflows", "partly flushed" or "fits", for float16."""
        if self.overflows(loss_scale):
            return "overflows"
        if self.underflow_error(loss_scale) > _TOLERATED:
            return "underflows"
        return "partly flushed" if self.flushed(loss_scale) > _TOLERATED else "fits"

    def _factor(self, loss_scale: float) -> float:
        return loss_scale if self.is_gradient else 1.0


def scale_limits(ranges: list[LayerRange]) -> tuple[float, float] | None:
    """Returns the least power of 2 with no underflow, and the greatest with no overflow."""
    gradients = [layer for layer in ranges if layer.is_gradient]
    if not gradients:
        return None
    high = 2.0 ** math.floor(math.log2(FLOAT16_MAX / max(layer.largest for layer in gradients)))
    low = high * 2.0**-60
    for layer in gradients:
        while layer.underflow_error(low) > _TOLERATED:
            low *= 2
    return low, high


@dataclass
class _Histogram:
    largest: float = 0.0
    counts: NDArray[np.float64] = field(default_factory=lambda: np.zeros(len(_EDGES)))


@dataclass
class Histograms:
    _histograms: dict[tuple[str, Quantity], dict[object, _Histogram]] = field(default_factory=dict)
    saw_16_bits: bool = False

    def add(
        self,
        module: str,
        quantity: Quantity,
        tensor: Tensor,
        extent: Extent,
        scale: float = 1.0,
        part: object = None,
    ) -> None:
        if extent.nan:
            return
        self.saw_16_bits |= tensor.element_size() == 2
        sample = sample_of(tensor)
        largest = extent.largest
        # A mask of inf or finfo.min says nothing of the range, as it changes with the dtype.
        limit = FLOAT16_MAX if tensor.dtype == torch.float16 else 3e38
        if largest == math.inf or extent.low <= -limit:
            sample = sample[np.abs(sample) < limit]
            ends = [abs(end) for end in extent if abs(end) < limit]
            largest = max([float(np.abs(sample).max(initial=0)), *ends])
        if scale != 1:
            with np.errstate(over="ignore", under="ignore"):
                sample, largest = sample / np.float32(scale), largest / scale
        if not largest or not sample.size:
            return
        parts = self._histograms.setdefault((module, quantity), {})
        entry = parts.get(part) or parts.setdefault(part, _Histogram())
        entry.largest = max(entry.largest, largest)
        exponents = (sample.view(np.int32) >> 23) & 255
        counts = np.bincount(exponents, minlength=256)[1:255] * (tensor.numel() / sample.size)
        # The sample of a tensor that is mostly zero may have missed all that matters.
        top = np.clip(np.searchsorted(_EDGES, largest, side="right") - 1, 0, len(counts) - 1)
        counts[top] = max(counts[top], 1)
        entry.counts += counts

    def discard(self, module: str, part: object) -> None:
        parts = self._histograms.get((module, "activation"), {})
        if parts.pop(part, None) and not parts:
            del self._histograms[module, "activation"]

    def ranges(self) -> list[LayerRange]:
        ranges = []
        for (module, quantity), parts in self._histograms.items():
            largest = max(entry.largest for entry in parts.values())
            real = [entry.counts for entry in parts.values() if entry.largest >= _NOISE * largest]
            ranges.append(LayerRange(module, quantity, largest, np.stack(real)))
        return ranges
