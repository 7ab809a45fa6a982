"""Opens converted models that were pickled in formats 1 and 2.

There a converted norm had a subclass of its class, and a module's forward had one of four kinds.
Each now loads with its own class, and with the settings that it was converted with.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from abnkit.nn import ABN
from abnkit.nn.statistics import upgrade_from_version_1
from abnkit.rewrite.converted_norms import is_batch_norm, synchronises
from abnkit.rewrite.forwards import ConvertedForward, Settings, convert_module, settings_of

__all__ = ["Settings"]


class Record:
    """Takes the place of what a norm remembered of its latest call, which is dropped."""

    def __new__(cls, *_: object) -> "Record":
        return super().__new__(cls)


class ExcludedForward(ConvertedForward):
    """Stands for a class that old pickles name where a module was excluded."""

    __slots__ = ()


# Old pickles use these names: `Outcome` for a record's contents in format 1, and the rest for
# functions that made subclasses.
Outcome = as_norm = as_caller = as_cpu_sync_norm = as_sync_layer = Record


def blank(base: type[nn.Module], _: object) -> nn.Module:
    return _upgraded_on_load(base.__new__(base), is_excluded=False)


def made_again(kind: type, make: Callable[..., nn.Module], arguments: tuple[Any, ...]) -> nn.Module:
    return _upgraded_on_load(make(*arguments), is_excluded=kind is ExcludedForward)


def _upgraded_on_load(module: nn.Module, is_excluded: bool) -> nn.Module:
    """Pickle looks `__setstate__` up on the instance, so this one runs first."""

    def upgrade() -> nn.Module:
        if is_batch_norm(module):
            upgrade_from_version_1(module)
        if is_excluded or not isinstance(module, ABN):
            settings = (settings_of(module) or Settings())._replace(is_excluded=is_excluded)
            convert_module(module, settings, synchronises(module))
        return module

    def set_state(state: dict[str, Any]) -> None:
        del vars(module)["__setstate__"]
        module.__setstate__({k: v for k, v in state.items() if k not in ("_record", "_inverts")})
        upgrade()

    if "training" in vars(module):  # Its class has restored its state already, as GraphModule does.
        return upgrade()
    vars(module)["__setstate__"] = set_state
    return module
