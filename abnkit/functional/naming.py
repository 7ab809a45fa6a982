"""Names a layer in an error message by its place in its model."""

import gc
import weakref

import torch
from torch import nn


def describe(owner: object) -> str:
    """Returns a name for errors, such as `InPlaceABN(64) at 'layer1.0.bn1'`. It is slow."""
    if not isinstance(owner, nn.Module):
        return str(owner)
    label = f"{type(owner).__name__}({getattr(owner, 'num_features', '')})"
    path = "" if torch.compiler.is_compiling() else _path_of(owner)
    return f"{label} at {path!r}" if path else label


class WeakOwner:
    """Remembers a layer, or a function's name, for an error in backward.

    It holds a layer weakly, since the garbage collector cannot see a cycle through a C++ node.
    """

    __slots__ = ("_layer", "_name")

    def __init__(self, owner: object) -> None:
        is_name = type(owner) is str
        self._layer = None if is_name else weakref.ref(owner)
        self._name = owner if is_name else type(owner).__name__

    def get(self) -> object:
        """Returns the layer if it is still alive, and else a name."""
        layer = None if self._layer is None else self._layer()
        return self._name if layer is None else layer


def _path_of(layer: nn.Module) -> str:
    # A module does not know its parent, so look through the modules that are alive.
    parents = {
        id(child): (module, name)
        for module in gc.get_objects()
        if issubclass(type(module), nn.Module)
        for name, child in vars(module).get("_modules", {}).items()
    }
    names = []
    while id(layer) in parents:
        layer, name = parents.pop(id(layer))
        names.append(name)
    return ".".join(reversed(names))
