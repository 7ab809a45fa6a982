"""Measures every op of a replay. The figures stay on the device until the replay has ended."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit.precision._private import next_node_number, node_number, unobserved
from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.replay import Replay
from abnkit.precision.trace.findings import dtype_name
from abnkit.precision.trace.scans import can_scan, in_memory_order, spaced_values
from abnkit.precision.trace.signatures import (
    STATISTICS,
    Signature,
    arguments_in,
    signature_of,
    tensors_in,
)

_PRODUCTS = ("mm", "bmm", "addmm", "convolution")  # These ops never make a mask.
_MASK = 0.9  # A mask is near the dtype's lowest value, even after scores are added to it.
_FOUR_BITS = 2.0**-20  # A float16 under this has lost most of its digits.
_MOST_LOGITS = 2**22  # Attention's scores are computed in slices of this size.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(frozen=True, slots=True)
class LayerSample:
    """Describes the op of a module that came closest to the limit of its result's dtype."""

    step: int
    module: str
    op: str
    dtype: str
    largest: float
    headroom: float  # It is the dtype's limit divided by `largest`.
    underflow: float | None = None  # This share of the gradient underflows, at the worst op.
    attention_logit: float | None = None  # It is the largest in scaled_dot_product_attention.


class Sample:
    """Collects the figures of one step, from the replays of one or more calls."""

    def __init__(self, model: nn.Module, step: int) -> None:
        self._step, self._names = step, {module: name for name, module in model.named_modules()}
        self.layers: dict[str, LayerSample] = {}
        self.overflows: set[object] = set()  # These modules and ops gave inf or NaN in float16.
        self.underflows: dict[str, bool] = {}  # It says if all of a module's gradients are tiny.

    def add(self, call: ModelCall) -> None:
        replay = _MeasuredReplay(call, self._names)
        try:
            replay.run()
        finally:  # What a replay measured before it failed is still valid.
            self._read(replay)

    def _read(self, replay: "_MeasuredReplay") -> None:
        layers, step = self.layers, self._step
        for module, signature, lowest, highest in replay.extents:
            low, limit = lowest.item(), torch.finfo(lowest.dtype).max
            is_mask = low <= -_MASK * limit and signature.family not in _PRODUCTS
            if not (largest := max(highest.item(), 0.0 if is_mask else -low, 0.0)) < math.inf:
                if lowest.dtype == torch.float16:
                    self.overflows.add((module, signature.name))
                continue
            headroom = limit / largest if largest else math.inf
            if module not in layers or headroom < layers[module].headroom:
                where = (step, module, signature.name, dtype_name(lowest.dtype))
                layers[module] = LayerSample(*where, largest, headroom)
        for module, values in replay.gradients:
            sizes = np.abs(values.float().numpy(force=True))
            if (peak := sizes.max()) < math.inf and module in layers:
                share = max(_underflowing_share(sizes, values.dtype), layers[module].underflow or 0)
                layers[module] = replace(layers[module], underflow=share)
            # At the first step, a layer that starts at zero makes other gradients exactly zero.
            if values.dtype == torch.float16 and (step or peak):
                was_tiny = self.underflows.get(module, True)
                self.underflows[module] = was_tiny and peak < _FOUR_BITS
        for logit, module in sorted(
            (x.item(), name) for name, x in replay.logits if name in layers
        ):
            layers[module] = replace(layers[module], attention_logit=logit)


class _MeasuredReplay(Replay):
    def __init__(self, call: ModelCall, names: dict[nn.Module, str]) -> None:
        super().__init__(call)
        self._names, self._in_forward = names, True
        self.extents: list[tuple[str, Signature, Tensor, Tensor]] = []
        self.gradients: list[tuple[str, Tensor]] = []
        self.logits: list[tuple[str, Tensor]] = []
        self._owners: dict[int, str] = {}  # This maps the number of an autograd node to its module.
        self._unset: set[int] = set()  # The storages with these ids come from torch.empty.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        returned = super().__torch_dispatch__(op, types, args, kwargs)
        if self._in_forward:
            if (signature := signature_of(op)).allocates and can_scan(returned):
                self._unset.add(id(returned.untyped_storage()))
            elif not signature.is_view:
                self._note_op(signature, args, kwargs or {}, returned)
        return returned

    def run(self) -> None:
        with self.prepared():
            with tracking_modules():
                self.forward()
            self._in_forward = False
            for node in self.nodes:
                if (module := self._owners.get(node_number(node))) is not None:
                    node.register_prehook(partial(self._note_gradients, module))
            self.backward()

    def _note_op(self, signature: Signature, args: Any, kwargs: Any, returned: Any) -> None:
        module = next((self._names[m] for m in running_modules() if m in self._names), None)
        if module is None:
            return
        if torch.is_grad_enabled() or signature.is_abnkit:
            self._owners.setdefault(next_node_number() - 1, module)
        if signature.family == "safe_softmax":  # Attention calls it when it is not fused.
            self.logits.append((module, args[0].amax()))
        elif signature.family.startswith("scaled_dot_product") and can_scan(args[0]):
            self.logits.append((module, _largest_logit(signature, args, kwargs)))
        measured = []
        for _, _, tensor in signature.results_in(returned)[:1]:  # Later results are for backward.
            self._unset.discard(id(tensor.untyped_storage()))
            measured += [tensor] if tensor.dim() > 1 or not signature.is_abnkit else []
        for name, _, tensor in tensors_in(signature.written, args, kwargs):
            # An op that writes only a part of `torch.empty` leaves the rest unset.
            is_set = signature.is_pointwise or id(tensor.untyped_storage()) not in self._unset
            if name in STATISTICS or (name == "out" if signature.is_abnkit else is_set):
                measured.append(tensor)
        for tensor in measured:
            if tensor.dtype in _FLOATS:
                self.extents.append((module, signature, *torch.aminmax(in_memory_order(tensor))))

    def _note_gradients(self, module: str, gradients: Sequence[Tensor | None]) -> None:
        with unobserved():
            for gradient in filter(can_scan, gradients):
                if gradient.dtype in _FLOATS:
                    self.gradients.append((module, spaced_values(gradient).clone()))


def _largest_logit(signature: Signature, args: Any, kwargs: Any) -> Tensor:
    """Computes the scores that a fused attention kernel never writes, a few rows at a time."""
    given = dict(arguments_in(signature.read, args, kwargs))
    query, key = given["query"].float(), given["key"].float()
    key = key.repeat_interleave(query.size(-3) // key.size(-3), -3)  # Heads may share their keys.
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


def _underflowing_share(sizes: Any, dtype: torch.dtype) -> float:
    """Returns the share of the magnitudes that are under the dtype's least normal number.

    Most zeros come from a ReLU or a mask. They count as flushed only if most others are subnormal.
    """
    nonzero = int(np.count_nonzero(sizes))
    normal = int(np.count_nonzero(sizes >= torch.finfo(dtype).tiny))
    if dtype == torch.float16 and 2 * normal <= nonzero:
        return 1 - normal / len(sizes)
    return 1 - normal / nonzero if nonzero else 0.0
