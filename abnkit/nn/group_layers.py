"""Defines the modules GroupNormAct and InstanceNormAct."""

import torch
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit.functional.call import Options
from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.functional.groups import (
    check_division,
    checked_group_layer,
    group_options,
    positive_integer,
)


@pickled_stably
class SampleNormAct(nn.Module):
    """The base of both layers, which normalise each sample on its own.

    Neither is a subclass of the stock norm, since a tool that replaces those would drop the
    activation.
    """

    weight: nn.Parameter | None
    bias: nn.Parameter | None

    def __init__(
        self,
        channels: int,
        eps: float,
        affine: bool,
        activation: str,
        activation_param: float | None,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        if dtype not in FLOAT_DTYPES:
            raise TypeError(
                f"{type(self).__name__}: dtype must be one of {FLOAT_DTYPES}, got {dtype}"
            )
        self.num_features, self.eps, self.affine = channels, eps, affine
        self.activation, self.activation_param = activation, activation_param
        self._options()  # refuses bad arguments here rather than in the first call
        for key in ("weight", "bias"):
            values = torch.empty(channels, device=device, dtype=dtype)
            self.register_parameter(key, nn.Parameter(values) if affine else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for parameter, value in ((self.weight, 1.0), (self.bias, 0.0)):
            if parameter is not None:
                nn.init.constant_(parameter, value)

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return checked_group_layer(
            x, residual, self.weight, self.bias, self._groups(), self._options()
        )

    def extra_repr(self) -> str:
        names = ["eps", "affine", "activation"]
        names += ["activation_param"] * (self.activation_param is not None)
        return ", ".join([str(self.num_features), *(f"{n}={getattr(self, n)!r}" for n in names)])

    @property
    def _expected_channels(self) -> int:
        """The number of channels that an input must have, when no weight gives it."""
        return self.num_features

    def _groups(self) -> int | None:
        return None

    def _options(self, training: bool = True) -> Options:
        """Takes `training` only to match `ABN._options`."""
        return group_options(self, self.eps, self.activation, self.activation_param)


class GroupNormAct(SampleNormAct):
    """Computes GroupNorm, a residual and an activation in one kernel: `act(norm(x) + residual)`.

    It takes `(N, C, ...)` in any float dtype, and keeps that dtype and the layout. It saves its
    input for backward, never its output. The first four arguments and the state dict are those of
    `nn.GroupNorm`, and the next two those of `abnkit.ABN`.
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        activation: str = "silu",
        activation_param: float | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        name = type(self).__name__
        groups = positive_integer(name, "num_groups", num_groups)
        channels = positive_integer(name, "num_channels", num_channels)
        check_division(name, channels, groups)
        super().__init__(channels, eps, affine, activation, activation_param, device, dtype)
        self.num_groups = groups

    @property
    def num_channels(self) -> int:
        return self.num_features

    @num_channels.setter
    def num_channels(self, channels: int) -> None:
        self.num_features = channels

    def extra_repr(self) -> str:
        return f"{self.num_groups}, {super().extra_repr()}"

    def _groups(self) -> int:
        return positive_integer(self, "num_groups", self.num_groups)


class InstanceNormAct(SampleNormAct):
    """A `GroupNormAct` with a group for each channel, for `(N, C, ...)` of any rank.

    It has the state dict of an `nn.InstanceNorm1d`, `2d` or `3d` that tracks no statistics.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        affine: bool = False,
        activation: str = "leaky_relu",
        activation_param: float | None = None,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        channels = positive_integer(type(self).__name__, "num_features", num_features)
        super().__init__(channels, eps, affine, activation, activation_param, device, dtype)
