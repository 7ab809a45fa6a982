"""Lists the activations. kernels/common/activations.h has the same ones in the same order."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

_aten = torch.ops.aten


@dataclass(frozen=True)
class Kink:
    """Describes an activation whose slope jumps, as ReLU's does at 0.

    Backward can then save one exact bit for each value, which says on which side of the jump it is.
    """

    is_off: Callable[[Tensor], Tensor]  # (y) -> the bit, which for ReLU is y <= 0
    slope: Callable[[Tensor, Tensor, float], Tensor]  # (off, approximate y, param) -> dz / dy


@dataclass(frozen=True)
class Activation:
    name: str
    value: Callable[[Tensor, float], Tensor]  # (y, param) -> z
    backward: Callable[[Tensor, Tensor, float], Tensor]  # (grad, y, param) -> grad_y
    inverse: Callable[[Tensor, float], Tensor] | None = None  # (z, param) -> y, for param > 0
    default_param: float | None = None  # None if it takes no parameter
    kink: Kink | None = None
    piecewise_linear: bool = False  # then the kink's bit alone gives the slope


def _inverse_elu(z: Tensor, alpha: float) -> Tensor:
    floor = torch.finfo(z.dtype).eps - 1
    return torch.where(z > 0, z, torch.log1p((z / alpha).clamp(min=floor)))


ACTIVATIONS = (
    Activation("identity", lambda y, _: y, lambda grad, y, _: grad, lambda z, _: z),
    Activation(
        "leaky_relu",
        lambda y, slope: F.leaky_relu(y, slope),
        lambda grad, y, slope: _aten.leaky_relu_backward(grad, y, slope, False),
        lambda z, slope: torch.where(z > 0, z, z / slope),
        default_param=0.01,
        kink=Kink(lambda y: y <= 0, lambda off, _, slope: torch.where(off, slope, 1.0)),
        piecewise_linear=True,
    ),
    Activation(
        "elu",
        lambda y, alpha: F.elu(y, alpha),
        lambda grad, y, alpha: _aten.elu_backward(grad, alpha, 1, 1, False, y),
        _inverse_elu,
        default_param=1.0,
        kink=Kink(
            lambda y: y <= 0,
            lambda off, y, alpha: torch.where(off, alpha * y.clamp(max=0).exp(), 1.0),
        ),
    ),
    Activation(
        "relu",
        lambda y, _: F.relu(y),
        lambda grad, y, _: _aten.threshold_backward(grad, y, 0),
        kink=Kink(lambda y: y <= 0, lambda off, *_: ~off),
        piecewise_linear=True,
    ),
    Activation(
        "relu6",
        lambda y, _: F.relu6(y),
        lambda grad, y, _: _aten.hardtanh_backward(grad, y, 0, 6),
        kink=Kink(lambda y: (y <= 0) | (y >= 6), lambda off, *_: ~off),
        piecewise_linear=True,
    ),
    Activation("silu", lambda y, _: F.silu(y), lambda grad, y, _: _aten.silu_backward(grad, y)),
    Activation("gelu", lambda y, _: F.gelu(y), lambda grad, y, _: _aten.gelu_backward(grad, y)),
    Activation(
        "hardswish",
        lambda y, _: F.hardswish(y),
        lambda grad, y, _: _aten.hardswish_backward(grad, y),
        kink=Kink(lambda y: y.abs() >= 3, lambda off, y, _: torch.where(off, y > 0, y / 3 + 0.5)),
    ),
    Activation("mish", lambda y, _: F.mish(y), lambda grad, y, _: _aten.mish_backward(grad, y)),
)

CODES = {activation.name: code for code, activation in enumerate(ACTIVATIONS)}
