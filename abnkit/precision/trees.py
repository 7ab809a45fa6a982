"""Finds and replaces the tensors in nested tuples, lists, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import Tensor


def tensors_of(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    return [tensor for item in items_of(value).values() for tensor in tensors_of(item)]


def items_of(value: Any) -> dict[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if isinstance(value, dict):
        return value
    if isinstance(value, UserDict):  # as a tokenizer's batch is
        return value.data
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """A container in which nothing changes is not copied, so a callee can still fill a cache."""
    if isinstance(value, Tensor):
        return change(value)
    items = items_of(value)
    changed = {k: new for k, old in items.items() if (new := map_tensors(old, change)) is not old}
    if not changed:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(list((items | changed).values()))
    value = copy.copy(value)
    for key, new in changed.items():
        if isinstance(value, list | dict | UserDict):
            value[key] = new
        else:
            object.__setattr__(value, key, new)  # it may be frozen
    return value
