"""Provides the layers as `nn.Module`s."""

from abnkit.nn.data_parallel import DataParallel
from abnkit.nn.group_layers import GroupNormAct, InstanceNormAct
from abnkit.nn.layers import ABN, InPlaceABN
from abnkit.nn.sync_layers import ABNSync, InPlaceABNSync

__all__ = [
    "ABN",
    "ABNSync",
    "DataParallel",
    "GroupNormAct",
    "InPlaceABN",
    "InPlaceABNSync",
    "InstanceNormAct",
]
