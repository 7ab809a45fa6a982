"""Runs one call of a layer: decides what is saved and what is overwritten."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from abnkit.functional.autograd import ActivatedBatchNorm
from abnkit.functional.checks import check_tensors, one_value_error
from abnkit.functional.gradients import Call
from abnkit.functional.kept_channels import plan_keeping
from abnkit.functional.options import Options
from abnkit.functional.overwriting import may_overwrite
from abnkit.functional.plain import plain_layer
from abnkit.ops import Running
from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.dispatch import is_concrete, plain_ops_needed
from abnkit.ops.formulas import wide_dtype
from abnkit.ops.layout import dense
from abnkit.remat.guards import unguarded
from abnkit.remat.scope import active_scope, enclosing_hooks
from abnkit.remat.storages import before_write
from abnkit.remat.version_check import VersionCheck


def run_layer(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    options: Options,
    invert: bool = False,
    inplace: bool = False,
) -> Tensor:
    """With `invert`, saves the output if the activation allows. `inplace` also overwrites `x`."""
    with unguarded():
        check_tensors(x, residual, weight, bias, running, options)
        if options.training and x.numel() == x.size(1):
            raise one_value_error(options.owner, f"an input of shape {tuple(x.shape)}")
        if plain_ops_needed():
            return plain_layer(x, residual, scale_of(weight, options), bias, running, options)

        differentiable = needs_gradient(x, residual, weight, bias)
        call = plan_call(
            dense(x), residual, weight, bias, running, options, invert, inplace, differentiable
        )
        out: Tensor = ActivatedBatchNorm.apply(*call, None, None)
        if torch.compiler.is_compiling():
            return out[0]
        add_version_checks([call], [out])
        return out


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def plan_call(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    options: Options,
    invert: bool,
    inplace: bool,
    differentiable: bool,
) -> Call:
    invert = invert and options.invertible
    keep = None
    if invert and differentiable:
        keep = plan_keeping(x, residual, weight if running.mean is None else running.mean, options)
        invert = keep is not None
    overwrite = invert and inplace and may_overwrite(x, residual)
    if overwrite:
        before_write(x)
    scope = active_scope() if differentiable and is_concrete(x) else None
    weight = scale_of(weight, options)
    return Call(x, residual, weight, bias, running, options, keep, overwrite, scope)


def add_version_checks(calls: Sequence[Call], outs: Sequence[Tensor]) -> None:
    """Stands in for autograd's check of one node's saved tensors, where hooks turn that off."""
    node = outs[0].grad_fn
    if node is None or not is_concrete(outs[0]) or enclosing_hooks() is None:
        return
    node.version_checks = [  # type: ignore[attr-defined]
        VersionCheck(tensor)
        for call, out in zip(calls, outs, strict=True)
        if call.scope is None  # a scope checks what it is told of
        for tensor in (call.x if call.keep is None else out, call.residual)
        if tensor is not None and is_concrete(tensor)
    ]


def scale_of(weight: Tensor | None, options: Options) -> Tensor | None:
    if weight is None or not options.absolute:
        return weight
    return absolute_scale(weight, options.eps)


def absolute_scale(weight: Tensor, eps: float) -> Tensor:
    """|weight| + eps, with slope 1 at zero, so that weights which start there can leave it."""
    wide = weight.to(wide_dtype(weight.dtype))
    return torch.where(wide < 0, -wide, wide) + eps


def warn_not_invertible(options: Options) -> None:
    activation = ACTIVATIONS[options.activation]
    name = activation.name + (" with activation_param=0" if activation.inverse else "")
    # The text names no layer, so Python shows it once for a whole model.
    warnings.warn(
        f"{name} has no inverse, so an in-place layer keeps its input, as ABN does. Results are "
        "right, but it saves no memory. To save it with any activation, use abnkit.convert(model) "
        "or abnkit.recompute(). ABN in place of the in-place layer silences this warning.",
        stacklevel=1,
    )
