"""Computes a loss from the output of any model."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from abnkit.lab.common.errors import InputError
from abnkit.memory.trees import tensors_in


def label_loss(labels: Tensor, output: Any) -> Tensor:
    """Adds up each output's cross-entropy over dimension 1, or else its squared error."""
    terms = []
    for out in tensors_in(output):
        if not out.requires_grad:
            continue
        if out.dim() >= 2 and len(out) == len(labels) and out.size(1) > 1:
            targets = (labels % out.size(1)).view(-1, *[1] * (out.dim() - 2))
            terms.append(F.cross_entropy(out, targets.expand(-1, *out.shape[2:])))
        else:
            terms.append(
                (out.to(torch.promote_types(out.dtype, torch.float32)) - 1).square().mean()
            )
    if not terms:
        raise InputError("no output of the model requires a gradient, so it cannot be trained")
    return sum(terms[1:], terms[0])


def random_target_loss(output: Any) -> Tensor:
    """Returns the model's own loss, or else cross-entropy or squared error to random targets."""
    if isinstance(output, Mapping) and isinstance(own := output.get("loss"), Tensor):
        return own.mean()
    generator = torch.Generator().manual_seed(0)  # the same targets at every step
    losses = []
    for tensor in filter(Tensor.is_floating_point, tensors_in(output)):
        tensor = tensor.float()
        if tensor.dim() == 0:
            losses.append(tensor)  # the model has computed its own loss
        elif tensor.dim() == 2 and tensor.size(1) > 1:
            labels = torch.randint(tensor.size(1), (len(tensor),), generator=generator)
            losses.append(F.cross_entropy(tensor, labels.to(tensor.device)))
        else:
            targets = torch.randn(tensor.size(-1), generator=generator)
            losses.append((tensor - targets.to(tensor.device)).square().mean())
    if not losses:
        raise InputError("the model returned no float tensor to compute a loss from")
    return torch.stack(losses).sum()
