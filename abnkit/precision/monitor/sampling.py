"""Measures every op of a replay, to show how near each module is to the limits of its dtype."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from abnkit._module_stack import running_modules, tracking_modules
from abnkit.precision._private import next_node_number, node_number, unobserved
from abnkit.precision.monitor.calls import ModelCall
from abnkit.precision.monitor.replay import Replay
from abnkit.precision.stand_ins import overridden
from abnkit.precision.trace.findings import dtype_name
from abnkit.precision.trace.op_call import STATISTICS, Signature, arguments_in, tensors_in
from abnkit.precision.trace.scans import can_scan, extent_of, sample_of

_PRODUCTS = ("mm", "bmm", "addmm", "convolution")  # These ops never make a mask.
_MASK = 0.9  # A mask is near the dtype's lowest value, even after scores are added to it.
_FOUR_BITS = 2.0**-20  # A float16 under this has lost most of its digits.
_MOST_LOGITS = 2**22  # Attention's scores are computed in slices of this size.
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)


@dataclass(slots=True)
class LayerSample:
    """Describes the op of a module that came closest to the limit of its result's dtype."""

    step: int
    module: str
    op: str
    dtype: str
    largest: float
    headroom: float  # It is the dtype's limit divided by `largest`.
    underflow: float | None = None  # This share of the gradient underflows, at the worst op.
    # This is the largest score inside scaled_dot_product_attention.
    attention_logit: float | None = None


@dataclass
class Sample:
    """Collects the figures of one step, from the replays of one or more calls."""

    step: int
    names: dict[nn.Module, str]
    layers: dict[str, LayerSample] = field(default_factory=dict)
    overflows: set[object] = field(default_factory=set)  # These ops gave inf or NaN in float16.
    # This says of each module with float16 gradients whether they are all tiny.
    underflows: dict[str, bool] = field(default_factory=dict)

    def add(self, call: ModelCall) -> None:
        owners: dict[int, str] = {}  # This maps the number of an autograd node to its module.
        with (replay := Replay(call)).prepared():
            with tracking_modules(), overridden([replay], "on_op", partial(self._note_op, owners)):
                replay.forward()
            for node in replay.nodes:
                if (module := owners.get(node_number(node))) in self.layers:
                    node.register_prehook(partial(self._note_gradients, module))
            replay.backward()

    def _note_op(self, owners: Any, op: Signature, args: Any, kwargs: Any, returned: Any) -> None:
        module = next((self.names[m] for m in running_modules() if m in self.names), None)
        if module is None:
            return
        if torch.is_grad_enabled() or op.is_abnkit:
            owners.setdefault(next_node_number() - 1, module)
        # An op's later results are for backward, and so are the vectors of abnkit's kernels.
        for name, _, tensor in op.results_in(returned)[:1] + tensors_in(op.written, args, kwargs):
            is_internal = op.is_abnkit and tensor.dim() < 2 and name not in STATISTICS
            if tensor.dtype in _FLOATS and not is_internal:
                self._note_result(module, op, tensor)
        is_fused = op.family.startswith("scaled_dot_product")
        if (is_fused or op.family == "safe_softmax") and (layer := self.layers.get(module)):
            logit = (_largest_logit(op, args, kwargs) if is_fused else args[0].amax()).item()
            layer.attention_logit = max(logit, layer.attention_logit or logit)

    def _note_result(self, module: str, op: Signature, tensor: Tensor) -> None:
        (low, high), limit = extent_of(tensor), torch.finfo(tensor.dtype).max
        is_mask = low <= -_MASK * limit and op.family not in _PRODUCTS
        if (largest := max(high, 0.0 if is_mask else -low, 0.0)) < math.inf:
            headroom, old = limit / largest if largest else math.inf, self.layers.get(module)
            if old is None or headroom < old.headroom:
                facts = (self.step, module, op.name, dtype_name(tensor.dtype), largest, headroom)
                others = (old.underflow, old.attention_logit) if old else ()
                self.layers[module] = LayerSample(*facts, *others)
        elif tensor.dtype == torch.float16:
            self.overflows.add((module, op.name))

    def _note_gradients(self, module: str, gradients: Sequence[Tensor | None]) -> None:
        for gradient in (x for x in gradients if can_scan(x) and x.dtype in _FLOATS):
            with unobserved():
                layer, sizes = self.layers[module], np.abs(sample_of(gradient))
            if (peak := sizes.max()) < math.inf:
                share = _underflowing_share(sizes, gradient.dtype)
                layer.underflow = max(share, layer.underflow or 0.0)
            # At the first step, a layer that starts at zero makes other gradients exactly zero.
            if gradient.dtype == torch.float16 and (self.step or peak):
                self.underflows[module] = self.underflows.get(module, True) and peak < _FOUR_BITS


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
