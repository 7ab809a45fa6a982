"""Copies a step's numbers to the host without waiting for the rest of a GPU's queue."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from abnkit.precision._private import flattened, norms_of
from abnkit.precision.trace.scans import in_memory_order, local_values

_SMALL = 2**14  # It is quicker to join tensors of up to this size than to reduce each of them.


class Reading:
    """Collects small tensors, and copies them to the host together."""

    def __init__(self) -> None:
        self.waiting: list[Tensor] = []
        self._copies: list[Tensor] = []
        self._copied: Any = None  # On a GPU, this event follows the last copy.

    def start(self) -> None:
        """Starts to copy the waiting tensors."""
        if self.waiting:
            device = next((x.device for x in self.waiting if not x.is_cpu), None)
            flat = flattened([x.to(device, non_blocking=True) for x in self.waiting])
            self._copies.append(flat.to("cpu", non_blocking=flat.is_cuda))
            self.waiting.clear()
            if flat.is_cuda:
                self._copied = torch.cuda.current_stream(device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def is_finite(self) -> bool:
        return all(map(math.isfinite, self.values()))

    def values(self) -> list[float]:
        """Returns all the values. It waits for the copies, and for no later work of the GPU."""
        self.start()
        if self._copied is not None:
            self._copied.synchronize()
        return [value for copy in self._copies for value in copy.tolist()]


def is_capturing(device: torch.device) -> bool:
    """Tells whether a CUDA graph is being captured, during which nothing can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def highest_of(tensor: Tensor) -> Tensor:
    """Returns the maximum, which shows any NaN or inf but not the -inf of masked logits."""
    return in_memory_order(tensor.detach().as_subclass(Tensor)).amax()


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
    return [local_values(gradient) for gradient in gradients if gradient is not None]


@torch.no_grad()
def totals_of(tensors: list[Tensor]) -> list[Tensor]:
    """Returns sums or norms that are finite if all the values are, short of float32's limit."""
    groups, totals = defaultdict(list), []
    for tensor in tensors:
        groups[tensor.device, tensor.dtype, tensor.numel() <= _SMALL].append(tensor)
    for (device, dtype, is_small), group in groups.items():
        if device.type != "cpu":
            totals.append(torch.stack(norms_of(group)))
        else:
            wide = torch.promote_types(dtype, torch.float32)
            totals += [x.sum(dtype=wide).abs() for x in ([flattened(group)] if is_small else group)]
    return totals
