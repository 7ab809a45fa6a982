"""Compares a GPU's group norm kernels with the reference before they are trusted with a model."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abnkit.ops import group_reference
from abnkit.ops.activations import CODES

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float64: 1e-9}
# With the number of groups. A sample of the first is one block, and one of the second is several.
_SHAPES = (((3, 24, 5, 7), 4), ((2, 3, 65, 67), 3))
_LAYOUTS = {"planar": torch.contiguous_format, "interleaved": torch.channels_last}
_RESULTS = (
    "output",
    "rebuilt",
    "grad_x",
    "grad_residual",
    "grad_weight",
    "grad_bias",
    "grad_slope",
)


def disagreement(kernels: Any, device: torch.device) -> str | None:
    """The first difference, in words, or None if there is none."""
    generator = torch.Generator().manual_seed(0)
    cases = itertools.product(_TOLERANCES, _SHAPES, _LAYOUTS, ("silu", "prelu"))
    for dtype, (shape, groups), layout, activation in cases:
        case = f"{activation} on {layout} {dtype} {shape}"
        x, residual, grad = (
            torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(
                dtype, memory_format=_LAYOUTS[layout]
            )
            for _ in range(3)
        )
        # Further from 0 than a normalised value can be, so that no rounding crosses a kink.
        residual += residual.sign() * 6 * (activation == "prelu")
        tensors = x, residual, grad
        try:
            moved = [tensor.to(device) for tensor in tensors]
            ours = [t.cpu() for t in _step(kernels, groups, activation, *moved)]
        except torch.OutOfMemoryError:
            raise  # no fault of the kernels, and the reference needs more
        except RuntimeError as error:
            return f"{case} raised {error}"
        truths = _step(group_reference, groups, activation, *tensors)
        for name, value, truth in zip(_RESULTS, ours, truths, strict=False):
            difference = float((value.double() - truth).norm() / truth.double().norm())
            if not difference <= _TOLERANCES[dtype]:
                return f"{name} of {case} is off by {difference:.1e}"
    return None


def _step(
    kernels: Any, groups: int, name: str, x: Tensor, residual: Tensor, grad: Tensor
) -> Iterator[Tensor]:
    weight = torch.linspace(0, 1, x.size(1), dtype=torch.float64, device=x.device)
    slope = weight - 0.3 if name == "prelu" else None
    activation = CODES["silu" if slope is None else "leaky_relu"], 1.0
    parameters = weight, weight - 0.5, slope
    out, *tables = kernels.forward(x, residual, *parameters, groups, 1e-5, *activation, True)
    yield from (out, kernels.rebuild(x, residual, *tables, *activation))
    dtypes = [None if parameter is None else parameter.dtype for parameter in parameters]
    found = kernels.backward(grad, x, residual, *tables, *activation, True, [True] * 2, *dtypes)
    yield from (gradient for gradient in found if gradient is not None)
