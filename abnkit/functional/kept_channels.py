"""How many channels an inverting layer can keep.

That capacity is a tensor's size, so the host has to know it. On a CPU the kernel counts on every
call. On a GPU that would mean a wait on every call, so only the first call waits, and each later
one takes the count of the step before, with slack.
"""

import warnings
from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from abnkit._pickles import pickled_stably
from abnkit.functional.call import LayerCall
from abnkit.functional.naming import describe
from abnkit.ops.backends import backend_for
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.schemas import FEWEST_TO_INVERT, INVERTED, NOT_FINITE
from abnkit.remat.scope import may_be_run_again


def keep_limit_for(dtype: torch.dtype) -> float:
    """The most by which inverting may magnify the output's rounding error; see docs/method.md."""
    # Literals, because torch.compile(dynamic=True) makes symbols of global floats and trips.
    limits = {torch.float16: 24.0, torch.bfloat16: 8.0, torch.float32: 256.0, torch.float64: 4096.0}
    return limits[dtype]


class CapacityForecast:
    """For one kind of call, from the slots of earlier ones on their way to the host."""

    def __init__(self) -> None:
        self._capacity: int | None = None
        self._records: deque[tuple[Tensor, torch.cuda.Event | None]] = deque(maxlen=16)
        # A layer that is called twice in a step must not wait for its own first call.
        self.step_ended = False

    def capacity(self, owner: object) -> int | None:
        """For this call, or None if it has to count and wait."""
        if self._records and (self.step_ended or self._capacity is None):
            needed = [
                _capacity_after(*self._records.popleft(), owner) for _ in range(len(self._records))
            ]
            self._capacity = None if None in needed else max(count or 0 for count in needed)
        self.step_ended = False
        return self._capacity

    def end_step(self, *_: object) -> None:
        self.step_ended = True

    def record(self, slots: Tensor) -> None:
        on_host = slots.to("cpu", non_blocking=True)
        arrived = torch.cuda.current_stream(slots.device).record_event() if slots.is_cuda else None
        self._records.append((on_host, arrived))


def _capacity_after(
    on_host: Tensor, arrived: "torch.cuda.Event | None", owner: object
) -> int | None:
    # Work of an earlier step, so long done. Polling instead would make sizes depend on timing.
    if arrived is not None and not arrived.query():
        arrived.synchronize()
    slots = on_host.tolist()
    if NOT_FINITE in slots:
        return None
    wanted = len(slots) - slots.count(INVERTED)
    if min(slots) < INVERTED:
        warnings.warn(
            f"{describe(owner)} had room to keep {max(*slots, INVERTED) + 1} channels in its last "
            f"step, but {wanted} could not be inverted accurately, so the gradients of the rest "
            "were approximate. It has made room. If this recurs, use ABN for this layer.",
            stacklevel=1,
        )
    return min(len(slots), wanted + wanted // 4 + (len(slots) + 63) // 64)


@pickled_stably
class Capacities(dict[tuple[Any, ...], CapacityForecast]):
    """A layer's forecast for each kind of call. Replicas share it, and copies start afresh."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Capacities, ()


class KeptChannels(NamedTuple):
    limit: float
    capacity: int | None = None
    forecast: CapacityForecast | None = None


# A functional call has no module, so its capacities live as long as one of its per-channel tensors.
_functional_capacities = WeakIdKeyDictionary()


def plan_kept_channels(call: LayerCall) -> KeptChannels | None:
    """None where the capacity cannot be known or changed, and the layer must save its input."""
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
    few_values = x.numel() < FEWEST_TO_INVERT * x.size(1)  # then every channel is kept
    mode = (options.training, options.activation, call.residual is None, few_values)
    forecast = capacities.setdefault((x.device, x.dtype, *mode), CapacityForecast())
    return KeptChannels(limit, forecast.capacity(options.owner), forecast)
