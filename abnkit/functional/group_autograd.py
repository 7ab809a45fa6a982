"""The autograd function behind group and instance norms, and behind any norm with a PReLU."""

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit._torch_private import is_wrapper
from abnkit.functional.call import Options
from abnkit.functional.checks import double_backward_error, modified_error
from abnkit.functional.gradients import Gradients, Part, Saved, after_writes
from abnkit.functional.saved_form import residual_to_save
from abnkit.ops import group_reference, kernels_for
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.groups import group_kernels_for
from abnkit.ops.layout import dense
from abnkit.ops.packing import as_packed, can_pack_groups
from abnkit.remat.scope import Scope, enclosing_hooks
from abnkit.remat.version_check import VersionCheck


class GroupCall(NamedTuple):
    """`act(norm(x) + residual)` on one device."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    slope: Tensor | None  # a PReLU's, one or one a channel, in place of leaky_relu's parameter
    groups: int
    options: Options
    dtype: torch.dtype  # of the output
    statistics: Tensor | None = None  # a BatchNorm's: constants, unless `options.training`


def apply_group_node(call: GroupCall, scope: Scope | None) -> Tensor:
    out: Tensor = ActivatedGroupNorm.apply(*call, scope)
    # Hooks turn off autograd's check of saved tensors. A scope checks what it is told of.
    if is_concrete(out) and scope is None and out.grad_fn and enclosing_hooks() is not None:
        tensors = (t for t in call[:2] if t is not None and is_concrete(t))
        out.grad_fn.version_checks = [*map(VersionCheck, tensors)]  # type: ignore[attr-defined]
    return out


def plain_group_layer(call: GroupCall) -> Tensor:
    """As ordinary operations, for export, tracing, `torch.func` and double backward."""
    x, options, statistics = _widened(call.x, call.dtype), call.options, call.statistics
    if statistics is None or options.training:
        samples = x.size(0) if statistics is None else statistics.size(1)
        statistics = group_reference.statistics_of(x, samples, call.groups, options.eps)
    affine = group_reference.affine_of(x, call.weight, call.bias, _by_channel(call.slope, x))
    activation = options.activation, options.param
    return group_reference.output(x, call.residual, statistics, affine, *activation).to(call.dtype)


class ActivatedGroupNorm(torch.autograd.Function):
    """Backward reads the tables. It has the parameters for their dtypes and for double backward."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        slope: Tensor | None,
        groups: int,
        options: Options,
        dtype: torch.dtype,
        statistics: Tensor | None,
        scope: Scope | None,
    ) -> Tensor:
        parameters = weight, bias, _by_channel(slope, x)
        activation = options.activation, options.param
        kernels, source, scales = group_kernels_for(x), x, None
        rebuild = partial(_rebuild, *activation, dtype)
        if statistics is not None:
            affine = group_reference.affine_of(x, *parameters)
            out = rebuild(x, residual, statistics, affine)
        else:
            wide = _widened(x, dtype)
            packs = bool(scope and scope.bits and slope is None and can_pack_groups(wide))
            out, statistics, affine = kernels.forward(
                wide, residual, *parameters, groups, options.eps, *activation, not packs
            )
            if packs:
                out, source, scales = kernels.pack(wide, residual, statistics, affine, *activation)
            out, ctx.wide = out.to(dtype), wide.dtype
        bits = 0 if scales is None else 8
        needed = residual if scope is None else residual_to_save(residual, options, bits)
        saved = source, needed, weight, bias, slope, statistics, affine, scales
        ctx.save_for_backward(*saved)
        ctx.options, ctx.output = options, None
        if scope is not None:
            sources = x, residual, statistics, affine
            if scales is not None:
                rebuild, sources = (
                    partial(_unpack, *activation, ctx.wide, dtype),
                    (source, residual, affine, scales),
                )
            # Weakly, since a node's attributes outlive its backward.
            ctx.output = weakref.ref(scope.announce(out, rebuild, sources, saved))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        options, wanted = ctx.options, ctx.needs_input_grad[:5]
        if torch.compiler.is_compiling():
            return *_gradients(grad, ctx.saved_tensors, options, wanted), *[None] * 5
        saved = _unmodified(ctx)
        output = ctx.output and ctx.output()
        part = Part(grad, Saved(*saved[:4], *saved[6:]), options)
        grad, _, options = after_writes(part, output, False)
        if part.saved.is_coded:
            if torch.is_grad_enabled():
                raise double_backward_error(options.owner, False)
            grad = grad.to(ctx.wide)
        find = _differentiable_gradients if torch.is_grad_enabled() else _gradients
        return *find(grad, saved, options, wanted), *[None] * 5


def _widened(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The kernels write their input's dtype, so a wider output needs a wider input."""
    return x if x.dtype == dtype else x.to(torch.promote_types(x.dtype, dtype))


def _by_channel(slope: Tensor | None, x: Tensor) -> Tensor | None:
    return None if slope is None else slope.expand(x.size(1))


def _rebuild(activation: int, param: float, dtype: torch.dtype, x: Tensor, *rest: Any) -> Tensor:
    return group_kernels_for(x).rebuild(_widened(x, dtype), *rest, activation, param).to(dtype)


def _unpack(
    activation: int, param: float, wide: torch.dtype, dtype: torch.dtype, *sources: Any
) -> Tensor:
    codes, residual, affine, scales = sources
    operands = codes, residual, group_reference.as_table(affine), scales
    out: Tensor = kernels_for(codes).unpack(*operands, activation, param, wide)
    return out.to(dtype)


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
    x = dense(_widened(x, grad.dtype)) if scales is None else as_packed(x, scales)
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
    settings = statistics.size(2), options, grad.dtype, statistics
    assert aliases[0] is not None
    out = plain_group_layer(GroupCall(aliases[0], aliases[1], weight, bias, slope, *settings))
    pairs = list(zip(aliases, wanted, strict=True))
    targets = [alias for alias, wants in pairs if wants and alias is not None]
    found = iter(torch.autograd.grad(out, targets, grad, create_graph=True) if targets else ())
    return tuple(
        (grad if alias is None else next(found)) if wants else None for alias, wants in pairs
    )
