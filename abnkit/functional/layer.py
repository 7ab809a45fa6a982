"""Runs one call of a layer: decides what is saved and what is overwritten."""

import warnings
from typing import Any

import torch
from torch import Tensor

from abnkit.functional.autograd import Plan, apply_node
from abnkit.functional.call import LayerCall, Options, absolute_scale, needs_gradient
from abnkit.functional.checks import check_tensors, one_value_error
from abnkit.functional.kept_channels import plan_kept_channels
from abnkit.functional.native import run_if_ordinary
from abnkit.functional.plain import plain_layer
from abnkit.functional.saving import bits_to_save, is_overwritable
from abnkit.functional.subclasses import is_subclass, run_on_subclasses
from abnkit.ops.activations import ACTIVATIONS
from abnkit.ops.backends import backend_for
from abnkit.ops.dispatch import is_concrete, plain_ops_needed
from abnkit.ops.layout import dense, is_dense
from abnkit.remat.scope import may_be_run_again


def run_layer(call: LayerCall) -> Tensor:
    x, options = call.x, call.options
    if not torch.compiler.is_compiling():
        if (out := run_if_ordinary(call, call.running.skipped)) is not None:
            return out
        if any(map(is_subclass, call[:4])):
            return run_on_subclasses(lambda *plain: run_layer(with_tensors(call, plain)), *call[:4])
    check_tensors(call)
    if options.training and x.numel() == x.size(1):
        raise one_value_error(options.owner, f"an input of shape {tuple(x.shape)}")
    if plain_ops_needed():
        return plain_layer(with_scale(call))
    if not is_dense(x):
        call = call._replace(x=dense(x))
    plan = plan_call(call, differentiable=needs_gradient(call))
    return apply_node([with_scale(call)], [plan])[0]


def with_tensors(call: LayerCall, tensors: tuple[Any, ...]) -> LayerCall:
    return LayerCall._make((*tensors, *call[4:]))


def with_scale(call: LayerCall) -> LayerCall:
    absolute = call.options.absolute
    return call._replace(weight=scale_of(call.weight, call.options)) if absolute else call


def plan_call(call: LayerCall, differentiable: bool) -> Plan:
    x, invert, keep = call.x, call.invert and call.options.invertible, None
    if invert and differentiable:
        keep = plan_kept_channels(call)
        invert = keep is not None
    overwrite = invert and call.inplace and _may_overwrite(x, call.residual)
    if keep is not None or not (differentiable and is_concrete(x)):
        return Plan(keep, overwrite)
    return Plan(keep, overwrite, bits_to_save(call, backend_for(x.device)))


def _may_overwrite(x: Tensor, residual: Tensor | None) -> bool:
    # Under torch.compile, overwriting a graph input silently gives a wrong gradient.
    if not is_concrete(x) or not (residual is None or is_concrete(residual)):
        return False
    return is_overwritable(x, residual) and not may_be_run_again()


def scale_of(weight: Tensor | None, options: Options) -> Tensor | None:
    if weight is None or not options.absolute:
        return weight
    return absolute_scale(weight, options.eps)


def warn_not_invertible(options: Options) -> None:
    if torch.compiler.is_compiling():
        return
    activation = ACTIVATIONS[options.activation]
    name = activation.name + (" with activation_param=0" if activation.inverse else "")
    # The text names no layer, so Python shows it once for a whole model.
    warnings.warn(
        f"{name} has no inverse, so an in-place layer keeps its input, as ABN does. Results are "
        "right, but it saves no memory. To save it with any activation, use abnkit.convert(model) "
        "or abnkit.recompute(). ABN in place of the in-place layer silences this warning.",
        stacklevel=1,
    )
