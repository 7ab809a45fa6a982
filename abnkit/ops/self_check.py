"""Runs a table of small cases on two implementations, and reports the first difference.

A GPU's kernels must agree with the reference on the tables here before they are used.
`abnkit doctor` runs its own tables in the same way.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.ops.activations import CODES
from abnkit.ops.packing import can_pack_groups
from abnkit.ops.scatter_reference import MAX, MEAN, REDUCTIONS

Results = Iterator[tuple[str, Tensor]]

# The relative L2 error that is allowed in an output, and in any other result.
TOLERANCES = {
    torch.float32: (1e-5, 1e-4),
    torch.float16: (2e-3, 1e-2),
    torch.bfloat16: (1e-2, 3e-2),
    torch.float64: (1e-9, 1e-9),
}
_8_BIT_ALLOWANCE = 2e-3  # a few values may round to the neighbouring code
_LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
_GRADIENTS = ("grad_x", "grad_residual", "grad_weight", "grad_bias", "grad_slope")


class CheckCase(NamedTuple):
    name: str
    step: Callable[..., Results]  # takes an implementation and the inputs, and names its results
    inputs: Sequence[Tensor]  # on the CPU; the first one's dtype sets the tolerance
    is_exact: bool = False  # every element must be right to its last place or two


def first_difference(
    cases: Iterable[CheckCase], tested: object, trusted: object, device: torch.device
) -> str | None:
    """Describes the first result of `tested` on `device` that is not `trusted`'s on the CPU."""
    # A new thread has none of the caller's autocast, dispatch modes or profiler.
    with ThreadPoolExecutor(1) as executor:
        differences = (_difference(case, tested, trusted, device) for case in cases)
        return executor.submit(next, filter(None, differences), None).result()


def _difference(
    case: CheckCase, tested: object, trusted: object, device: torch.device
) -> str | None:
    try:
        results = case.step(tested, *(tensor.to(device, copy=True) for tensor in case.inputs))
        found = {name: tensor.detach().to("cpu", copy=True) for name, tensor in results}
    except torch.OutOfMemoryError:
        raise  # this is no fault of the kernels, and the reference would need more memory
    except RuntimeError as error:
        return f"{case.name} raised {error}"
    dtype = case.inputs[0].dtype
    for name, result in case.step(trusted, *case.inputs):
        value, truth = found[name].double(), result.detach().double()
        relative = float((value - truth).norm() / truth.norm())
        tolerance = TOLERANCES[dtype][name != "output"] + _8_BIT_ALLOWANCE * ("8-bit" in name)
        if case.is_exact:
            agrees = torch.allclose(value, truth, rtol=2 * torch.finfo(dtype).eps, atol=0)
        else:
            agrees = relative <= tolerance
        if not agrees:
            return f"{name} of {case.name} is off by {relative:.1e}"
    return None


def random_inputs(shape: tuple[int, ...]) -> Iterator[tuple[str, list[Tensor]]]:
    """Yields a description, and an input, a residual and a gradient, for each dtype and layout."""
    generator = torch.Generator().manual_seed(0)
    for dtype, layout in itertools.product(TOLERANCES, _LAYOUTS):
        values = torch.randn(3, *shape, generator=generator, device="cpu", dtype=torch.float32)
        tensors = [row.to(dtype, memory_format=_LAYOUTS[layout], copy=True) for row in values]
        yield f"{layout} {dtype} {shape}", tensors


def _named_gradients(gradients: Sequence[Tensor | None], prefix: str = "") -> Results:
    pairs = zip(_GRADIENTS, gradients, strict=False)
    return ((prefix + name, gradient) for name, gradient in pairs if gradient is not None)


def batch_norm_cases() -> Iterator[CheckCase]:
    # The first shape fits in a GPU's shared memory. The others take each of its streaming paths.
    for shape in ((3, 16, 7, 7), (45, 12, 7, 7), (2, 3, 65, 67)):
        for name, tensors in random_inputs(shape):
            yield CheckCase(name, _batch_norm_step, tensors)


def _batch_norm_step(kernels: Any, x: Tensor, residual: Tensor, grad: Tensor) -> Results:
    # The first weight is zero, so that channel cannot be inverted.
    weight = torch.linspace(0, 1, x.size(1), dtype=torch.float64, device=x.device)
    bias, out, var = weight + 0.5, torch.empty_like(x), torch.zeros_like(weight)
    running = torch.zeros_like(weight), var, None, None
    # The first two have no jump in their slope, where rounding could choose the other side.
    elu, line, relu = ((CODES[name], 1.0) for name in ("elu", "leaky_relu", "relu"))

    def forward(residual: Any, activation: Any, keep_limit: Any = None, bits: int = 0) -> Any:
        operands = x, residual, weight, bias, None, out, *running
        return kernels.forward(*operands, True, 1, 1e-5, *activation, keep_limit, None, bits)

    def backward(prefix: str, *saved: Any) -> Results:
        found = kernels.backward(grad, *saved, None, True, [True] * 2, weight.dtype, bias.dtype)
        return _named_gradients(found, prefix)

    table, kept, slots = forward(residual, elu, keep_limit=8)
    yield from (("output", out), ("running_var", var))
    yield from backward("", out, residual, table, kept, slots, *elu)
    yield "rebuilt output", kernels.rebuild(x, residual, table, *elu)

    table, _, _ = forward(None, line)
    yield from (("output with no residual", out), ("running_var with no residual", var))
    yield from backward("with no residual, ", x, None, table, None, None, *line)

    table = kernels.statistics(x, bias, weight, None, *running, True, 0.5, 1e-5)
    kernels.write(x, residual, table, *elu, out, 0)
    yield from (("output in two steps", out), ("running_var in two steps", var))
    if x.dtype == torch.float64:
        return

    table, mask, _ = forward(residual.sign() * 16, relu, bits=1)  # every value is far from 0
    yield from backward("with a bit mask, ", x, None, table, mask, None, *relu)

    table, scales, codes = forward(residual, elu, bits=8)
    yield "output while packing", out
    yield "8-bit output", kernels.unpack(codes, residual, table, scales, *elu, x.dtype)
    yield from backward("8-bit ", codes, residual, table, scales, None, *elu)


def group_norm_cases() -> Iterator[CheckCase]:
    # The first two shapes have small planes, of which only the second divides into 16-byte loads.
    # In the third, each sample takes several thread blocks.
    for shape, groups in (((3, 24, 5, 7), 4), ((2, 12, 4, 8), 2), ((2, 3, 65, 67), 3)):
        for name, (x, residual, grad) in random_inputs(shape):
            # Each of these has kernels of its own.
            for form in ("silu", "relu", "prelu", "mish", *["8-bit elu"] * can_pack_groups(x)):
                # For a rectifier, the residual moves every value too far from 0 to round across it.
                tensors = x, residual + residual.sign() * 6 * form.endswith("relu"), grad
                yield CheckCase(
                    f"{form} on {name}", partial(_group_norm_step, groups, form), tensors
                )


def _group_norm_step(
    groups: int, form: str, kernels: Any, x: Tensor, addend: Tensor, grad: Tensor
) -> Results:
    weight = torch.linspace(0, 1, x.size(1), dtype=torch.float64, device=x.device)
    parameters = weight, weight - 0.5, weight - 0.3 if form == "prelu" else None
    activation = CODES["leaky_relu" if form == "prelu" else form.removeprefix("8-bit ")], 1.0
    residual, scales = None if form == "silu" else addend, None
    out, *tables = kernels.forward(x, residual, *parameters, groups, 1e-5, *activation, True)
    yield "output", out
    if form.startswith("8-bit"):
        out, x, scales = kernels.pack(x, residual, *tables, *activation)
    else:
        out = kernels.rebuild(x, residual, *tables, *activation)
    yield "rebuilt output", out
    dtypes = [None if parameter is None else parameter.dtype for parameter in parameters]
    operands = grad, x, residual, *tables, scales, *activation
    found = kernels.backward(*operands, True, [True] * 2, *dtypes)
    yield from _named_gradients(found, "" if scales is None else "8-bit ")


def scatter_cases() -> Iterator[CheckCase]:
    points, voxels = 600, 12
    integers = partial(torch.randint, generator=torch.Generator().manual_seed(0), device="cpu")
    # Some points are dropped, the last voxel is empty, and the first has about half the points.
    index = integers(-1, voxels - 1, (points,)) * integers(0, 2, (points,))
    for dtype, channels, reduction in itertools.product(TOLERANCES, (5, 16), range(3)):
        # Whole numbers tie for a maximum, and their sums are exact.
        src, grad = (integers(-20, 20, (rows, channels)).to(dtype) for rows in (points, voxels))
        name = f"the {REDUCTIONS[reduction]} of {channels} channels in {dtype}"
        yield CheckCase(name, partial(_scatter_step, reduction), (src, index, grad), is_exact=True)


def _scatter_step(
    reduction: int, kernels: Any, src: Tensor, index: Tensor, grad: Tensor
) -> Results:
    out, counts = kernels.scatter(src, index, len(grad), reduction)
    saved = counts if reduction == MEAN else None, src if reduction == MAX else None
    yield "output", out
    yield "gradient", kernels.scatter_backward(grad, index, *saved, reduction)
