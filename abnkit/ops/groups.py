"""The ops of group and instance norms, which every backend provides.

Tensors are as in schemas.py. A call is described by two float64 tables, which later ops read in
place of the parameters:

statistics   (2, N, groups): mean and inv_std. With 1 for N, the whole batch shares them, which is
             how a BatchNorm comes by these kernels' PReLU.
affine       (2, C): weight and bias. A third row is a PReLU's slope, which replaces the `param`
             of leaky_relu.

group_forward(...) -> out, statistics, affine
    `out` is `act(norm(x) + residual)`, or None unless it `writes`.
group_write(...) -> scales, codes
    Writes the output for the tables to `out`. With 8 `bits`, it packs as `group_pack` does.
group_rebuild(...) -> out
    The output of the forward that gave the tables, bit for bit.
group_pack(...) -> out, codes, scales
    `group_rebuild`, and the 8-bit form of packing.py. The codes hold normalised values, so
    BatchNorm's `unpack` reads them, with the table that `as_table` gives.
group_backward(...) -> grad_x, grad_residual, grad_weight, grad_bias, grad_slope
    The first two if `wanted`, and the others, each (C), if given a dtype. Unless `training`, the
    statistics are constants. With `scales`, `x` is the codes, as in BatchNorm's `backward`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.ops import fake, group_reference
from abnkit.ops.backends import checking_memory
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.families import OpFamily
from abnkit.ops.group_first_use import disagreement
from abnkit.ops.schemas import TAGS

_OPERANDS = "Tensor x, Tensor? residual, Tensor statistics, Tensor affine"
_ACTIVATION = "int activation, float param"

SCHEMAS = {
    "group_forward": (
        "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? slope, SymInt groups, "
        f"float eps, {_ACTIVATION}, bool writes) -> (Tensor?, Tensor, Tensor)"
    ),
    "group_write": f"({_OPERANDS}, {_ACTIVATION}, Tensor(a!) out, int bits) -> (Tensor?, Tensor?)",
    "group_rebuild": f"({_OPERANDS}, {_ACTIVATION}) -> Tensor",
    "group_pack": f"({_OPERANDS}, {_ACTIVATION}) -> (Tensor, Tensor, Tensor)",
    "group_backward": (
        f"(Tensor grad, {_OPERANDS}, Tensor? scales, {_ACTIVATION}, bool training, "
        "bool[2] wanted, ScalarType? weight_dtype, ScalarType? bias_dtype, "
        f"ScalarType? slope_dtype) -> ({', '.join(['Tensor?'] * 5)})"
    ),
}


class GroupKernels(NamedTuple):
    forward: Callable[..., Any]
    write: Callable[..., Any]
    rebuild: Callable[..., Tensor]
    pack: Callable[..., Any]
    backward: Callable[..., Any]


def group_kernels_for(x: Tensor) -> GroupKernels:
    if not is_concrete(x):
        return _TRACEABLE
    return _FAKE if x.is_meta else FAMILY.on(x.device)


def _fake_forward(x: Tensor, *arguments: Any) -> tuple[Tensor | None, ...]:
    slope, groups, writes = arguments[3], arguments[4], arguments[-1]
    return (
        torch.empty_like(x) if writes else None,
        x.new_empty((2, x.size(0), groups), dtype=torch.float64),
        x.new_empty((2 if slope is None else 3, x.size(1)), dtype=torch.float64),
    )


def _fake_backward(
    grad: Tensor, x: Tensor, residual: Tensor | None, *arguments: Any
) -> tuple[Tensor | None, ...]:
    wanted, *dtypes = arguments[-4:]
    is_coded = x.dtype == torch.uint8
    inputs = wanted[0], wanted[1] and (residual is not None or is_coded)
    full = grad.dtype if is_coded else x.dtype
    return (
        *(torch.empty_like(x, dtype=full) if wants else None for wants in inputs),
        *(None if dtype is None else x.new_empty(x.size(1), dtype=dtype) for dtype in dtypes),
    )


def _register_traceable_ops() -> None:
    def on_backend(index: int) -> Callable[..., Any]:
        return lambda first, *rest: FAMILY.on(first.device)[index](first, *rest)

    library = FAMILY.library("abnkit")
    for index, name in enumerate(SCHEMAS):
        library.impl(name, on_backend(index), "CompositeExplicitAutograd")
        torch.library.register_fake(f"abnkit::{name}", _FAKE[index], lib=library)


_FAKE = GroupKernels(_fake_forward, fake.write, fake.rebuild, fake.pack, _fake_backward)
_REFERENCE = GroupKernels(
    *(checking_memory(getattr(group_reference, name)) for name in GroupKernels._fields)
)
FAMILY = OpFamily("group norm", SCHEMAS, TAGS, GroupKernels, _REFERENCE, disagreement)
_register_traceable_ops()
_TRACEABLE = FAMILY.native("abnkit")
