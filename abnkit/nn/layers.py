"""Defines the modules ABN and InPlaceABN."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from abnkit import _torch_private as private
from abnkit.functional.call import LayerCall, Options, checked_options
from abnkit.functional.layer import warn_not_invertible
from abnkit.nn import marks
from abnkit.nn.proxy import PROXY, NormProxy
from abnkit.nn.state import NormState
from abnkit.nn.statistics import run_call, running_for_call
from abnkit.sync.groups import Group, GroupChoice
from abnkit.sync.pairing import Identity


class ABN(NormState):
    """Computes BatchNorm, a residual and an activation in one kernel: `act(bn(x) + residual)`.

    It takes `(N, C, ...)` in any float dtype and saves its input for backward, never its output.
    Arguments up to `track_running_stats`, and the state dict, are those of `nn.BatchNorm2d`.

    Args:
        activation: identity, leaky_relu, elu, relu, relu6, silu, gelu, hardswish or mish.
        activation_param: leaky ReLU's slope (default 0.01) or ELU's alpha (default 1).
        scale: "signed" multiplies by the weight, as BatchNorm does, and "abs" by
            `|weight| + eps`, as the `inplace_abn` package does. None is "signed", with a
            warning on loading negative weights that could be meant either way.
        dtype: the dtype of the weight and bias. Running statistics are at least float32.
        bias: False leaves out the bias, and keeps the weight.
    """

    _identity: Identity | None = None  # only a layer that synchronises has one
    _group_choice: GroupChoice
    _saves_output = False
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
    ) -> None:
        super().__init__(num_features, affine, track_running_stats, device, dtype, bias)
        self.eps = eps
        self.momentum = momentum
        self.activation = activation
        self.activation_param = activation_param
        self.scale = scale
        self._options(training=True)  # refuses bad arguments here rather than in the first call
        self._attach_proxy()

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        running, training = running_for_call(self)
        options = self._options(training)
        invert = self._saves_output
        if invert and not options.invertible:
            self._warn_not_invertible(options)
        inplace = invert and bool(self.inplace)
        call = LayerCall(x, residual, self.weight, self.bias, running, options, invert, inplace)
        return run_call(self, call, self._sync())

    def set_group(self, group: Group) -> None:
        """Sets the group of ranks that a sync layer shares its statistics with."""
        if self._identity is not None:
            self._group_choice = GroupChoice(group)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yields nothing for `recurse=False`, since the `NormProxy` child yields them then.

        So a walk over all modules meets each parameter once, on a module that is a `_BatchNorm`.
        """
        is_left = not recurse and not private.is_managed_by_a_wrapper(self)
        return iter(()) if is_left else super().parameters(recurse)

    def add_module(self, name: str, module: nn.Module | None) -> None:
        if name == PROXY:
            setattr(self, name, module)
        else:
            super().add_module(name, module)

    def __setattr__(self, name: str, value: Any) -> None:
        """Refuses to replace the proxy, but synchronises if a SyncBatchNorm would replace it."""
        if name != PROXY:
            super().__setattr__(name, value)
        elif private.is_replica(self):
            self._attach_proxy()  # DataParallel is giving a replica a copy of the original's proxy.
        elif isinstance(value, nn.SyncBatchNorm) and (
            self._identity is None or value.process_group is not None
        ):
            self._synchronise(value.process_group)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach_proxy()  # older pickles have none, and a shallow copy has the original's

    def __repr__(self) -> str:
        has_children = any(name != PROXY for name in self._modules)
        return super().__repr__() if has_children else f"{self._get_name()}({self.extra_repr()})"

    def extra_repr(self) -> str:
        names = ["eps", "momentum", "affine", "track_running_stats", "activation"]
        names += [name for name in ("activation_param", "scale") if getattr(self, name) is not None]
        settings = [f"{name}={getattr(self, name)!r}" for name in names]
        settings += ["bias=False"] * (self.weight is not None and self.bias is None)
        return ", ".join([str(self.num_features), *settings])

    @property
    def _expected_channels(self) -> int:
        """The number of channels that an input must have, when no weight or buffer gives it."""
        return self.num_features

    def _warn_not_invertible(self, options: Options) -> None:
        if not (torch.compiler.is_compiling() or self._warned):
            self._warned = True
            warn_not_invertible(options)

    def _sync(self) -> tuple[GroupChoice, Identity] | None:
        # options.training would not do: without running statistics it is true in eval too.
        if self._identity is None or not self.training:
            return None
        return self._group_choice, self._identity

    def _synchronise(self, group: Group) -> None:
        self._group_choice = GroupChoice(group)
        self._identity = self._identity or Identity()

    def _attach_proxy(self) -> None:
        self._modules = {**self._modules, PROXY: NormProxy(self)}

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
    """An `ABN` that saves only its output, which backward inverts.

    The next layer saves that output anyway, so the pair holds one tensor instead of two. The
    input of the few channels that cannot be inverted accurately is kept. Identity, leaky_relu
    and elu can be inverted; with another activation the layer works as `ABN` does, and warns.

    Do not modify the returned tensor in place.

    Args:
        inplace: True also writes the output over the input, which nothing else may then read.
            That spares one allocation, and saves no more memory for backward.
    """

    _saves_output = True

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
        inplace: bool = False,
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

    def extra_repr(self) -> str:
        return super().extra_repr() + (", inplace=True" if self.inplace else "")
