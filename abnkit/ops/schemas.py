"""The ops that every backend provides. C is the number of channels.

`x`, `out` and `saved` are dense, either planar or interleaved (see layout.py). `residual` and
`grad` have their shape, in any layout and float dtype. `activation` indexes ACTIVATIONS.

moments(x)
    Float64 (3, C): count, mean, and the sum of squared deviations.

forward(...) -> table, kept, slots
    Writes `act(bn(x) + residual)` to `out`, which may be `x`.
    In training it normalises by `moments`, or by the batch's own if none are given, and updates
    the running statistics: `momentum=None` is the cumulative average, `batches` is
    `num_batches_tracked`, and `skipped`, int64 (C + 1), counts the non-finite batches left out by
    each channel and then by any.
    `table` is float64 (4, C): the mean, inv_std, weight and bias that were used. The other ops
    read it and never the parameters, which may have been changed or freed since.
    With a `keep_limit`, backward will start from `out`, so the input of each channel whose
    inversion would magnify rounding errors by more than that is returned in `kept`,
    (outer, K, inner). `slots`, int32 (C), gives each channel's place there, or INVERTED.
    K is the number of such channels, which a GPU has to wait for, unless a `capacity` fixes it.
    Then the worst channels get the slots. The rest are MARGINAL up to GAIN_MARGIN times the limit,
    and beyond it OVER_CAPACITY, for which backward is inaccurate. A GPU gives no slot to a
    CONSTANT channel, whose normalised input backward takes as 0. It marks a batch's channels
    NOT_FINITE if it is, since that says nothing of the capacity that the next needs.
    With `bits`, it leaves backward one of the forms of packing.py. That needs `can_pack(x)`, an
    `out` that is not `x`, and no `keep_limit`. With 1, for an activation that is made of straight
    pieces and has a kink, `kept` is the sides. With 8, it is the scales, and the codes come back
    in place of `slots`.

statistics(...) -> table
    The first half of `forward`: it makes the table and updates the running statistics.

write(...) -> sides or scales, codes
    The second half: it writes the output for that table to `out`. With `bits`, it packs too.

backward_sums(...)
    Float64 (3, C): count, and the gradients of bias and weight. It starts from one of these:
        saved    kept      slots   residual
        input    None      None    as in forward
        output   channels  given   as in forward
        input    sides     None    not read
        codes    scales    None    not read if the activation is made of straight pieces
    With codes, `grad` has the layer's dtype.

backward(...) -> grad_x, grad_residual, grad_weight, grad_bias
    The first two if `wanted`, and the others if given a dtype. `sums` stands in for the batch's
    own sums in grad_x. There is no grad_residual if none is given, unless the form is packed.

A batch on one device needs only forward and backward. A batch spread over ranks adds up
`moments` and `backward_sums` first.

rebuild(...) -> out
    The output of the forward that gave `table`, bit for bit.

pack(...) -> out, codes, scales
    `rebuild`, and what that forward gives with 8 bits.

unpack(...) -> out
    `rebuild` from the packed input, so approximate.
"""

from functools import cache

import torch

INVERTED, OVER_CAPACITY, CONSTANT, NOT_FINITE, MARGINAL = -1, -2, -3, -4, -6
GAIN_MARGIN = 1.4
FEWEST_TO_INVERT = 8  # values a channel, in training

_SETTINGS = (
    "bool training, float? momentum, float eps, int activation, float param, float? keep_limit, "
    "int? capacity, int bits=0"
)
_RUNNING = (
    "Tensor(b!)? running_mean, Tensor(c!)? running_var, Tensor(d!)? batches, Tensor(e!)? skipped"
)
_OPERANDS = "Tensor? residual, Tensor table"
_ACTIVATION = "int activation, float param"
_SAVED = f"Tensor grad, Tensor saved, {_OPERANDS}, Tensor? kept, Tensor? slots, {_ACTIVATION}"

SCHEMAS = {
    "moments": "(Tensor x) -> Tensor",
    "forward": (
        "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? moments, "
        f"Tensor(a!) out, {_RUNNING}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
    ),
    "statistics": (
        f"(Tensor x, Tensor? weight, Tensor? bias, Tensor? moments, {_RUNNING}, bool training, "
        "float? momentum, float eps) -> Tensor"
    ),
    "write": (
        f"(Tensor x, {_OPERANDS}, {_ACTIVATION}, Tensor(a!) out, int bits) -> (Tensor?, Tensor?)"
    ),
    "backward_sums": f"({_SAVED}) -> Tensor",
    "backward": (
        f"({_SAVED}, Tensor? sums, bool training, bool[2] wanted, ScalarType? weight_dtype, "
        "ScalarType? bias_dtype) -> (Tensor?, Tensor?, Tensor?, Tensor?)"
    ),
    "rebuild": f"(Tensor x, {_OPERANDS}, {_ACTIVATION}) -> Tensor",
    "pack": f"(Tensor x, {_OPERANDS}, {_ACTIVATION}) -> (Tensor, Tensor, Tensor)",
    "unpack": (
        f"(Tensor codes, {_OPERANDS}, Tensor scales, {_ACTIVATION}, ScalarType dtype) -> Tensor"
    ),
}

# `forward` for tracers, returning `out` and new running statistics instead of writing to them.
# Inductor loses track of the data-dependent size of `kept` in an op that mutates.
PURE_FORWARD = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? moments, "
    "Tensor? running_mean, Tensor? running_var, Tensor? batches, Tensor? skipped, "
    f"{_SETTINGS}) -> ({', '.join(['Tensor'] * 8)})"
)

TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)


@cache
def define_ops(namespace: str) -> torch.library.Library:
    """Declares the ops in a namespace. The cache keeps the declarations alive."""
    library = torch.library.Library(namespace, "DEF")
    for name, schema in SCHEMAS.items():
        library.define(name + schema, tags=TAGS)
    return library
