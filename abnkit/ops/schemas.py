"""Declares the BatchNorm ops that every backend provides. C is the number of channels.

`x`, `out` and `saved` are contiguous or channels-last. `residual` and `grad` have their shape, in
any layout and float dtype. `activation` is an index into ACTIVATIONS.

moments(x) -> float64 (3, C)
    Returns each channel's count, mean, and sum of squared deviations.

forward(...) -> table, kept, slots
    Writes `act(bn(x) + residual)` to `out`, which may be `x`.

    In training it normalises by `moments`, or by the batch's own if none are given, and updates
    the running statistics. `momentum=None` gives the cumulative average, and `batches` is
    `num_batches_tracked`. `skipped`, int64 (C + 1), counts the non-finite batches that each
    channel has left out, and then those that any channel has.

    `table`, float64 (4, C), holds the mean, inv_std, weight and bias that were used. Later ops
    read it and never the parameters, which may have been changed or freed since.

    A `keep_limit` says that backward will invert `out`. If that would magnify a channel's rounding
    errors by more than the limit, its input is returned in `kept`, (outer, K, inner). `slots`,
    int32 (C), gives each channel's index there, or INVERTED. K is the number of such channels, and
    the host waits for a GPU to count them. A `capacity` fixes K instead, and the worst channels
    get the slots. The other slots say why a channel has none:
        MARGINAL       It is within GAIN_MARGIN times the limit, so it can still be inverted.
        OVER_CAPACITY  It is beyond that, so backward would be inaccurate.
        CONSTANT       On a GPU, backward takes the normalised input of such a channel as 0.
        NOT_FINITE     The batch has inf or NaN, and says nothing of the next batch's needs.

    With `bits`, it returns one of the forms of packing.py. That needs `can_pack(x)`, an `out` that
    is not `x`, and no `keep_limit`. With 1, `kept` is the bit mask, and the activation must be
    piecewise linear with a kink. With 8, `kept` is the scales and `slots` is the codes.

statistics(...) -> table
    Does the first half of `forward`: it makes the table and updates the running statistics.

write(...) -> bit mask or scales, codes
    Does the second half: it writes the output for that table to `out`. With `bits`, it packs too.

backward_sums(...) -> float64 (3, C)
    Returns the count, and the gradients of bias and weight. It starts from one of these rows:
        saved    kept      slots   residual
        input    None      None    as in forward
        output   channels  given   as in forward
        input    bit mask  None    not read
        codes    scales    None    not read if the activation is piecewise linear
    With codes, `grad` must have the layer's dtype.

backward(...) -> grad_x, grad_residual, grad_weight, grad_bias
    Returns the first two if `wanted`, and the others if they are given a dtype. `sums` replaces
    the batch's own sums in grad_x. grad_residual needs a residual or a packed form.

rebuild(...) -> out
    Returns the output of the forward that gave `table`, bit for bit.

pack(...) -> out, codes, scales
    Does what `rebuild` does, and also returns the input in 8 bits.

unpack(...) -> out
    Rebuilds the output, approximately, from the input in 8 bits.

A batch on one device needs only `forward` and `backward`. For a batch that is spread over ranks,
the caller first adds up the results of `moments` and of `backward_sums`.
"""

import threading
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

import torch

INVERTED, OVER_CAPACITY, CONSTANT, NOT_FINITE, MARGINAL = -1, -2, -3, -4, -6
GAIN_MARGIN = 1.4
FEWEST_TO_INVERT = 8  # in training, a channel with fewer values keeps its input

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

# Tracers get this form of `forward`, which returns `out` and new running statistics, because
# Inductor loses track of the data-dependent size of `kept` in an op that mutates.
PURE_FORWARD = (
    "(Tensor x, Tensor? residual, Tensor? weight, Tensor? bias, Tensor? moments, "
    "Tensor? running_mean, Tensor? running_var, Tensor? batches, Tensor? skipped, "
    f"{_SETTINGS}) -> ({', '.join(['Tensor'] * 8)})"
)

_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_declaring = threading.Lock()  # replicas may reach their GPUs at the same moment


def declared_ops(namespace: str, schemas: Mapping[str, str]) -> list[Any]:
    """Returns those ops of a namespace, and declares them at the first call."""
    with _declaring:
        return [_declared_op(namespace, name, schema) for name, schema in schemas.items()]


def define_traceable_ops(
    schemas: Mapping[str, str],
    implementations: Iterable[Callable[..., Any]],
    fakes: Iterable[Callable[..., Any]],
) -> list[Any]:
    """Defines and returns `abnkit::` ops, which run on any device and under `torch.compile`."""
    ops, library = declared_ops("abnkit", schemas), _library("abnkit")
    for name, implementation, fake in zip(schemas, implementations, fakes, strict=True):
        library.impl(name, implementation, "CompositeExplicitAutograd")
        torch.library.register_fake(f"abnkit::{name}", fake, lib=library)
    return ops


@cache
def _declared_op(namespace: str, name: str, schema: str) -> Any:
    _library(namespace).define(name + schema, tags=_TAGS)
    return getattr(getattr(torch.ops, namespace), name).default


@cache  # a library's declarations last only as long as it does
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")
