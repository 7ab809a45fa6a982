"""Predicts for how many channels an in-place layer must save its input, without waiting for a GPU.

Those are the kept channels, whose output cannot be inverted accurately (see docs/method.md). The
room for them, the capacity, is a tensor's size, so the host has to know it. On a CPU the kernel
counts them in every call. On a GPU that would mean a wait in every layer, so only a layer's first
call counts. Later calls start from the previous step's count, and add room for each channel whose
weight or bias has changed much. If the data needs still more room, that call's backward raises.

A caller passes the `limit` and `capacity` of `plan_kept_channels` to the forward op. If there is a
`forecast`, it calls `forecast.record(slots)` at once, and `forecast.end_step` before backward.
"""

import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from abnkit._pickles import pickled_stably
from abnkit.functional.call import LayerCall
from abnkit.functional.naming import WeakOwner, describe
from abnkit.ops.backends import backend_for
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.schemas import CONSTANT, FEWEST_TO_INVERT, INVERTED, NOT_FINITE, OVER_CAPACITY
from abnkit.remat.scope import may_be_run_again

# If a channel's weight and bias together change by less than this share of the weight, the error
# of inverting it grows by less than GAIN_MARGIN.
_SMALL_CHANGE = 1 / 16


def keep_limit_for(dtype: torch.dtype) -> float:
    """Returns the most by which inverting may magnify rounding errors. See docs/method.md."""
    # These are literals, because torch.compile(dynamic=True) fails on floats that are global.
    limits = {torch.float16: 24.0, torch.bfloat16: 8.0, torch.float32: 256.0, torch.float64: 4096.0}
    return limits[dtype]


class _HostCopy:
    """Copies a tensor to the host, and waits for the GPU only when the copy is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._copy = tensor.to("cpu", non_blocking=True)
        stream = torch.cuda.current_stream(tensor.device) if tensor.is_cuda else None
        self._arrived = None if stream is None else stream.record_event()

    def read(self) -> Tensor:
        # Going on without a copy that is late would make sizes depend on timing.
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._copy


class _Slots(_HostCopy):
    _counts: tuple[int | None, bool] | None = None

    def counts(self) -> tuple[int | None, bool]:
        """Returns how many channels needed room (None after inf or NaN), and if any lacked it."""
        if self._counts is None:
            slots = self.read().tolist()
            wanted = len(slots) - slots.count(INVERTED) - slots.count(CONSTANT)
            self._counts = (
                (None, False) if NOT_FINITE in slots else (wanted, OVER_CAPACITY in slots)
            )
        return self._counts


class Forecast:
    """Checks in backward that one call had enough room. The call's autograd node holds it."""

    _slots: _Slots

    def __init__(self, history: "_History", owner: object) -> None:
        self._history, self._owner = history, WeakOwner(owner)

    def record(self, slots: Tensor) -> None:
        self._slots = _Slots(slots)
        self._history.records.append(self._slots)

    def end_step(self, grads: Sequence[Tensor | None]) -> None:
        """Raises if backward would be inaccurate. It has the signature of a node's pre-hook."""
        self._history.step_ended = self._history.watch.is_stale = True
        wanted, is_inaccurate = self._slots.counts()
        # An overflow elsewhere in the step is for the loss scaler to deal with.
        if is_inaccurate and all(grad is None or grad.isfinite().all() for grad in grads):
            owner = self._owner.get()
            raise RuntimeError(
                f"{describe(owner)} has to keep the input of {wanted} channels of this batch, "
                "far more than in its previous step, and had no room for them. Its gradients "
                "would be inaccurate. It has made room: zero the gradients and run the step again. "
                "If this recurs, use ABN under abnkit.recompute() for this layer."
            )


class _History:
    """Predicts the capacity for one kind of call of one layer, from the slots of earlier calls."""

    def __init__(self, device: torch.device, channels: int) -> None:
        self.watch, self.device, self.channels = _watches[device], device, channels
        self.records: deque[_Slots] = deque(maxlen=16)
        self.step_ended = False
        self.changed = 0  # the number of channels whose `new_values` are far from `used_values`
        self.used_values: Tensor | None = None  # (2, C): the weight and bias of the last step
        self.new_values: Tensor | None = None
        self._capacity: int | None = None
        self._parameters: list[weakref.ref[Tensor]] = []
        self._latest: weakref.ref[Forecast] | None = None

    def plan(self, call: LayerCall) -> tuple[int | None, Forecast]:
        """Returns the capacity, which is None if this call has to count, and its `Forecast`."""
        # Without a backward, a step ends when its graph is freed.
        is_dropped = not self.step_ended and self._latest is not None and self._latest() is None
        if call.weight is not (self._parameters[0]() if self._parameters else None):
            self._follow(call.weight, call.bias)
        # A layer that is called twice in a step must not wait for its own first call.
        if self.records and (self.step_ended or is_dropped or self._capacity is None):
            if self.watch.is_stale or (is_dropped and self.new_values is None):
                self.watch.compare()
            self._capacity = self._next_capacity()
        self.step_ended = False
        forecast = Forecast(self, call.options.owner)
        self._latest = weakref.ref(forecast)
        return self._capacity, forecast

    def readable_parameters(self) -> list[Tensor] | None:
        """Returns the weight and bias, unless they were freed (as by FSDP), moved or resized."""
        found = [reference() for reference in self._parameters]
        readable = [
            tensor
            for tensor in found
            if tensor is not None
            and (tensor.device, tensor.shape) == (self.device, (self.channels,))
            and tensor.untyped_storage().nbytes() > 0
        ]
        return readable if len(readable) == 2 else None

    def _follow(self, weight: Tensor | None, bias: Tensor | None) -> None:
        """Starts a new history for a new weight, if that is an `nn.Parameter`.

        Any other tensor lasts only one step, so it is not followed.
        """
        if type(weight) is not nn.Parameter:
            return
        pair = weight, bias if type(bias) is nn.Parameter else weight
        self._parameters = [weakref.ref(tensor) for tensor in pair]
        self.used_values = _HostCopy(_stacked([pair])).read()
        self.new_values, self.changed, self._capacity = None, 0, None
        self.records.clear()
        self.watch.histories.add(self)

    def _next_capacity(self) -> int | None:
        counts = [self.records.popleft().counts()[0] for _ in range(len(self.records))]
        changed, self.changed = self.changed, 0
        if self.new_values is not None:
            self.used_values, self.new_values = self.new_values, None
        if None in counts:
            return None
        wanted = max(count or 0 for count in counts)
        return min(self.channels, wanted + wanted // 4 + (self.channels + 63) // 64 + changed)


class _ParameterWatch:
    """Finds the changed channels of all the layers on a device, with one wait in each step.

    It compares values, since version counters miss `.data` and fused optimizers.
    """

    def __init__(self) -> None:
        self.histories: weakref.WeakSet[_History] = weakref.WeakSet()
        self.is_stale = False  # whether a backward has run since the last comparison

    def compare(self) -> None:
        self.is_stale = False
        pairs = {h: pair for h in self.histories if (pair := h.readable_parameters()) is not None}
        if not pairs:
            return
        new = _HostCopy(_stacked([*pairs.values()])).read()
        old = torch.cat([history.used_values for history in pairs], 1)  # type: ignore[misc]
        is_close = (new - old).abs().sum(0) <= _SMALL_CHANGE * old[0].abs()
        sizes = [history.channels for history in pairs]
        totals = (~is_close).cumsum(0)[[end - 1 for end in accumulate(sizes)]].tolist()
        parts = zip(pairs, new.split(sizes, 1), [0, *totals], totals, strict=False)
        for history, values, before, after in parts:
            history.new_values, history.changed = values, after - before


@torch.no_grad()
def _stacked(pairs: Sequence[Sequence[Tensor]]) -> Tensor:
    """Returns float32 (2, all channels), with the layers' weights above their biases."""
    tensors = [pair[row] for row in (0, 1) for pair in pairs]
    return torch.cat(tensors).float().view(2, -1)


_watches: defaultdict[torch.device, _ParameterWatch] = defaultdict(_ParameterWatch)
_lock = threading.Lock()  # replicas plan their calls on several threads


@pickled_stably
class Capacities(dict[tuple[Any, ...], _History]):
    """Holds a layer's history for each kind of call. Replicas share it, and copies start afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Capacities, ()


class KeptChannels(NamedTuple):
    limit: float
    capacity: int | None = None
    forecast: Forecast | None = None


# A functional call has no module, so its capacities live as long as one of its per-channel tensors.
_functional_capacities = WeakIdKeyDictionary()


def plan_kept_channels(call: LayerCall) -> KeptChannels | None:
    """Returns None if the capacity cannot be known or changed. Then the layer saves its input."""
    x, options = call.x, call.options
    limit = keep_limit_for(x.dtype)
    if not is_concrete(x):
        return KeptChannels(limit) if x.is_cpu or x.is_meta else None
    if x.is_meta or not backend_for(x.device).asynchronous:
        return KeptChannels(limit)
    if may_be_run_again() or (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    anchor = call.weight if call.running.mean is None else call.running.mean
    capacities = getattr(options.owner, "_capacities", None)
    if capacities is None and anchor is not None:
        capacities = _functional_capacities.setdefault(anchor, Capacities())
    if capacities is None or x.numel() == 0:
        return KeptChannels(limit)
    channels = x.size(1)
    if options.training and x.numel() < FEWEST_TO_INVERT * channels:
        return KeptChannels(limit, channels)
    mode = (options.training, options.activation, call.residual is None)
    key = (x.device, x.dtype, channels, *mode)
    with _lock:
        if key not in capacities:
            capacities[key] = _History(x.device, channels)
        return KeptChannels(limit, *capacities[key].plan(call))
