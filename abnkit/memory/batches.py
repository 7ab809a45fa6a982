"""How many samples a model's arguments hold."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from abnkit.memory.trees import tensors_in


def batch_size(model: nn.Module, arguments: Any) -> int | None:
    """By the first argument that has a dimension: its length, or that of its list of samples."""
    for argument in arguments.values() if isinstance(arguments, Mapping) else arguments:
        if not (tensors := [tensor for tensor in tensors_in(argument) if tensor.dim()]):
            continue
        if isinstance(argument, list | tuple) and _lists_samples(model, argument):
            return len(argument)
        if isinstance(argument, list | tuple | Mapping):
            return batch_size(model, argument)
        return len(tensors[0])
    return None


def _lists_samples(model: nn.Module, items: list[Any] | tuple[Any, ...]) -> bool:
    """As a detector's images do, unlike a pyramid of feature maps, each of which is a batch."""
    if all(isinstance(item, Mapping) for item in items):
        return True
    if not all(isinstance(item, Tensor) and item.dim() == items[0].dim() > 0 for item in items):
        return False
    if len(set(map(len, items))) > 1:
        return isinstance(items, list)
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.Conv2d | nn.Conv3d):
            return bool(items[0].dim() == len(module.kernel_size) + 1)
    return items[0].dim() == 3 and len(items[0]) == 3 and isinstance(items, list)
