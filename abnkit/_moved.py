"""Lets pickles of format 1 find their classes, which they name by modules that have since moved."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# Both sides are under `abnkit.`. An entry for a name overrides that of its module.
MOVED = {
    "functional.keeping": "functional.kept_channels",
    "functional.keeping:Budgets": "functional.kept_channels:Capacities",
    "lab.networks": "lab.models.resnets",
    "lab.stereo": "lab.models.stereo",
    "lab.voxel_network": "lab.models.voxel_network",
    "rewrite.classes": "rewrite.old_pickles",
    "rewrite.entries": "rewrite.old_pickles",
    "rewrite.norms": "rewrite.old_pickles",
}


class _MovedModules:
    """Imports an old module as an empty one, which looks each name up where it is now."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        is_moved = name.startswith("abnkit.") and name.removeprefix("abnkit.") in MOVED
        return ModuleSpec(name, self) if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        old = module.__name__.removeprefix("abnkit.")

        def look_up(name: str) -> Any:
            home, _, new = MOVED.get(f"{old}:{name}", f"{MOVED[old]}:{name}").partition(":")
            return getattr(importlib.import_module(f"abnkit.{home}"), new)

        vars(module)["__getattr__"] = look_up


def install() -> None:
    sys.meta_path.append(_MovedModules())
