"""Splits and joins the tensors in nested arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def scatter(batch: Any, devices: Sequence[torch.device], dim: int) -> list[Any]:
    """Splits a batch over the devices, or over fewer if it is small. Each gets every scalar."""
    sizes: list[int] = []

    def measure(leaves: Sequence[Any]) -> None:
        if _is_batched(leaves[0]):
            sizes.append(leaves[0].size(dim))

    _map_leaves(measure, [batch])
    count = max(1, min([len(devices), *sizes])) if sizes else 1

    def share(number: int) -> Any:
        def take(leaves: Sequence[Any]) -> Any:
            leaf = (
                leaves[0].tensor_split(count, dim)[number] if _is_batched(leaves[0]) else leaves[0]
            )
            # Views would share a version counter, so one replica's in-place op would fail all.
            return leaf.to(devices[number], copy=True) if isinstance(leaf, Tensor) else leaf

        return _map_leaves(take, [batch])

    return [share(number) for number in range(count)]


def gather(outputs: Sequence[Any], device: torch.device, dim: int) -> Any:
    """Concatenates tensors, and makes a vector of scalars."""

    def join(leaves: Sequence[Any]) -> Any:
        if all(isinstance(leaf, Tensor) for leaf in leaves):
            moved = [leaf.to(device) for leaf in leaves]
            return torch.cat(moved, dim) if _is_batched(moved[0]) else torch.stack(moved)
        if any(isinstance(leaf, Tensor) or leaf != leaves[0] for leaf in leaves[1:]):
            raise ValueError(
                "abnkit.DataParallel can only join tensors, but its replicas returned differing "
                f"values of types {[type(leaf).__name__ for leaf in leaves]}"
            )
        return leaves[0]

    return _map_leaves(join, outputs)


def _is_batched(leaf: object) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


def _map_leaves(combine: Callable[[Sequence[Any]], Any], trees: Sequence[Any]) -> Any:
    """Takes trees of one structure, and returns one whose leaves `combine` theirs."""
    first = trees[0]
    is_dataclass = dataclasses.is_dataclass(first) and not isinstance(first, type)
    if not (is_dataclass or isinstance(first, dict | list | tuple)):
        return combine(trees)
    if any(_outline(tree) != _outline(first) for tree in trees[1:]):
        raise ValueError(
            "abnkit.DataParallel cannot join results that differ in structure: "
            f"{[_outline(tree) for tree in trees]}"
        )
    if isinstance(first, list | tuple):
        items = [_map_leaves(combine, column) for column in zip(*trees, strict=True)]
        return type(first)(*items) if hasattr(first, "_fields") else type(first)(items)
    result = copy.copy(first)
    if isinstance(first, dict):
        for key in first:
            result[key] = _map_leaves(combine, [tree[key] for tree in trees])
    else:
        for field in dataclasses.fields(first):
            value = _map_leaves(combine, [getattr(tree, field.name) for tree in trees])
            object.__setattr__(result, field.name, value)  # it may be frozen
    return result


def _outline(tree: Any) -> tuple[str, object]:
    if isinstance(tree, dict):
        return type(tree).__name__, set(tree)
    return type(tree).__name__, len(tree) if isinstance(tree, list | tuple) else None
