"""Measures every op of a replay. The figures stay on the device until the replay has ended."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit.precision._private import next_node_number, node_number, unobserved
from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.readings import Reading, Values
from abnkit.precision.monitor.replay import ReplayGuard, replaying
from abnkit.precision.trace.findings import dtype_name
from abnkit.precision.trace.scans import can_scan, in_memory_order, spaced_values
from abnkit.precision.trace.signatures import STATISTICS, Signature, arguments_in, tensors_in

_PRODUCTS = ("mm", "bmm", "addmm", "convolution")  # which make no mask
_MASK = 0.9  # of the dtype's lowest value, which the scores that are added to it move a little
_FOUR_BITS = 2.0**-20  # a float16 under this has lost most of its digits
_MOST_LOGITS = 2**22  # computed at a time
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, slots=True)
class LayerSample:
    """Describes the op of a module that came closest to the limit of its result's dtype."""

    step: int
    module: str
    op: str
    dtype: str
    largest: float
    headroom: float  # the dtype's limit over `largest`
    underflow: float | None = None  # share of the gradient, at the worst op; None without one
    attention_logit: float | None = None  # the largest inside scaled_dot_product_attention


class Sampler(ReplayGuard):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._names = {module: name for name, module in model.named_modules()}
        self._results: list[tuple[str, Signature, torch.dtype]] = []
        self._extents: list[Tensor] = []  # two for each result
        self._gradients: list[tuple[str, torch.dtype, Tensor]] = []
        self._logits: list[tuple[str, Tensor]] = []
        self._totals: list[Tensor] = []  # of the weights' gradients
        self._owners: dict[int, str] = {}  # by node number
        self._unset: set[int] = set()  # storages from torch.empty
        self._in_forward = False
        self.overflows: set[tuple[str, str]] = set()  # modules and ops, once `samples` has run
        self.underflows: dict[str, bool] = {}  # for each module with float16 gradients
        self.gradients_are_finite = True

    def measure(self, call: ModelCall, loss_scale: float = 1.0) -> None:
        with replaying(call, self) as rerun:
            self._in_forward = True
            with tracking_modules():
                rerun.forward()
            self._in_forward = False
            for node in rerun.nodes:
                if (module := self._owners.get(node_number(node))) is not None:
                    node.register_prehook(partial(self._note_gradients, module))
            self._totals += rerun.backward(loss_scale)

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
        if signature.family == "safe_softmax":  # attention that is not fused
            self._logits.append((module, args[0].amax()))
        elif signature.family.startswith("scaled_dot_product") and can_scan(args[0]):
            self._logits.append((module, _largest_logit(signature, args, kwargs)))
        for tensor in self._measured(signature, args, kwargs, returned):
            if tensor.dtype in _FLOATS:
                self._results.append((module, signature, tensor.dtype))
                self._extents += torch.aminmax(in_memory_order(tensor))

    def samples(self, step: int) -> dict[str, LayerSample]:
        gradients = [values for _, _, values in self._gradients]
        logits = [logit for _, logit in self._logits]
        readings = Reading([*self._extents, *gradients, *logits, *self._totals]).values()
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
            part = readings[start : (start := start + len(values))]
            if (share := underflowing_share(part, dtype)) is not None:
                shares[module] = max(shares.get(module, 0), share)
            # At the first step, a layer that starts at zero makes other gradients exactly zero.
            if dtype == torch.float16 and (step or part.any()):
                is_tiny = bool(np.abs(part).max() < _FOUR_BITS)
                self.underflows[module] = self.underflows.get(module, True) and is_tiny
        highest: dict[str, float] = {}
        for (module, _), logit in zip(self._logits, readings[start:].tolist(), strict=False):
            highest[module] = max(highest.get(module, logit), logit)
        self.gradients_are_finite = bool(np.isfinite(readings[start + len(logits) :]).all())
        return {
            name: replace(sample, underflow=shares.get(name), attention_logit=highest.get(name))
            for name, sample in samples.items()
        }

    def _measured(
        self, signature: Signature, args: Any, kwargs: Any, returned: Any
    ) -> Iterator[Tensor]:
        """Yields an op's main result and what it wrote. Its other results are for backward."""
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


def _largest_logit(signature: Signature, args: Any, kwargs: Any) -> Tensor:
    """Computes the scores that a fused attention kernel never writes, a few rows at a time."""
    given = dict(arguments_in(signature.read, args, kwargs))
    query, key = given["query"].float(), given["key"].float()
    key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)  # heads may share their keys
    query = query * (given.get("scale") or query.size(-1) ** -0.5)
    mask = given.get("attn_mask", given.get("attn_bias"))
    rows, largest = max(_MOST_LOGITS // key[..., 0].numel(), 1), []
    for start in range(0, query.size(-2), rows):
        scores = query[..., start : start + rows, :] @ key.mT
        if mask is not None:
            scores += mask.expand(*query.shape[:-1], -1)[..., start : start + rows, :]
        if given.get("is_causal"):
            scores += torch.full_like(scores, -math.inf).triu(start + 1)
        largest.append(scores.amax())
    return torch.stack(largest).amax()


def underflowing_share(values: Values, dtype: torch.dtype) -> float | None:
    """Returns the share under the dtype's least normal number, or None if any is not finite.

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
