"""Finds the tensors in a model's arguments and results, however they are nested."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abnkit.memory._private import local_shard
from abnkit.precision.trees import tensors_of


def tensors_in(tree: Any) -> Iterator[Tensor]:
    return iter(tensors_of(tree))


def storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    """By identity rather than address, which also works on the meta device."""
    dense = (local_shard(tensor) for tensor in tensors_in(tree) if tensor.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def storage_bytes(tree: Any) -> int:
    return sum(storage.nbytes() for storage in storages_in(tree).values())
