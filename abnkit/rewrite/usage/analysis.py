"""How a model's code can use its convolutions and norms, on every path through every method.

Nothing is run. Whatever cannot be followed counts as a use of all that it could reach.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property, partial, partialmethod
from types import FunctionType, MethodType
from typing import Any, cast

from torch import nn

from abnkit.rewrite._private import children_of
from abnkit.rewrite.fusion import known
from abnkit.rewrite.usage.layers import Findings, LayerReader, is_norm, names_in
from abnkit.rewrite.usage.values import (
    Known,
)


class Usage:
    def __init__(self, model: nn.Module) -> None:
        self.parents: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)
        for parent in model.modules():
            for name, child in children_of(parent).items():
                self.parents[child].append((parent, name))
        changing: set[object] = set()
        while True:  # again, if a method has been found to change something that it tests
            self._found, count = Findings(), len(changing)
            for module in filter(_has_layers, model.modules()):
                for method in _entry_points(module):
                    self._enter(module, method, changing)
            if len(changing) == count:
                break

    def pairs(self) -> list[tuple[Any, Any]]:
        """Each convolution and norm of which either only ever meets the other."""
        found = self._found
        parts = [part for pair in found.pairs for part in pair]
        return [
            p for p in found.pairs if all(parts.count(m) == 1 and m not in found.shared for m in p)
        ]

    def is_only_called(self, container: nn.Module) -> bool:
        return container not in self._found.opened

    def takes_a_residual(self, layer: nn.Module) -> bool:
        return layer in self._found.with_residual

    def _enter(self, module: nn.Module, method: Any, changing: set[object]) -> None:
        """As from outside the model, with any arguments."""
        is_forward = method is None
        is_inner = is_forward or _is_private(method)
        if is_inner and (module, method) in self._found.reached:
            return
        takes_input = is_forward or _function_in(method).__code__.co_argcount > 1
        reader = LayerReader(module, changing, is_forward, takes_input)
        result = reader.enter(module if is_forward else _bound(method, module))
        reader.escape(tuple(v for v in reader.leaves(result) if not isinstance(v, Known)))
        returns = any(all(getattr(v, "value", 0) is not o for o in (None, module)) for v in result)
        # Any other method only manages the model: it initialises, freezes or replaces layers.
        computes = takes_input and reader.reads_weights if reader.stores else returns
        if is_forward or reader.runs_layers or computes:
            for name, found in vars(reader.found).items():
                getattr(self._found, name).update(found)


def _has_layers(module: nn.Module) -> bool:
    return not is_norm(module) and any(map(is_norm, module.modules()))


def _entry_points(module: nn.Module) -> Iterator[Any]:
    """None for a call of the module, then its other methods, the private ones last."""
    kinds = [kind for kind in type(module).__mro__ if not known.is_library(kind.__module__)]
    has_forward = [kind for kind in type(module).__mro__ if "forward" in vars(kind)]
    if has_forward[0] is not nn.Module or "forward" in vars(module):
        yield None
    names, methods = {*children_of(module), "children", "named_children"}, []
    for kind in kinds:
        # A framework's base class serves any model, and computes with no layer that it cannot name.
        is_own = kind.__module__ == has_forward[0].__module__ or issubclass(kind, has_forward[0])
        for name, member in vars(kind).items():
            is_special = name.startswith("__") and name.endswith("__") and name != "__getitem__"
            function = None if name == "forward" or is_special else _function_in(member)
            if function is not None and (is_own or names & names_in(function)):
                methods.append(member)
    for name, member in vars(module).items():
        if isinstance(member, MethodType | partial) and name != "forward" and name[0] != "_":
            methods += [member] * (_function_in(member) is not None)
    yield from sorted(methods, key=_is_private)


def _function_in(member: Any) -> Any:
    """The Python function behind a method or a property of any kind, or None."""
    for name in ("fget", "func", "__func__"):
        if isinstance(member, property | cached_property | partialmethod | partial | MethodType):
            member = getattr(member, name, member)
    function = inspect.unwrap(member) if isinstance(member, FunctionType) else None
    return function if isinstance(function, FunctionType) else None


def _is_private(member: Any) -> bool:
    return isinstance(member, FunctionType) and member.__name__.startswith("_")


def _bound(member: Any, module: nn.Module) -> Any:
    if isinstance(member, property | cached_property):
        return MethodType(getattr(member, "fget", None) or cast(Any, member).func, module)
    return member if isinstance(member, MethodType | partial) else member.__get__(module)
