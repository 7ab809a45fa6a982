"""Defines group and instance norms as functions, and checks their arguments."""

import math
from functools import partial
from numbers import Integral

import torch
from torch import Tensor

from abnkit.functional.call import LayerCall, Options, checked_options
from abnkit.functional.checks import check_tensors
from abnkit.functional.group_autograd import GroupCall, apply_group_node, plain_group_layer
from abnkit.functional.naming import describe
from abnkit.functional.subclasses import is_subclass, run_on_subclasses
from abnkit.functional.taped import run_group_on_tape
from abnkit.ops import Running
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.ops.layout import dense
from abnkit.remat import engine


def group_norm_act(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "silu",
    activation_param: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `act(group_norm(x) + residual)`. See `abnkit.GroupNormAct`."""
    options = group_options("group_norm_act", eps, activation, activation_param)
    groups = positive_integer("group_norm_act", "num_groups", num_groups)
    return checked_group_layer(x, residual, weight, bias, groups, options)


def instance_norm_act(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float | None = None,
    *,
    residual: Tensor | None = None,
) -> Tensor:
    """Computes `act(instance_norm(x) + residual)`. See `abnkit.InstanceNormAct`."""
    options = group_options("instance_norm_act", eps, activation, activation_param)
    return checked_group_layer(x, residual, weight, bias, None, options)


def group_options(owner: object, eps: float, activation: str, param: float | None) -> Options:
    return checked_options(owner, True, None, eps, activation, param, None)


def positive_integer(owner: object, name: str, value: object) -> int:
    if not isinstance(value, int | Integral) or isinstance(value, bool) or int(value) < 1:
        raise ValueError(f"{describe(owner)}: {name} must be a positive integer, got {value!r}")
    return int(value)


def check_division(owner: object, channels: int, groups: int) -> None:
    if channels % groups:
        raise ValueError(
            f"{describe(owner)}: {channels} channels do not divide into {groups} groups. Use a "
            f"num_groups that divides them, such as {math.gcd(channels, groups)}"
        )


def checked_group_layer(
    x: Tensor,
    residual: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    groups: int | None,
    options: Options,
) -> Tensor:
    """Checks and runs one call. If `groups` is None, each channel is a group."""
    tensors, is_eager = (x, residual, weight, bias), not torch.compiler.is_compiling()
    if is_eager and any(map(is_subclass, tensors)):
        return run_on_subclasses(
            partial(checked_group_layer, groups=groups, options=options), *tensors
        )
    check_tensors(LayerCall(*tensors, Running(), options))
    groups = groups or x.size(1)
    check_division(options.owner, x.size(1), groups)
    if math.prod(x.shape[1:]) == groups:
        raise ValueError(
            f"{describe(options.owner)}: an input of shape {tuple(x.shape)} has one value to "
            "normalise in each group, so the output would not depend on it. Use a larger "
            "input, or a GroupNormAct with fewer groups"
        )
    call = GroupCall(*tensors, None, groups, options)
    if plain_ops_needed():
        return plain_group_layer(call)
    call = call._replace(x=dense(x))
    out = run_group_on_tape(call) if is_eager and engine.current_tape() is not None else None
    return apply_group_node(call) if out is None else out
