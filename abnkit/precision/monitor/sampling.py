"""Measures every op of a replay. Its figures stay on the device until the step's one read."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit.precision._private import next_node_number, node_number, unobserved
from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.replay import ReplayGuard, replaying
from abnkit.precision.trace.findings import dtype_name
from abnkit.precision.trace.scans import can_scan, in_memory_order, spaced_values
from abnkit.precision.trace.signatures import STATISTICS, Signature, tensors_in

Values = NDArray[np.float32]

_PRODUCTS = ("mm", "bmm", "addmm", "convolution")  # which make no mask
_MASK = 0.9  # of the dtype's lowest value, which the scores that are added to it move a little
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, slots=True)
class LayerSample:
    """Of the module's own op that came closest to the limit of its result's dtype."""

    step: int
    module: str
    op: str
    dtype: str
    largest: float
    headroom: float  # the dtype's limit over `largest`
    underflow: float | None = None  # share of the gradient, at the worst op; None without one


class Sampler(ReplayGuard):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {module: name for name, module in model.named_modules()}
        self._results: list[tuple[str, Signature, torch.dtype]] = []
        self._extents: list[Tensor] = []  # two for each result
        self._gradients: list[tuple[str, torch.dtype, Tensor]] = []
        self._owners: dict[int, str] = {}  # by node number
        self._unset: set[int] = set()  # storages from torch.empty
        self._in_forward = False
        self.overflows: set[tuple[str, str]] = set()  # modules and ops, once `samples` has run

    def measure(self, call: ModelCall) -> None:
        with replaying(call, self) as rerun:
            self._in_forward = True
            with tracking_modules():
                rerun.forward()
            self._in_forward = False
            for node in rerun.nodes:
                if (module := self._owners.get(node_number(node))) is not None:
                    node.register_prehook(partial(self._note_gradients, module))
            rerun.backward()

    def note(self, signature: Signature, args: Any, kwargs: Any, returned: Any) -> None:
        if not self._in_forward or (signature.is_view and not signature.allocates):
            return
        if signature.allocates:
            self._unset.add(returned.data_ptr() if can_scan(returned) else 0)
            return
        module = next((self._names[m] for m in running_modules() if m in self._names), None)
        if module is None:
            return
        if torch.is_grad_enabled() or signature.is_abnkit:
            self._owners.setdefault(next_node_number() - 1, module)
        for tensor in self._measured(signature, args, kwargs, returned):
            if tensor.dtype in _FLOATS:
                self._results.append((module, signature, tensor.dtype))
                self._extents += torch.aminmax(in_memory_order(tensor))

    def readings(self) -> list[Tensor]:
        """For `samples`, once they are on the host."""
        return [*self._extents, *(values for _, _, values in self._gradients)]

    def samples(self, step: int, readings: Values) -> dict[str, LayerSample]:
        samples: dict[str, LayerSample] = {}
        start = len(self._extents)
        extents = readings[:start].reshape(-1, 2).tolist()
        for (module, signature, dtype), (low, high) in zip(self._results, extents, strict=True):
            limit = torch.finfo(dtype).max
            if low <= -_MASK * limit and signature.family not in _PRODUCTS:
                low = 0
            largest = max(-low, high, 0.0)
            if not largest < math.inf:
                self.overflows |= {(module, signature.name)} if dtype == torch.float16 else set()
                continue
            headroom = limit / largest if largest else math.inf
            if module not in samples or headroom < samples[module].headroom:
                where = (step, module, signature.name, dtype_name(dtype))
                samples[module] = LayerSample(*where, largest, headroom)
        shares: dict[str, float] = {}
        for module, dtype, values in self._gradients:
            share = underflowing_share(readings[start : (start := start + len(values))], dtype)
            if share is not None:
                shares[module] = max(shares.get(module, 0), share)
        return {name: replace(x, underflow=shares.get(name)) for name, x in samples.items()}

    def _measured(
        self, signature: Signature, args: Any, kwargs: Any, returned: Any
    ) -> Iterator[Tensor]:
        """An op's further results are for backward, and in float32 under any policy."""
        several = returned if type(returned) is tuple else (returned,)
        for _, _, tensor in tensors_in(signature.results[:1], several, {}):
            self._unset.discard(tensor.data_ptr())
            if not signature.is_abnkit or tensor.dim() > 1:
                yield tensor
        for name, _, tensor in tensors_in(signature.written, args, kwargs):
            if signature.is_abnkit:
                wanted = name == "out"
            else:  # an op that writes only a part leaves the rest of `torch.empty` unset
                wanted = signature.is_pointwise or tensor.data_ptr() not in self._unset
            if wanted or name in STATISTICS:
                yield tensor

    def _note_gradients(self, module: str, gradients: Sequence[Tensor | None]) -> None:
        with unobserved():
            for gradient in filter(can_scan, gradients):
                if gradient.dtype in _FLOATS:
                    values = spaced_values(gradient).to(torch.float32, copy=True)
                    self._gradients.append((module, gradient.dtype, values))


def underflowing_share(values: Values, dtype: torch.dtype) -> float | None:
    """Of values under the dtype's least normal number. None if any is not finite.

    Most zeros come from a ReLU or a mask. They count as flushed only if most others are subnormal.
    """
    sizes = np.abs(values)
    if not sizes.max() < math.inf:
        return None
    alive = int(np.count_nonzero(sizes))
    normal = int(np.count_nonzero(sizes >= torch.finfo(dtype).tiny))
    if dtype == torch.float16 and 2 * normal <= alive:
        return 1 - normal / len(sizes)
    return 1 - normal / alive if alive else 0.0
