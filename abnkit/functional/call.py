"""Describes one call of a layer, and checks its settings."""

import math
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from abnkit.functional.naming import describe
from abnkit.ops import Running
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.formulas import wide_dtype


class Options(NamedTuple):
    owner: object  # error messages name this: the module, or the function's name
    training: bool
    momentum: float | None
    eps: float
    activation: int
    param: float
    absolute: bool  # scale by |weight| + eps

    @property
    def adds_last(self) -> bool:
        """Returns whether there is no activation, so the residual's gradient is the output's."""
        return self.activation == CODES["identity"]

    @property
    def invertible(self) -> bool:
        return ACTIVATIONS[self.activation].inverse is not None and self.param > 0


class LayerCall(NamedTuple):
    """Holds the arguments of `act(bn(x) + residual)` on one device."""

    x: Tensor
    residual: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    running: Running
    options: Options
    invert: bool = False  # save the output in place of `x`, if the activation allows
    inplace: bool = False  # when it inverts, also write the output over `x`
    site: Any = None  # the engine's record of a converted norm, which fuses what follows it


def needs_gradient(call: LayerCall) -> bool:
    if not torch.is_grad_enabled():
        return False
    return call.x.requires_grad or any(t is not None and t.requires_grad for t in call[1:4])


def absolute_scale(weight: Tensor, eps: float) -> Tensor:
    """Returns |weight| + eps, with slope 1 at 0 so that a weight which starts there can learn."""
    wide = weight.to(wide_dtype(weight.dtype))
    return torch.where(wide < 0, -wide, wide) + eps


def checked_options(
    owner: object,
    training: bool,
    momentum: float | None,
    eps: float,
    activation: str,
    activation_param: float | None,
    scale: str | None,
) -> Options:
    given = momentum, eps, activation, activation_param, scale
    try:
        settings = (_checked if torch.compiler.is_compiling() else _checked_once)("a layer", *given)
    except (TypeError, ValueError):
        settings = None  # checking again below raises an error that names the layer
    return Options(owner, bool(training), *(settings or _checked(owner, *given)))


def _checked(
    owner: object,
    momentum: float | None,
    eps: float,
    activation: str,
    activation_param: float | None,
    scale: str | None,
) -> tuple[float | None, float, int, float, bool]:
    if not isinstance(activation, str) or activation not in CODES:
        raise ValueError(
            f"{describe(owner)}: unknown activation {activation!r}. Use one of {', '.join(CODES)}"
        )
    if scale not in (None, "signed", "abs"):
        raise ValueError(f"{describe(owner)}: scale must be 'signed', 'abs' or None, got {scale!r}")
    code = CODES[activation]
    default = ACTIVATIONS[code].default_param
    given = default if activation_param is None else activation_param
    param = 1.0 if default is None else _number(owner, "activation_param", given)
    if momentum is not None:
        momentum = _number(owner, "momentum", momentum, largest=1.0)
    eps = _number(owner, "eps", eps)
    return momentum, eps, code, param, scale == "abs"


_checked_once = lru_cache(maxsize=256, typed=True)(_checked)


def _number(owner: object, name: str, value: object, largest: float = math.inf) -> float:
    if not isinstance(value, (float, int, Real)):
        raise TypeError(f"{describe(owner)}: {name} must be a number, got {value!r}")
    number = float(value)
    if not (0 <= number <= largest and number != math.inf):
        allowed = "finite and not negative" if largest == math.inf else f"from 0 to {largest:g}"
        raise ValueError(f"{describe(owner)}: {name} must be {allowed}, got {value!r}")
    return number
