"""Gives access to the `inplace_abn` package of the paper's authors, where it is installed."""

import importlib

from torch import nn

from abnkit.lab.common.errors import InputError
from abnkit.nn import ABN


def original_layer() -> type[nn.Module]:
    """Returns the package's `InPlaceABN` class."""
    try:
        layer: type[nn.Module] = importlib.import_module("inplace_abn").InPlaceABN
    except ImportError as error:
        raise InputError(f"the inplace_abn package is not installed: {error}") from error
    if issubclass(layer, ABN):
        raise InputError("abnkit.compat.install() has replaced the inplace_abn package")
    return layer
