"""Defines the autograd function of group and instance norms.

Any norm with a PReLU uses its backward.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit._torch_private import is_wrapper
from abnkit.functional.call import Options
from abnkit.functional.checks import double_backward_error
from abnkit.functional.gradients import Gradients
from abnkit.functional.plain import differentiable_gradients
from abnkit.functional.saving import record_versions, unmodified_tensors
from abnkit.ops import group_reference
from abnkit.ops.groups import group_kernels_for
from abnkit.ops.layout import dense
from abnkit.ops.packing import as_packed


class GroupCall(NamedTuple):
    """Holds the arguments of `act(norm(x) + residual)` on one device."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    slope: Tensor | None  # a PReLU's weight, which replaces leaky_relu's parameter
    groups: int
    options: Options
    statistics: Tensor | None = None  # only a BatchNorm has these; in eval they are constants


def apply_group_node(call: GroupCall) -> Tensor:
    out: Tensor = ActivatedGroupNorm.apply(*call[:4], call.groups, call.options)
    record_versions(out, call[:2])
    return out


def plain_group_layer(call: GroupCall) -> Tensor:
    """Computes the layer with ordinary ops, for the same cases as plain.py."""
    x, options, statistics = call.x, call.options, call.statistics
    if statistics is None or options.training:
        samples = x.size(0) if statistics is None else statistics.size(1)
        statistics = group_reference.statistics_of(x, samples, call.groups, options.eps)
    slope = None if call.slope is None else call.slope.expand(x.size(1))
    affine = group_reference.affine_of(x, call.weight, call.bias, slope)
    activation = options.activation, options.param
    return group_reference.output(x, call.residual, statistics, affine, *activation).to(x.dtype)


class ActivatedGroupNorm(torch.autograd.Function):
    """Saves the input and two tables. It saves the parameters for the reasons that `Saved` does."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        groups: int,
        options: Options,
    ) -> Any:
        settings = groups, options.eps, options.activation, options.param
        out, *tables = group_kernels_for(x).forward(
            x, residual, weight, bias, None, *settings, True
        )
        ctx.save_for_backward(x, residual, weight, bias, None, *tables, None)
        ctx.options = options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        wanted = (*ctx.needs_input_grad[:4], False)
        if torch.compiler.is_compiling():
            return *_gradients(grad, ctx.saved_tensors, ctx.options, wanted), None
        return *group_backward(grad, unmodified_tensors(ctx, False), ctx.options, wanted), None


def group_backward(
    grad: Tensor, saved: Sequence[Any], options: Options, wanted: Sequence[bool]
) -> Gradients:
    """Returns the gradients of x, residual, weight, bias and slope.

    `saved` holds those five and the two tables. It ends with the scales if x is in 8 bits, and
    else with None.
    """
    if not torch.is_grad_enabled():
        return _gradients(grad, saved, options, wanted)
    *inputs, statistics, affine, scales = saved
    if scales is not None:
        raise double_backward_error(options.owner, False)

    def layer(*tensors: Any) -> Tensor:
        call = GroupCall._make((*tensors, statistics.size(2), options, statistics))
        return plain_group_layer(call)

    return differentiable_gradients(layer, grad, inputs, [*affine, None][:3], wanted)


def _gradients(
    grad: Tensor, saved: Sequence[Any], options: Options, wanted: Sequence[bool]
) -> Gradients:
    x, residual, weight, bias, slope, *tables, scales = saved
    # A hook that offloaded x may have changed its layout.
    x = dense(x) if scales is None else as_packed(x, scales)
    # In this case the residual was not saved, since its gradient is the output's.
    passes_on = residual is None and options.adds_last
    settings = options.activation, options.param, options.training
    operands: tuple[Any, ...] = grad, x, residual, *tables, scales, *settings
    if not torch.compiler.is_compiling() and is_wrapper(grad):  # as in a vectorized Jacobian
        found = group_reference.gradients(*operands)
    else:
        dtypes = [t.dtype if w else None for t, w in zip((weight, bias), wanted[2:4], strict=True)]
        # Autograd casts the slope's gradient to the slope's dtype.
        dtypes.append(torch.float64 if wanted[4] else None)
        inputs = wanted[0], wanted[1] and not passes_on
        found = group_kernels_for(x).backward(*operands, inputs, *dtypes)
    grad_x, grad_residual, grad_weight, grad_bias, grad_slope = found
    if passes_on:
        grad_residual = grad
    if grad_slope is not None:
        grad_slope = grad_slope.sum_to_size(slope.shape)
    found = grad_x, grad_residual, grad_weight, grad_bias, grad_slope
    return tuple(gradient if wants else None for gradient, wants in zip(found, wanted, strict=True))
