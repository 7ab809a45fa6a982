"""The values on which Python's own syntax runs no code but Python's and PyTorch's.

A property, an operator, an index or a loop can call anything. These lists say when it does not.
"""

from collections import OrderedDict
from collections.abc import Callable
from functools import lru_cache
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, cast

import torch
from torch import Tensor, nn

from abnkit.rewrite._private import has_member

_SCALARS = {type(None), type(...), bool, int, float, complex, str, bytes, range, type}
_SCALARS |= {torch.Size, torch.dtype, torch.device, torch.layout, torch.memory_format}
_TENSORS = (Tensor, nn.Parameter)
_SEQUENCES = {list, tuple, set, frozenset}
_MAPPINGS = {dict, OrderedDict}
_VIEWS = {
    type(getattr(kind(), view)()) for kind in _MAPPINGS for view in ("keys", "values", "items")
}
_PROTOCOL = ("__bool__", "__len__", "__iter__", "__getitem__", "__contains__", "__reversed__")
_LOOKUPS: set[Any] = {
    kind.__getattribute__ for kind in (object, tuple, list, dict, SimpleNamespace)
}
_LOOKUPS |= {kind.__getattribute__ for kind in (str, ModuleType)}
_BINDING_ONLY = (FunctionType, BuiltinFunctionType, MethodDescriptorType, staticmethod, classmethod)
_BINDING_ONLY += (GetSetDescriptorType, MemberDescriptorType)  # type: ignore[assignment]


def is_data(
    value: Any, tensor_is_fine: Callable[[Tensor], bool], also: type | None = None, depth: int = 5
) -> bool:
    """Numbers, text, ordinary tensors, and built-in containers of those."""
    kind = type(value)
    if kind in _SCALARS or kind is also:
        return True
    if kind in _TENSORS:
        return tensor_is_fine(value)
    if kind is slice:
        value = value.start, value.stop, value.step
    elif kind in _MAPPINGS:
        value = value.items()
    elif kind not in _SEQUENCES:
        return False
    return depth > 0 and all(is_data(item, tensor_is_fine, also, depth - 1) for item in value)


def is_container(value: object) -> bool:
    """Whether testing, indexing and looping over it touch none of its items."""
    kind: Any = type(value)
    if kind in _SEQUENCES or kind in _MAPPINGS or kind in _VIEWS or kind is FunctionType:
        return True
    return issubclass(kind, nn.Module) and _has_torchs_protocol(cast(type, kind))


@lru_cache(maxsize=1024)
def _has_torchs_protocol(kind: type) -> bool:
    methods = (getattr(kind, name, None) for name in _PROTOCOL)
    return all(m is None or m.__module__ == nn.Sequential.__module__ for m in methods)


def is_plain_attribute(owner: Any, name: str) -> bool:
    """Whether `owner.name` only looks something up."""
    kind = type(owner)
    if kind in _TENSORS or (kind in _SCALARS and kind is not type):
        return True
    if kind is super:
        order = type(owner.__self__).__mro__
        return _is_plain_in(order[order.index(owner.__thisclass__) + 1 :], name) is True
    if kind is type:
        return _is_plain_in(owner.__mro__, name) is True
    if kind.__getattribute__ not in _LOOKUPS:
        return False
    if (in_class := _is_plain_in(kind.__mro__, name)) is not None:
        return in_class
    if kind.__dictoffset__ and name in object.__getattribute__(owner, "__dict__"):
        return True
    return getattr(kind, "__getattr__", None) is nn.Module.__getattr__ and has_member(owner, name)


def is_absent(owner: object, name: str) -> bool:
    """Whether `owner.name` only fails."""
    kind = type(owner)
    if kind.__getattribute__ not in _LOOKUPS or _is_plain_in(kind.__mro__, name) is not None:
        return False
    fallback = getattr(kind, "__getattr__", None)
    return kind is not ModuleType and fallback in (None, nn.Module.__getattr__)


def _is_plain_in(classes: tuple[type, ...], name: str) -> bool | None:
    """None if none of them has it."""
    for cls in classes:
        if name in cls.__dict__:
            member = cls.__dict__[name]
            return type(member) in _BINDING_ONLY or not hasattr(type(member), "__get__")
    return None
