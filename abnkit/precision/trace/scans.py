"""Reads the range of a tensor's values, in one pass and without keeping the tensor."""

import math
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.parameter import is_lazy

from abnkit.precision._private import has_memory

_REAL = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))
_SCANNED = _REAL | {torch.complex64, torch.complex128}
_COMPARED = _SCANNED | {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
_SAMPLE_SIZE = 2048


class Extent(NamedTuple):
    """Holds the least and the greatest value. Both are NaN if any value is."""

    low: float
    high: float

    @property
    def finite(self) -> bool:
        return self.low > -math.inf and self.high < math.inf

    @property
    def nan(self) -> bool:
        return math.isnan(self.low)

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


def has_values(value: object) -> TypeGuard[Tensor]:
    """Tells whether this is a dense tensor with values of its own."""
    return (
        isinstance(value, Tensor)
        and value.dtype in _COMPARED
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout is torch.strided
        and not (value.is_meta or value.is_nested or is_lazy(value))
        and value.numel() > 0
        and has_memory(value)
    )


def can_scan(value: object) -> TypeGuard[Tensor]:
    """Tells whether this is a dense tensor of floats with values of its own."""
    return has_values(value) and value.dtype in _SCANNED


def extent_of(tensor: Tensor) -> Extent:
    low, high = torch.aminmax(in_memory_order(tensor))
    if tensor.is_cpu:
        return Extent(low.item(), high.item())
    return Extent(*torch.stack((low, high)).tolist())  # This waits for a GPU only once.


def in_memory_order(tensor: Tensor) -> Tensor:
    """Returns a real view in memory order, since torch would copy a channels-last tensor."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.conj() if tensor.is_conj() else tensor)
    if tensor.is_contiguous():
        return tensor
    strides = tensor.stride()
    return tensor.permute(sorted(range(len(strides)), key=strides.__getitem__, reverse=True))


def local_values(tensor: Tensor) -> Tensor:
    """Returns this rank's shard of a DTensor, and the stored values of a sparse tensor."""
    if type(tensor) is not Tensor:
        tensor = getattr(tensor, "to_local", tensor.detach)()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def spaced_values(tensor: Tensor) -> Tensor:
    """Returns evenly spaced values of the tensor, without drawing random numbers."""
    values = in_memory_order(tensor).reshape(-1)
    count = values.numel()
    if count <= _SAMPLE_SIZE:
        return values
    step = count // _SAMPLE_SIZE + 1
    while math.gcd(step, count) != 1:  # Otherwise it might see only one channel or column.
        step += 1
    return values[::step]


def sample_of(tensor: Tensor) -> NDArray[np.float32]:
    return spaced_values(tensor).to("cpu", torch.float32, copy=True).numpy(force=True)
