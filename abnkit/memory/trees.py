"""Finds the tensors in a model's nested arguments and results, and counts bytes and samples."""

from typing import Any

import torch
from torch import Tensor

from abnkit.memory._private import local_shard
from abnkit.precision.trees import tensors_of as tensors_in

__all__ = ["batch_size", "storage_bytes", "storages_in", "tensors_in"]
from collections.abc import Mapping

from torch import nn


def storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    """Returns the storages by their `id`, because those on the meta device have no address."""
    dense = (local_shard(tensor) for tensor in tensors_in(tree) if tensor.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def storage_bytes(tree: Any) -> int:
    return sum(storage.nbytes() for storage in storages_in(tree).values())


def batch_size(model: nn.Module, arguments: Any) -> int | None:
    """Returns the length of the first argument with a dimension, or of its list of samples."""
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
    """Returns whether the items are single samples, like a detector's images, not batches."""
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
