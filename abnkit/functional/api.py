"""Defines `abn` and `inplace_abn`, the functional forms of the BatchNorm layers."""

from torch import Tensor

from abnkit.functional.call import LayerCall, checked_options
from abnkit.functional.layer import run_layer, warn_not_invertible
from abnkit.ops import Running


def abn(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float | None = None,
    *,
    residual: Tensor | None = None,
    scale: str | None = None,
) -> Tensor:
    """Computes `act(bn(x) + residual)` and saves `x` for backward. See `abnkit.ABN`.

    In training it updates the running statistics, if given. They must be float32 or float64.
    """
    options = checked_options("abn", training, momentum, eps, activation, activation_param, scale)
    return run_layer(
        LayerCall(x, residual, weight, bias, Running(running_mean, running_var), options)
    )


def inplace_abn(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    training: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
    activation: str = "leaky_relu",
    activation_param: float | None = None,
    *,
    residual: Tensor | None = None,
    scale: str | None = None,
    inplace: bool = False,
) -> Tensor:
    """Does what `abn` does, but saves its output in place of `x`. See `abnkit.InPlaceABN`."""
    options = checked_options(
        "inplace_abn", training, momentum, eps, activation, activation_param, scale
    )
    if not options.invertible:
        warn_not_invertible(options)
    running = Running(running_mean, running_var)
    return run_layer(
        LayerCall(x, residual, weight, bias, running, options, invert=True, inplace=inplace)
    )
