"""Pickles abnkit's classes by fixed keys, so that a class can move without breaking stored models.

This is the only module that a new pickle names. Format 1 named each class by its module, and
`_moved.py` finds those.
"""

import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar

Class = TypeVar("Class", bound=type)

VERSION = 3

# Pickles hold the keys, which never change. When something moves, change its value.
HOMES = {
    "ABN": "nn.layers:ABN",
    "InPlaceABN": "nn.layers:InPlaceABN",
    "ABNSync": "nn.sync_layers:ABNSync",
    "InPlaceABNSync": "nn.sync_layers:InPlaceABNSync",
    "GroupNormAct": "nn.group_layers:GroupNormAct",
    "InstanceNormAct": "nn.group_layers:InstanceNormAct",
    "compat.ABN": "compat.abn:ABN",
    "compat.InPlaceABN": "compat.abn:InPlaceABN",
    "compat.InPlaceABNSync": "compat.abn:InPlaceABNSync",
    "norm proxy": "nn.proxy:NormProxy",
    "DataParallel": "nn.data_parallel:DataParallel",
    "capacities": "functional.kept_channels:Capacities",
    "group": "sync.groups:GroupChoice",
    "identity": "sync.pairing:Identity",
    "roll call": "sync.uneven_inputs:JoinedRanksHook",
    "AddActivate": "rewrite.stock:AddActivate",
    "GroupNormAddActivate": "rewrite.stock:GroupNormAddActivate",
    "NormAddActivate": "rewrite.stock:NormAddActivate",
    "settings": "rewrite.forwards:Settings",
    "converted forward": "rewrite.forwards:ConvertedForward",
    "bound forward": "rewrite.bindings:bound_again",
    "converted module": "rewrite.bindings:made_again",
    "planner": "remat.planner:Planner",
    "budget": "remat.budgets:Budget",
    "cast boundary": "precision.casting:_Boundary",
    "float32 region": "precision.regions:Float32Region",
    "float32 method": "precision.regions:KeptMethod",
    "monitor's hook": "precision.monitor.calls:UncopiedHook",
    "ResNet": "lab.models.resnets:ResNet",
    "BasicBlock": "lab.models.resnets:BasicBlock",
    "Bottleneck": "lab.models.resnets:Bottleneck",
    "WiderBlock": "lab.models.preactivation:WiderBlock",
    "DenseLayer": "lab.models.preactivation:DenseLayer",
    "DenseBlock": "lab.models.preactivation:DenseBlock",
    "AtrousPyramid": "lab.models.deeplab:AtrousPyramid",
    "DeepLab": "lab.models.deeplab:DeepLab",
}
# Only pickles of version 2 have these keys.
_OLD_HOMES = {
    "extended class": "rewrite.old_pickles:blank",
    "module with a forward": "rewrite.old_pickles:made_again",
    "excluded forward": "rewrite.old_pickles:ExcludedForward",
    **dict.fromkeys(
        ("norm", "CPU sync norm", "sync layer", "record", "fusion"), "rewrite.old_pickles:Record"
    ),
    **dict.fromkeys(
        ("fusing forward", "unguarded forward", "planned forward"), HOMES["converted forward"]
    ),
}
_KEYS = {f"abnkit.{home}": key for key, home in HOMES.items()}
_MARK = "abnkit name"


def restore(version: int, make: Any, arguments: tuple[Any, ...]) -> Any:
    if version > VERSION:
        raise ValueError(
            f"this model was pickled in format {version} by a later abnkit. This one reads up to "
            f"{VERSION}: upgrade abnkit, or load a state dict"
        )
    return _decoded(make)(*_decoded(arguments))


def stable(reduction: Any) -> Any:
    """Rewrites a result of `__reduce_ex__` to name abnkit's classes and functions by their keys."""
    if isinstance(reduction, str) or reduction[0] is restore:
        return reduction
    make, arguments, *rest = reduction
    return restore, (VERSION, _encoded(make), _encoded(arguments)), *rest


def pickled_stably(cls: Class) -> Class:
    """Makes a class pickle by its key. The class, or its subclasses, must be in HOMES."""
    reduce: Callable[[Any, int], Any] = cls.__reduce_ex__  # type: ignore[assignment]
    cls.__reduce_ex__ = lambda self, protocol: stable(reduce(self, max(protocol, 2)))  # type: ignore[assignment, method-assign, misc]
    return cls


def _encoded(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_encoded, value))
    key = callable(value) and _KEYS.get(f"{value.__module__}:{getattr(value, '__qualname__', '')}")
    return (_MARK, key) if key and _decoded((_MARK, key)) is value else value


def _decoded(value: Any) -> Any:
    if type(value) is not tuple:
        return value
    if len(value) == 2 and type(value[0]) is str and value[0] == _MARK:
        return pkgutil.resolve_name(f"abnkit.{HOMES.get(value[1]) or _OLD_HOMES[value[1]]}")
    return tuple(map(_decoded, value))
