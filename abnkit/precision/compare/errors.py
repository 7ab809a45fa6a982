"""Measures the distance of a rounded tensor from its float32 reference."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

_MASK = 1e30  # A value of this size is a mask, which changes with the dtype.


def is_ordinary(reference: Tensor) -> Tensor:
    return reference.abs() < _MASK


def error_of(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """Returns the relative L2 error of all pairs as one vector, or infinity if any is NaN."""
    error = size = 0.0
    for value, reference in pairs:
        if (square := _square(reference)) < _MASK:  # It holds no mask.
            error, size = error + _square(value.detach() - reference), size + square
            continue
        ordinary = is_ordinary(reference)
        difference = torch.where(ordinary, value.detach().to(reference.dtype) - reference, 0)
        error += _square(difference)
        size += _square(torch.where(ordinary, reference, 0))
    if not math.isfinite(error):
        return math.inf
    return math.sqrt(error / size) if size else float(error > 0)


def _square(tensor: Tensor) -> float:
    square = float(torch.linalg.vector_norm(tensor)) ** 2
    if square == math.inf or (square < 1e-30 and tensor.any()):  # Float32 was too narrow.
        square = float(torch.linalg.vector_norm(tensor.cpu().double())) ** 2
    return square
