"""Brings all that a step has to show to the host, with one wait for the device."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from abnkit.precision._private import flattened, norms_of
from abnkit.precision.monitor.replay import wide_sum
from abnkit.precision.monitor.sampling import Values

_WIDE = (torch.float32, torch.float64)


def read_together(parts: list[list[Tensor]]) -> list[Values]:
    """The values of each part's tensors, in a row, as float32."""
    tensors = [tensor for part in parts for tensor in part]
    if not tensors:
        return [np.empty(0, np.float32) for _ in parts]
    device = next((tensor.device for tensor in tensors if not tensor.is_cpu), tensors[0].device)
    # Copies to a GPU, or between two, do not make the host wait.
    wide = [tensor.to(device, torch.float32, non_blocking=True) for tensor in tensors]
    ends = np.cumsum([sum(tensor.numel() for tensor in part) for part in parts])
    return np.split(flattened(wide).numpy(force=True), ends[:-1])


def gradients_of(optimizer: Optimizer) -> list[Tensor]:
    """Dense, and this rank's own."""
    gradients = []
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            if (gradient := parameter.grad) is None:
                continue
            if type(gradient) is not Tensor:
                gradient = getattr(gradient, "to_local", gradient.detach)()
            gradients.append(gradient.coalesce().values() if gradient.is_sparse else gradient)
    return gradients


def totals_of(gradients: list[Tensor]) -> list[Tensor]:
    """Figures that are finite if all the gradients are, by the quickest way on each device."""
    groups = defaultdict(list)
    for gradient in gradients:
        groups[gradient.device, gradient.dtype].append(gradient)
    totals = []
    for (device, dtype), group in groups.items():
        if device.type != "cpu":
            totals.append(torch.stack(norms_of(group)))
        else:
            totals.append(torch.stack([*map(torch.sum if dtype in _WIDE else wide_sum, group)]))
    return totals
