"""Declares the ops of group and instance norms, which every backend provides.

Tensors are as in schemas.py. Forward returns two float64 tables, which later ops read in place of
the parameters:

statistics   (2, N, groups) holds mean and inv_std. If N is 1, the whole batch shares them. That
             lets a BatchNorm that is followed by a PReLU use these kernels.
affine       (2, C) holds weight and bias. A third row is a PReLU's slope, which replaces the
             `param` of leaky_relu.

group_forward(...) -> out, statistics, affine
    `out` is `act(norm(x) + residual)` if `writes` is true, and else None.
group_write(...) -> scales, codes
    Writes the output for the tables to `out`. With 8 `bits`, it packs as `group_pack` does.
group_rebuild(...) -> out
    Returns the output of the forward that gave the tables, bit for bit.
group_pack(...) -> out, codes, scales
    Does the same, and also returns the input in the 8-bit form of packing.py. The codes hold
    normalised values, so BatchNorm's `unpack` can read them, with the table from `as_table`.
group_backward(...) -> grad_x, grad_residual, grad_weight, grad_bias, grad_slope
    Returns the first two if `wanted`, and the others, each (C), if they are given a dtype. Unless
    `training`, the statistics are constants. If `scales` are given, `x` is the codes.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from abnkit.ops import fake, group_reference
from abnkit.ops.backends import checking_memory
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.families import OpFamily
from abnkit.ops.schemas import define_traceable_ops
from abnkit.ops.self_check import group_norm_cases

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


def _on_backend(name: str) -> Callable[..., Any]:
    return lambda first, *rest: getattr(FAMILY.on(first.device), name)(first, *rest)


_NAMES = GroupKernels._fields
_FAKE = GroupKernels(fake.group_forward, fake.write, fake.rebuild, fake.pack, fake.group_backward)
_REFERENCE = GroupKernels(*(checking_memory(getattr(group_reference, name)) for name in _NAMES))
_TRACEABLE = GroupKernels(*define_traceable_ops(SCHEMAS, map(_on_backend, _NAMES), _FAKE))
FAMILY = OpFamily("group norm", SCHEMAS, GroupKernels, _REFERENCE, group_norm_cases)
