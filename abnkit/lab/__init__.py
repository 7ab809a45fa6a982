"""Holds the commands' models, data and studies. Only `sweep` and `read_sweep` are stable."""

import importlib
from typing import Any

# These load at first use, so that importing one module of the lab does not import the rest.
_LAZY_NAMES = {"sweep": "sweeps.running", "read_sweep": "sweeps.report"}


def __getattr__(name: str) -> Any:
    if name in _LAZY_NAMES:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
