"""The autograd function of group and instance norms, and the gradients of any norm with a PReLU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit._torch_private import is_wrapper, saved_tensor_hooks
from abnkit.functional.call import Options
from abnkit.functional.checks import double_backward_error, modified_error
from abnkit.functional.gradients import Gradients
from abnkit.functional.version_check import VersionCheck
from abnkit.ops import group_reference
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.groups import group_kernels_for
from abnkit.ops.layout import dense
from abnkit.ops.packing import as_packed


class GroupCall(NamedTuple):
    """`act(norm(x) + residual)` on one device."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    slope: Tensor | None  # a PReLU's, one or one a channel, in place of leaky_relu's parameter
    groups: int
    options: Options
    statistics: Tensor | None = None  # a BatchNorm's: constants, unless `options.training`


def apply_group_node(call: GroupCall) -> Tensor:
    out: Tensor = ActivatedGroupNorm.apply(*call[:4], call.groups, call.options)
    # Hooks turn off autograd's check of saved tensors.
    if is_concrete(out) and out.grad_fn and saved_tensor_hooks() is not None:
        tensors = (t for t in call[:2] if t is not None and is_concrete(t))
        out.grad_fn.version_checks = [*map(VersionCheck, tensors)]  # type: ignore[attr-defined]
    return out


def plain_group_layer(call: GroupCall) -> Tensor:
    """Computes it with ordinary ops, for export, tracing, `torch.func` and double backward."""
    x, options, statistics = call.x, call.options, call.statistics
    if statistics is None or options.training:
        samples = x.size(0) if statistics is None else statistics.size(1)
        statistics = group_reference.statistics_of(x, samples, call.groups, options.eps)
    slope = None if call.slope is None else call.slope.expand(x.size(1))
    affine = group_reference.affine_of(x, call.weight, call.bias, slope)
    activation = options.activation, options.param
    return group_reference.output(x, call.residual, statistics, affine, *activation).to(x.dtype)


class ActivatedGroupNorm(torch.autograd.Function):
    """Backward reads the tables. It has the parameters for their dtypes and for double backward."""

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
        return *group_backward(grad, _unmodified(ctx), ctx.options, wanted), None


def group_backward(
    grad: Tensor, saved: Sequence[Any], options: Options, wanted: Sequence[bool]
) -> Gradients:
    """`saved` is x or its codes, residual, weight, bias, slope, the two tables, and any scales."""
    if not torch.is_grad_enabled():
        return _gradients(grad, saved, options, wanted)
    if saved[-1] is not None:
        raise double_backward_error(options.owner, False)
    return _differentiable_gradients(grad, saved, options, wanted)


def _unmodified(ctx: Any) -> tuple[Any, ...]:
    if any(check.modified() for check in getattr(ctx, "version_checks", ())):
        raise modified_error(ctx.options.owner, False)
    try:
        return tuple(ctx.saved_tensors)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise modified_error(ctx.options.owner, False) from error


def _gradients(
    grad: Tensor, saved: Sequence[Any], options: Options, wanted: Sequence[bool]
) -> Gradients:
    """Of x, residual, weight, bias and slope. Autograd casts each to its tensor's dtype."""
    x, residual, weight, bias, slope, *tables, scales = saved
    # A hook that offloaded it may have changed its layout.
    x = dense(x) if scales is None else as_packed(x, scales)
    passes_on = residual is None and options.adds_last  # then the residual was not saved
    settings = options.activation, options.param, options.training
    operands: tuple[Any, ...] = grad, x, residual, *tables, scales, *settings
    if not torch.compiler.is_compiling() and is_wrapper(grad):  # as in a vectorized Jacobian
        found = group_reference.gradients(*operands)
    else:
        dtypes = [t.dtype if w else None for t, w in zip((weight, bias), wanted[2:4], strict=True)]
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


def _differentiable_gradients(
    grad: Tensor, saved: Sequence[Any], options: Options, wanted: Sequence[bool]
) -> Gradients:
    """As `_gradients`, with a graph of their own."""
    # Aliases keep the derivatives partial where one input was computed from another.
    aliases = [None if tensor is None else tensor.view_as(tensor) for tensor in saved[:5]]
    statistics, affine = saved[5:7]
    # The values are forward's, whatever has happened to the parameters since.
    rows = [*affine, None][:3]
    weight, bias, slope = (
        None if tensor is None or row is None else row + (tensor - tensor.detach())
        for tensor, row in zip(aliases[2:], rows, strict=True)
    )
    settings = statistics.size(2), options, statistics
    assert aliases[0] is not None
    out = plain_group_layer(GroupCall(aliases[0], aliases[1], weight, bias, slope, *settings))
    pairs = list(zip(aliases, wanted, strict=True))
    targets = [alias for alias, wants in pairs if wants and alias is not None]
    found = iter(torch.autograd.grad(out, targets, grad, create_graph=True) if targets else ())
    return tuple(
        (grad if alias is None else next(found)) if wants else None for alias, wants in pairs
    )
