"""Import paths of released versions that have moved, which programs and pickles still name."""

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
    "memory.sizes": "remat.sizes",
    "rewrite.classes": "rewrite.old_pickles",
    "rewrite.entries": "rewrite.old_pickles",
    "rewrite.norms": "rewrite.old_pickles",
}


class _MovedModules:
    """Finds and loads an old module as a stand-in that looks each name up in its new home."""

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
