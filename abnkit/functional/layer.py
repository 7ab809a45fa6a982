"""Runs one call of a layer: decides what is saved and what is overwritten."""

import warnings

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit.functional.autograd import Plan, apply_node
from abnkit.functional.call import LayerCall, Options
from abnkit.functional.checks import check_tensors, one_value_error
from abnkit.functional.kept_channels import plan_kept_channels
from abnkit.functional.plain import plain_layer
from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.dispatch import is_concrete, plain_ops_needed
from abnkit.ops.formulas import wide_dtype
from abnkit.ops.layout import dense, is_dense
from abnkit.remat.guards import unguarded
from abnkit.remat.scope import active_scope, may_be_run_again
from abnkit.remat.storages import before_write


def run_layer(call: LayerCall) -> Tensor:
    x, options = call.x, call.options
    with unguarded():
        check_tensors(call)
        if options.training and x.numel() == x.size(1):
            raise one_value_error(options.owner, f"an input of shape {tuple(x.shape)}")
        if plain_ops_needed():
            return plain_layer(with_scale(call))
        if not is_dense(x):
            call = call._replace(x=dense(x))
        plan = plan_call(call, differentiable=needs_gradient(call))
        return apply_node(with_scale(call), plan)


def with_scale(call: LayerCall) -> LayerCall:
    absolute = call.options.absolute
    return call._replace(weight=scale_of(call.weight, call.options)) if absolute else call


def needs_gradient(call: LayerCall) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in call[:4])


def plan_call(call: LayerCall, differentiable: bool) -> Plan:
    x, invert, keep = call.x, call.invert and call.options.invertible, None
    if invert and differentiable:
        keep = plan_kept_channels(call)
        invert = keep is not None
    overwrite = invert and call.inplace and _may_overwrite(x, call.residual)
    if overwrite:
        before_write(x)
    scope = active_scope() if differentiable and is_concrete(x) else None
    return Plan(keep=keep, overwrite=overwrite, scope=scope)


def _may_overwrite(x: Tensor, residual: Tensor | None) -> bool:
    """If not, the layer writes to a new tensor, and holds just as little for backward."""
    # Under torch.compile, overwriting a graph input gives a wrong gradient without a word.
    if not is_concrete(x):
        return False
    if x.requires_grad and (x.is_leaf or not torch.is_grad_enabled()):
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    # Autograd does not track views under inference_mode, so look at the storage too.
    storage = x.untyped_storage()
    if private.is_view(x) or storage.nbytes() != x.nbytes:
        return False
    if residual is not None and (not is_concrete(residual) or _overlap(x, residual)):
        return False
    return not may_be_run_again()


def _overlap(x: Tensor, other: Tensor) -> bool:
    if x.is_meta:
        return x.untyped_storage() is other.untyped_storage()
    # By address, since tensors made from one NumPy array share memory but not a storage.
    storage = other.untyped_storage()
    start = storage.data_ptr()
    return start < x.data_ptr() + x.nbytes and x.data_ptr() < start + storage.nbytes()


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
