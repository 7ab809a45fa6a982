"""Lists the studies of `abnkit overflow`. Each is a module with a docstring and a `run`."""

import importlib
from collections import UserDict
from collections.abc import Mapping
from types import ModuleType
from typing import Any

_NAMES = (
    "sum-size",
    "counts",
    "running",
    "policies",
    "inversion",
    "point-clouds",
    "compare-precision",
    "lost-updates",
)


class _Studies(UserDict[str, Any]):
    """Maps each name to its study's module, which it imports only when that is looked up."""

    def __getitem__(self, name: str) -> ModuleType:
        return importlib.import_module(self.data[name])


STUDIES: Mapping[str, ModuleType] = _Studies(
    {name: f"{__name__}.{name.replace('-', '_')}" for name in _NAMES}
)
