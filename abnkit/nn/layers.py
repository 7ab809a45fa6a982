"""ABN and InPlaceABN."""

from typing import Any

import torch
from torch import Tensor

from abnkit.functional.call import LayerCall, Options, checked_options
from abnkit.functional.layer import warn_not_invertible
from abnkit.nn import marks
from abnkit.nn.state import NormState
from abnkit.sync.groups import GroupChoice
from abnkit.sync.pairing import Identity


class ABN(NormState):
    """BatchNorm, an optional residual and an activation in one kernel: `act(bn(x) + residual)`.

    It takes `(N, C, ...)` in any float dtype and saves its input for backward, never its output.
    Arguments up to `track_running_stats`, and the state dict, are those of `nn.BatchNorm2d`.

    Args:
        activation: identity, leaky_relu, elu, relu, relu6, silu, gelu, hardswish or mish.
        activation_param: leaky ReLU's slope (default 0.01) or ELU's alpha (default 1).
        scale: "signed" multiplies by the weight, as BatchNorm does, and "abs" by
            `|weight| + eps`, as the `inplace_abn` package does. None is "signed", with a
            warning on loading negative weights that could be meant either way.
        dtype: of the weight and bias. Running statistics are at least float32.
        bias: False leaves it out, and keeps the weight.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = None,
        *,
        scale: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, affine, track_running_stats, device, dtype, bias)
        self.eps = eps
        self.momentum = momentum
        self.activation = activation
        self.activation_param = activation_param
        self.scale = scale
        self._options(training=True)  # refuses bad arguments here rather than in the first call

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        running, training = self._running()
        options = self._options(training)
        invert = self._inverts(options)
        inplace = invert and bool(self.inplace)
        call = LayerCall(x, residual, self.weight, self.bias, running, options, invert, inplace)
        return self._run(call, self._sync())

    def extra_repr(self) -> str:
        names = ["eps", "momentum", "affine", "track_running_stats", "activation"]
        names += [name for name in ("activation_param", "scale") if getattr(self, name) is not None]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        settings += ["bias=False"] * (self.weight is not None and self.bias is None)
        return ", ".join([str(self.num_features), *settings])

    @property
    def _fixed_channels(self) -> int:
        """For the checks, where no tensor tells."""
        return self.num_features

    def _inverts(self, options: Options) -> bool:
        return False

    def _sync(self) -> tuple[GroupChoice, Identity] | None:
        return None

    def _options(self, training: bool) -> Options:
        return checked_options(
            self,
            training,
            self.momentum,
            self.eps,
            self.activation,
            self.activation_param,
            self.scale,
        )

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        getattr(destination, "_metadata", {}).get(prefix[:-1], {}).update(marks.mark(self.scale))

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        if self.scale is None:
            key, errors = prefix + "weight", rest[-1]
            marks.warn_if_signs_are_unclear(state_dict.get(key), key, local_metadata, load=errors)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)


class InPlaceABN(ABN):
    """An `ABN` that writes over its input and saves only its output, which backward inverts.

    The next layer saves that output anyway, so the pair holds one tensor instead of two. The
    input of the few channels that cannot be inverted accurately is kept. Identity, leaky_relu
    and elu can be inverted; with another activation the layer works as `ABN` does, and warns.

    Always use the returned tensor, and do not modify it in place.

    Args:
        inplace: False leaves the input alone, for when something else reads it, as in
            `conv(layer(x)) + x`. It saves the same memory for backward.
    """

    _warned = False

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = None,
        *,
        scale: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
        inplace: bool = True,
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats),
            *(activation, activation_param),
            scale=scale,
            device=device,
            dtype=dtype,
            bias=bias,
        )
        self.inplace = inplace

    def _inverts(self, options: Options) -> bool:
        if not (options.invertible or torch.compiler.is_compiling() or self._warned):
            self._warned = True
            warn_not_invertible(options)
        return True

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.inplace else ", inplace=False")
