"""Compares a GPU's kernels with the reference before they are trusted with a model."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abnkit.ops import reference
from abnkit.ops.activations import CODES

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float64: 1e-9}
# On a real card the first is held on chip, and the others are streamed: as small planes, as large
# ones with ragged ends, or as lines that fold.
_SHAPES = ((3, 16, 7, 7), (45, 12, 7, 7), (2, 3, 65, 67))
_LAYOUTS = {"planar": torch.contiguous_format, "interleaved": torch.channels_last}
_RESULTS = (
    *("output", "running_var", "grad_x", "grad_residual", "grad_weight", "grad_bias", "rebuilt"),
    *("plain output", "plain running_var", "plain grad_x", "plain grad_weight"),
    *("output in two steps", "running_var in two steps"),
    *("grad_x from sides", "grad_residual from sides", "packing output", "unpacked"),
    *("packed grad_x", "packed grad_residual", "packed grad_weight"),
)
_PACKED_TOLERANCE = 2e-3  # a few values may round to the next code


def disagreement(kernels: Any, device: torch.device) -> str | None:
    """The first difference, in words, or None if there is none."""
    generator = torch.Generator().manual_seed(0)
    for dtype, shape, layout in itertools.product(_TOLERANCES, _SHAPES, _LAYOUTS):
        case = f"{layout} {dtype} {shape}"
        tensors = [
            torch.randn(shape, generator=generator, device="cpu").to(
                dtype, memory_format=_LAYOUTS[layout]
            )
            for _ in range(3)
        ]
        try:
            ours = [
                t.to("cpu", copy=True) for t in _step(kernels, *(t.to(device) for t in tensors))
            ]
        except torch.OutOfMemoryError:
            raise  # no fault of the kernels, and the reference needs more
        except RuntimeError as error:
            return f"{case} raised {error}"
        for name, value, truth in zip(_RESULTS, ours, _step(reference, *tensors), strict=False):
            difference = float((value.double() - truth).norm() / truth.double().norm())
            if not difference <= _TOLERANCES[dtype] + _PACKED_TOLERANCE * ("packed" in name):
                return f"{name} of {case} is off by {difference:.1e}"
    return None


def _step(kernels: Any, x: Tensor, residual: Tensor, grad: Tensor) -> Iterator[Tensor]:
    # The zero weight makes a channel that has to be kept. ELU has no kink to round across.
    weight = torch.linspace(0, 1, x.size(1), dtype=torch.float64, device=x.device)
    bias, mean, var = weight + 0.5, torch.zeros_like(weight), torch.zeros_like(weight)
    out, activation = torch.empty_like(x), (CODES["elu"], 1.0)
    operands, running = (residual, weight, bias), (mean, var, None, None)
    saved = kernels.forward(x, *operands, None, out, *running, True, 1, 1e-5, *activation, 8, None)
    yield from (out, var)
    wanted = [True] * 2, weight.dtype, bias.dtype
    yield from kernels.backward(grad, out, residual, *saved, *activation, None, True, *wanted)
    yield kernels.rebuild(x, residual, saved[0], *activation)

    def forward(residual: Tensor | None, activation: tuple[int, float], bits: int) -> Any:
        operands = residual, weight, bias, None, out, *running
        return kernels.forward(x, *operands, True, 1, 1e-5, *activation, None, None, bits)

    def backward(*saved: Any) -> Any:
        return kernels.backward(grad, *saved, None, True, *wanted)

    # With slope 1 the rectifiers' kernels have no kink to round across either.
    line = CODES["leaky_relu"], 1.0
    table, *_ = forward(None, line, 0)
    grad_x, _, grad_weight, _ = backward(x, None, table, None, None, *line)
    yield from (out, var, grad_x, grad_weight)
    table = kernels.statistics(x, bias, weight, None, *running, True, 0.5, 1e-5)
    kernels.write(x, residual, table, *activation, out, 0)
    yield from (out, var)
    if x.dtype == torch.float64:
        return
    # Here every value is far from the kink.
    relu = CODES["relu"], 1.0
    table, sides, _ = forward(residual.sign() * 16, relu, 1)
    yield from backward(x, None, table, sides, None, *relu)[:2]
    table, scales, codes = forward(residual, activation, 8)
    yield from (out, kernels.unpack(codes, residual, table, scales, *activation, x.dtype))
    yield from backward(codes, residual, table, scales, None, *activation)[:3]
