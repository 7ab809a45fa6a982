"""The studies of `abnkit overflow`. Each is a module with a one-line docstring and a `run`."""

import importlib
from collections.abc import Iterator, Mapping
from types import ModuleType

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


class _Studies(Mapping[str, ModuleType]):
    """Imports a study only when it is looked up."""

    def __iter__(self) -> Iterator[str]:
        return iter(_NAMES)

    def __len__(self) -> int:
        return len(_NAMES)

    def __contains__(self, name: object) -> bool:
        return name in _NAMES

    def __getitem__(self, name: str) -> ModuleType:
        if name not in self:
            raise KeyError(name)
        return importlib.import_module(f"{__name__}.{name.replace('-', '_')}")


STUDIES: Mapping[str, ModuleType] = _Studies()
