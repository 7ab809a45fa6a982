"""Measures the activations and gradients of a traced step, from which float16 is predicted.

A float32 trace cannot show a cast to float32, as in the norms of T5 and Llama. Nor can it tell
that an infinity would do no harm, as in the tanh of GPT-2's activation. So a module whose results
are too large for float16 is run again in float16, to see whether it really fails.
"""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from abnkit._module_stack import running_modules
from abnkit.precision import _private as private
from abnkit.precision.stand_ins import StandIns, leaving_no_trace, snapshot
from abnkit.precision.trace.op_call import STATISTICS, OpCall, Value
from abnkit.precision.trace.op_location import Locator, nodes_from
from abnkit.precision.trace.scans import Extent, can_scan, extent_of, sample_of
from abnkit.precision.trees import tensors_of

Quantity = Literal["activation", "running statistics", "gradient", "weight gradient"]
Key = tuple[str, Quantity]  # The string is the name of a module.

FLOAT16_MAX = 65504.0
FLOAT16_ZERO = 2.0**-25  # This is half the smallest subnormal number, and it rounds to 0.
FLOAT16_NORMAL = 2.0**-14
_ROUNDS_TO_INF = 65520.0
_NOISE = 2.0**-20  # A gradient this far below its module's largest is a rounding error of 0.
_TOLERATED = 0.01  # Underflow may flush this share of the values, or cause this relative error.

# Bin i holds the magnitudes from _EDGES[i] to twice that, whose float32 exponent bits are i + 1.
_EDGES = 2.0 ** np.arange(-126, 128)
_MIDDLES = _EDGES * math.sqrt(2)
_TOO_LARGE = "too large"  # This names the part of a histogram that float16 cannot hold.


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

        For gradients it is the worst op's error, since each op passes its error to the rest of
        backward.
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
    _histograms: dict[Key, dict[object, _Histogram]] = field(default_factory=dict)
    saw_16_bits: bool = False

    def add(self, key: Key, part: object, tensor: Tensor, extent: Extent, scale: float = 1) -> None:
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
        parts = self._histograms.setdefault(key, {})
        entry = parts.get(part) or parts.setdefault(part, _Histogram())
        entry.largest = max(entry.largest, largest)
        exponents = (sample.view(np.int32) >> 23) & 255
        counts = np.bincount(exponents, minlength=256)[1:255] * (tensor.numel() / sample.size)
        # A sample of a mostly zero tensor may miss its largest value, so that bin counts at least
        # 1.
        top = min(max(math.frexp(largest)[1] + 125, 0), len(counts) - 1)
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


class LayerMeter:
    def __init__(self, locator: Locator) -> None:
        self.histograms, self.loss_scale = Histograms(), 1.0
        self._locator = locator
        self._hooks, self._hooked = ExitStack(), set[int]()
        self._to_check: dict[nn.Module, Any] = {}  # It maps running modules to their arguments.
        # These modules have failed in float16, or they need other ranks.
        self.never_rerun: set[nn.Module] = set()

    def add_results(self, call: OpCall, results: list[Value], extents: list[Extent]) -> None:
        """Adds the results of an op in the forward pass of one of the model's modules."""
        location = call.location
        assert location.module is not None
        in_layer = location.in_abnkit or call.signature.is_abnkit
        for index, ((name, _, tensor), extent) in enumerate(zip(results, extents, strict=True)):
            if location.recomputing or (in_layer and not _is_layers_output(call, tensor)):
                continue
            if name in STATISTICS:
                self.histograms.add((location.module, "running statistics"), None, tensor, extent)
            elif index == 0:  # The other results are for backward, and are always float32.
                part = None
                if tensor.dtype == torch.float32 and FLOAT16_MAX < extent.largest < 3e38:
                    part, module = _TOO_LARGE, running_modules()[0]
                    self._to_check[module] = private.call_in_progress(module)
                self.histograms.add((location.module, "activation"), part, tensor, extent)

    def note_return(self, name: str, module: nn.Module, result: Any, tracing: Any) -> None:
        """Forgets the module's results that were too large, if it works in float16 all the same."""
        if (batch := self._to_check.pop(module, None)) and not self.histograms.saw_16_bits:
            if module not in self.never_rerun and _works_in_half(module, batch, result, tracing):
                self.histograms.discard(name, _TOO_LARGE)
            else:
                self.never_rerun.add(module)

    def follow_loss_scale(self, call: OpCall) -> None:
        """Reads the scale when a `GradScaler` applies it, and resets it at the next forward."""
        if call.location.in_scaler and call.signature.name == "aten.mul":
            if call.args[0].requires_grad:
                self.loss_scale = float(call.args[1]) or 1.0
        elif call.location.module is not None:
            self.loss_scale = 1.0
            self.remove_hooks()

    def watch_gradients_after(self, running: Any) -> None:
        """Hooks the autograd nodes that follow the running one, to measure their gradients.

        Measuring the ops inside a node would be wrong, as some do not grow with the loss scale.
        """
        if private.node_number(running) in self._hooked or hasattr(running, "variable"):
            return
        for node in nodes_from([running]):
            is_leaf = hasattr(node, "variable")  # The nodes of all leaves share one number.
            number = -id(node.variable) if is_leaf else private.node_number(node)
            module, source = self._locator.origin_of(node)[:2]
            is_new = number not in self._hooked and node is not running
            self._hooked.add(number)
            if is_new and module is not None and not _transposes_a_leaf(node):
                key: Key = module, "weight gradient" if is_leaf else "gradient"
                hook = partial(self._add_gradients, key, (node.name(), source))
                self._hooks.enter_context(node.register_prehook(hook))

    def remove_hooks(self) -> None:
        self._hooks.close()
        self._hooked.clear()

    def _add_gradients(self, key: Key, op: object, gradients: Sequence[Tensor | None]) -> None:
        with private.unobserved():
            for gradient in map(Tensor.detach, filter(can_scan, gradients)):
                self.histograms.add(key, op, gradient, extent_of(gradient), self.loss_scale)


def _is_layers_output(call: OpCall, tensor: Tensor) -> bool:
    """Returns whether a tensor is an abnkit layer's output, and not its sums or statistics.

    Those are never 16-bit, so they cannot overflow float16.
    """
    writes = call.signature.family.endswith(("forward", "write", "copy", "scatter"))
    return writes and tensor.dim() > 1 and tensor.itemsize <= max(call.args[0].itemsize, 4)


def _transposes_a_leaf(node: Any) -> bool:
    """Tells whether the node only transposes a weight, whose own node measures that gradient."""
    return node.name() == "TBackward0" and hasattr(node.next_functions[0][0], "variable")


def _works_in_half(module: nn.Module, batch: Any, result: Any, tracing: Callable[..., Any]) -> bool:
    """Tells whether the module's result fits in float16, and a trace in float16 finds no fault."""
    given = [x for x in tensors_of(batch) if x.dtype == torch.float32]
    halves = StandIns(lambda x: x.half() if x.dtype == torch.float32 else x.clone())
    with private.without_modes(), torch.no_grad():
        own = (*tensors_of(result), *module.parameters(), *module.buffers())
        if not given or not all(map(_fits, own)):
            return False
        # An input that is too large is the fault of the module that made it.
        halves.update({id(x): x.clamp(-FLOAT16_MAX, FLOAT16_MAX).half() for x in given})
        try:
            with leaving_no_trace(given[0].device, module, halves), torch.no_grad():
                args, kwargs = snapshot(batch, halves.of)
                with tracing(module) as tracer:
                    module.forward(*args, **kwargs)
        except Exception:  # A module that refuses float16 does not work in it.
            return False
    return tracer.report.first is None


def _fits(tensor: Tensor) -> bool:
    """Tells whether float16 holds the values. A mask of finfo.min would change with the dtype."""
    is_wide = tensor.dtype == torch.float32
    return not is_wide or bool((tensor.half().isfinite() | (tensor < -3e38)).all())
