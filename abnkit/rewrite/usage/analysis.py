"""How a model's code can use its convolutions and norms, on every path through every method.

Nothing is run. Whatever cannot be followed counts as a use of all that it could reach.
"""

import inspect
from collections import defaultdict
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn

from abnkit.rewrite import known
from abnkit.rewrite._private import children_of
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
        while True:  # again, if forward has been found to change something that it tests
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
        is_inner = is_forward or method.__name__.startswith("_")
        if is_inner and (module, method) in self._found.reached:
            return
        # One with no arguments may list the whole model, as for an optimizer.
        lists_only = not is_forward and inspect.unwrap(method).__code__.co_argcount < 2
        reader = LayerReader(module, changing if is_forward else set(changing), lists_only)
        callee = module if is_forward else MethodType(method, module)
        result = reader.enter(callee)
        returns = [
            v for v in result if not any(getattr(v, "value", 0) is o for o in (None, module))
        ]
        reader.escape(tuple(v for v in reader.leaves(result) if not isinstance(v, Known)))
        # A method that calls no layer, and is there for its effect, only manages the model.
        if is_forward or reader.calls_layers or (returns and not reader.stores):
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
            method: Any = member.fget if isinstance(member, property) else member
            is_special = name.startswith("__") and name.endswith("__") and name != "__getitem__"
            is_method = isinstance(method, FunctionType) and name != "forward" and not is_special
            if is_method and (is_own or names & names_in(inspect.unwrap(method))):
                methods.append(method)
    yield from sorted(methods, key=lambda method: method.__name__.startswith("_"))
