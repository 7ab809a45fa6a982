"""Compares a GPU's group norm kernels with the reference before they are trusted with a model."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from abnkit.ops import group_reference
from abnkit.ops.activations import CODES
from abnkit.ops.packing import can_pack_groups

_TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 3e-2, torch.float64: 1e-9}
_PACKED_TOLERANCE = 2e-3  # a few values may round to the next code
# With the number of groups: small planes, in whole packs or not, and samples of several blocks.
_SHAPES = (((3, 24, 5, 7), 4), ((2, 12, 4, 8), 2), ((2, 3, 65, 67), 3))
_LAYOUTS = {"planar": torch.contiguous_format, "interleaved": torch.channels_last}
# Each has kernels of its own: the activation's code, and whether there is a residual.
_FORMS = {
    "silu": (CODES["silu"], False),
    "relu": (CODES["relu"], True),
    "prelu": (CODES["leaky_relu"], True),
    "mish": (CODES["mish"], True),
    "packed elu": (CODES["elu"], True),
}
_GRADIENTS = ("grad_x", "grad_residual", "grad_weight", "grad_bias", "grad_slope")


def disagreement(kernels: Any, device: torch.device) -> str | None:
    """The first difference, in words, or None if there is none."""
    generator = torch.Generator().manual_seed(0)
    for dtype, (shape, groups), layout in itertools.product(_TOLERANCES, _SHAPES, _LAYOUTS):
        x, residual, grad = (
            torch.randn(shape, generator=generator, device="cpu", dtype=torch.float32).to(
                dtype, memory_format=_LAYOUTS[layout]
            )
            for _ in range(3)
        )
        for form in _FORMS:
            case, packs = f"{form} on {layout} {dtype} {shape}", form.startswith("packed")
            if packs and not can_pack_groups(x):
                continue
            # Further from 0 than a normalised value can be, so that no rounding crosses a kink.
            tensors = x, residual + residual.sign() * 6 * form.endswith("relu"), grad
            try:
                moved = [tensor.to(device) for tensor in tensors]
                ours = {name: t.cpu() for name, t in _step(kernels, groups, form, *moved)}
            except torch.OutOfMemoryError:
                raise  # no fault of the kernels, and the reference needs more
            except RuntimeError as error:
                return f"{case} raised {error}"
            for name, truth in _step(group_reference, groups, form, *tensors):
                difference = float((ours[name].double() - truth).norm() / truth.double().norm())
                if not difference <= _TOLERANCES[dtype] + _PACKED_TOLERANCE * packs:
                    return f"{name} of {case} is off by {difference:.1e}"
    return None


def _step(
    kernels: Any, groups: int, form: str, x: Tensor, addend: Tensor, grad: Tensor
) -> Iterator[tuple[str, Tensor]]:
    weight = torch.linspace(0, 1, x.size(1), dtype=torch.float64, device=x.device)
    parameters = weight, weight - 0.5, weight - 0.3 if form == "prelu" else None
    code, adds = _FORMS[form]
    residual, scales = addend if adds else None, None
    out, *tables = kernels.forward(x, residual, *parameters, groups, 1e-5, code, 1.0, True)
    yield "output", out
    if form.startswith("packed"):
        out, x, scales = kernels.pack(x, residual, *tables, code, 1.0)
    else:
        out = kernels.rebuild(x, residual, *tables, code, 1.0)
    yield "rebuilt output", out
    dtypes = [None if parameter is None else parameter.dtype for parameter in parameters]
    operands = grad, x, residual, *tables, scales, code, 1.0
    found = kernels.backward(*operands, True, [True] * 2, *dtypes)
    yield from ((name, g) for name, g in zip(_GRADIENTS, found, strict=True) if g is not None)
