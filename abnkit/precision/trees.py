"""Finds and replaces the tensors in a model's arguments and results, however they are nested.

PyTorch's pytree opens only the containers that are registered with it. Batches also come in
dataclasses and in subclasses of list, tuple and dict, so this module opens those itself.
"""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

from abnkit.precision._private import tree_leaves


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    parts = items_of(value).values() or [x for x in tree_leaves(value) if x is not value]
    return [tensor for part in parts for tensor in tensors_of(part)]


def items_of(value: Any) -> Mapping[Any, Any]:
    """Returns a container's contents by index, key or field name."""
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """Applies `change` to each tensor, and copies only the containers in which one changed.

    Pytree would copy every container, and then a module could not fill its caller's cache.
    """
    if isinstance(value, Tensor):
        return change(value)
    items = items_of(value)
    changed = {k: new for k, old in items.items() if (new := map_tensors(old, change)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list({**items, **changed}.values()))
    if isinstance(value, Mapping) and not isinstance(value, dict | UserDict):
        return {**items, **changed}  # A copy might share its contents with the original.
    value = copy.copy(value)
    for key, new in changed.items():
        if isinstance(value, list | dict | UserDict):
            value[key] = new
        else:
            object.__setattr__(value, key, new)  # The dataclass may be frozen.
    return value
