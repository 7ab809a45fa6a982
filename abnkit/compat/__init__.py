"""Replaces the `inplace_abn` package, with its interface and its `|weight| + eps` scale."""

from abnkit.compat.abn import ABN, InPlaceABN, InPlaceABNSync
from abnkit.compat.checkpoints import to_signed
from abnkit.compat.group import active_group, set_active_group
from abnkit.compat.installing import install

__version__ = "1.1.0"  # This is the version of `inplace_abn` whose interface this package has.

__all__ = [
    "ABN",
    "InPlaceABN",
    "InPlaceABNSync",
    "active_group",
    "install",
    "set_active_group",
    "to_signed",
]
