"""Brings a step's figures to the host without emptying a GPU's queue of work."""

from collections import defaultdict

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.optim import Optimizer

from abnkit.precision._private import flattened, norms_of
from abnkit.precision.trace.scans import in_memory_order

Values = NDArray[np.float32]

_SMALL = 2**14  # values; it is quicker to join such tensors than to reduce each


class Reading:
    """Starts one copy of some tensors to the host. `values` waits for that copy only."""

    def __init__(self, tensors: list[Tensor]) -> None:
        device = next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        wide = [tensor.to(device, torch.float32, non_blocking=True) for tensor in tensors]
        flat = flattened(wide).detach() if wide else torch.empty(0, device="cpu")
        self._host, self._copied = flat.to("cpu", non_blocking=flat.is_cuda), None
        if flat.is_cuda:
            self._copied = torch.cuda.current_stream(device).record_event()

    @property
    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def values(self) -> Values:
        if self._copied is not None:
            self._copied.synchronize()
        return self._host.numpy(force=True)


def is_capturing(device: torch.device) -> bool:
    """Tells whether a CUDA graph is being captured, during which nothing can be read."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def highest_of(tensor: Tensor) -> Tensor:
    """Returns NaN if any value is NaN. It passes over -inf, with which logits are masked."""
    return in_memory_order(tensor.detach().as_subclass(Tensor)).amax()


def local_values(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and the stored values of a sparse tensor."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "to_local", tensor.detach)()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    gradients = [p.grad for group in optimizer.param_groups for p in group["params"]]
    return [local_values(gradient) for gradient in gradients if gradient is not None]


def totals_of(tensors: list[Tensor]) -> list[Tensor]:
    """Returns sums or norms that are finite if all the values are, short of float32's limit."""
    small, others = [], defaultdict(list)
    for tensor in tensors:
        if tensor.is_cpu and tensor.numel() <= _SMALL and tensor.dtype is tensors[0].dtype:
            small.append(tensor)
        else:
            others[tensor.device, tensor.dtype].append(tensor)
    if small:
        others[small[0].device, small[0].dtype].append(flattened(small))
    totals = []
    for (device, dtype), group in others.items():
        wide = torch.promote_types(dtype, torch.float32)
        totals += (
            [x.sum(dtype=wide).abs() for x in group]
            if device.type == "cpu"
            else [torch.stack(norms_of(group))]
        )
    return totals
