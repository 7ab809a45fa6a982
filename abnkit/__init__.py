"""In-Place Activated BatchNorm that is exact, fast and safe in 16 bits."""

import importlib as _importlib
import typing as _typing

from abnkit import _moved, compat, functional
from abnkit.nn import (
    ABN,
    ABNSync,
    DataParallel,
    GroupNormAct,
    InPlaceABN,
    InPlaceABNSync,
    InstanceNormAct,
)
from abnkit.ops.backends import backend
from abnkit.ops.backends import prepare_backends as _prepare_backends
from abnkit.remat.recomputing import recompute
from abnkit.sync import active_group, set_active_group

__version__ = "0.1.0"

__all__ = [
    "ABN",
    "ABNSync",
    "DataParallel",
    "GroupNormAct",
    "InPlaceABN",
    "InPlaceABNSync",
    "InstanceNormAct",
    "active_group",
    "backend",
    "compare_precision",
    "compat",
    "convert",
    "float32_op",
    "fold",
    "functional",
    "keep_float32",
    "monitor_precision",
    "plan_memory",
    "profile_memory",
    "recompute",
    "revert",
    "scatter",
    "set_active_group",
    "summary",
    "trace_precision",
]

# Loaded at first use, so that a program which wants only the layers starts quickly.
_LAZY_PACKAGES = ("lab", "memory", "precision")
_LAZY_NAMES = {
    "convert": "rewrite",
    "fold": "rewrite",
    "revert": "rewrite",
    "summary": "rewrite",
    "plan_memory": "memory",
    "profile_memory": "memory",
    "float32_op": "precision.float32",
    "trace_precision": "precision",
    "compare_precision": "precision",
    "keep_float32": "precision",
    "monitor_precision": "precision",
    "scatter": "functional.scattering",
}

if _typing.TYPE_CHECKING:
    from abnkit import lab as lab
    from abnkit import memory as memory
    from abnkit import precision as precision
    from abnkit.functional.scattering import scatter
    from abnkit.memory import plan_memory, profile_memory
    from abnkit.precision import compare_precision, keep_float32, monitor_precision, trace_precision
    from abnkit.precision.float32 import float32_op
    from abnkit.rewrite import convert, fold, revert, summary
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in _LAZY_PACKAGES:
            return _importlib.import_module(f"abnkit.{name}")
        if name not in _LAZY_NAMES:
            raise AttributeError(f"module 'abnkit' has no attribute {name!r}")
        globals()[name] = getattr(_importlib.import_module(f"abnkit.{_LAZY_NAMES[name]}"), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_LAZY_PACKAGES, *_LAZY_NAMES})


_moved.install()
_prepare_backends()
