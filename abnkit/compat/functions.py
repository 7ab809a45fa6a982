"""Replaces `inplace_abn.functions`."""

from typing import Any

import torch
from torch import Tensor

from abnkit.functional.call import LayerCall, checked_options
from abnkit.functional.layer import run_layer, warn_not_invertible
from abnkit.functional.synced import run_synced_layer
from abnkit.ops import Running
from abnkit.sync.groups import Group, GroupChoice

__all__ = ["ACT_ELU", "ACT_LEAKY_RELU", "ACT_NONE", "ACT_RELU", "inplace_abn", "inplace_abn_sync"]

# Older copies of the package have these.
ACT_RELU, ACT_LEAKY_RELU, ACT_ELU, ACT_NONE = "relu", "leaky_relu", "elu", "none"


def inplace_abn(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
) -> Tensor:
    """Calls `abnkit.functional.inplace_abn` with `scale="abs"` and `inplace=True`."""
    settings = (training, momentum, eps, activation, activation_param)
    return run_layer(_call("inplace_abn", x, weight, bias, running_mean, running_var, *settings))


def inplace_abn_sync(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float = 0.01,
    group: Group = None,
) -> Tensor:
    """Runs `inplace_abn` with the statistics of all ranks in `group`, by default the world."""
    settings = (training, momentum, eps, activation, activation_param)
    call = _call("inplace_abn_sync", x, weight, bias, running_mean, running_var, *settings)
    return run_synced_layer(call, GroupChoice(group), None) if training else run_layer(call)


class InPlaceABN:
    """Replaces inplace_abn's autograd function, for code that calls its `apply`."""

    @staticmethod
    def apply(*arguments: Any) -> Tensor:
        """Takes the arguments of `inplace_abn`, then optionally a group and its size."""
        group, size = (*arguments[10:], None, None)[:2]
        if group is None if size is None else size == 1:
            return inplace_abn(*arguments[:10])
        return inplace_abn_sync(*arguments[:10], group=group)  # type: ignore[misc]


class InPlaceABNSync:
    """Replaces the autograd function of older copies, which synchronises all ranks."""

    @staticmethod
    def apply(*arguments: Any) -> Tensor:
        """Takes the arguments of `inplace_abn`, and ignores `equal_batches` after them."""
        return inplace_abn_sync(*arguments[:10])


def activation_name(activation: str) -> str:
    return "identity" if activation == "none" else activation


def _call(
    name: str,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor | None,
    var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    activation: str,
    param: float,
) -> LayerCall:
    options = checked_options(
        name, training, momentum, eps, activation_name(activation), param, "abs"
    )
    if not options.invertible:
        warn_not_invertible(options)
    if not training:
        # The caller's .half() may have cast these buffers. That is safe if they are only read.
        mean, var = _widened(mean), _widened(var)
    return LayerCall(x, None, weight, bias, Running(mean, var), options, invert=True, inplace=True)


def _widened(statistic: Tensor | None) -> Tensor | None:
    if isinstance(statistic, Tensor) and statistic.dtype in (torch.float16, torch.bfloat16):
        return statistic.float()
    return statistic
