"""`inplace_abn.functions`."""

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
    """`abnkit.functional.inplace_abn` with `scale="abs"`."""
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
    """As `inplace_abn`, on the batch joined over `group`. None is the default group."""
    settings = (training, momentum, eps, activation, activation_param)
    call = _call("inplace_abn_sync", x, weight, bias, running_mean, running_var, *settings)
    return run_synced_layer(call, GroupChoice(group), None) if training else run_layer(call)


class InPlaceABN:
    """That package's autograd function, as far as its callers go."""

    @staticmethod
    def apply(*arguments: Any) -> Tensor:
        """Those of `inplace_abn`, then optionally a group and its size."""
        group, size = (*arguments[10:], None, None)[:2]
        if group is None if size is None else size == 1:
            return inplace_abn(*arguments[:10])
        return inplace_abn_sync(*arguments[:10], group=group)  # type: ignore[misc]


class InPlaceABNSync:
    """The autograd function of older copies, which joins all ranks."""

    @staticmethod
    def apply(*arguments: Any) -> Tensor:
        """Those of `inplace_abn`, then optionally `equal_batches`, which is not needed."""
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
    if not options.invertible and not torch.compiler.is_compiling():
        warn_not_invertible(options)
    if not training:
        # The caller owns these buffers, and its .half() takes them along. Reading them is safe.
        mean, var = _widened(mean), _widened(var)
    return LayerCall(x, None, weight, bias, Running(mean, var), options, invert=True, inplace=True)


def _widened(statistic: Tensor | None) -> Tensor | None:
    if isinstance(statistic, Tensor) and statistic.dtype in (torch.float16, torch.bfloat16):
        return statistic.float()
    return statistic
