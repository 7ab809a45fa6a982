"""Finds the tensors in a model's arguments and results, however they are nested."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from abnkit.memory._private import local_shard, tree_leaves


def tensors_in(tree: Any) -> Iterator[Tensor]:
    for leaf in tree_leaves(tree):
        if isinstance(leaf, Tensor):
            yield leaf
        elif isinstance(leaf, Mapping):
            yield from tensors_in(list(leaf.values()))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from tensors_in([getattr(leaf, f.name, None) for f in dataclasses.fields(leaf)])


def storages_in(tree: Any) -> dict[int, torch.UntypedStorage]:
    """By identity rather than address, which also works on the meta device."""
    dense = (local_shard(tensor) for tensor in tensors_in(tree) if tensor.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in dense)}


def storage_bytes(tree: Any) -> int:
    return sum(storage.nbytes() for storage in storages_in(tree).values())
