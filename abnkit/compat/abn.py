"""Replaces `inplace_abn.abn`, and takes the arguments of that package and of its older copies."""

from typing import Any, ClassVar

from abnkit import nn
from abnkit.compat.functions import activation_name, inplace_abn, inplace_abn_sync
from abnkit.functional.call import Options, checked_options
from abnkit.sync.groups import Group

__all__ = ["ABN", "InPlaceABN", "InPlaceABNSync", "inplace_abn", "inplace_abn_sync"]


class ABN(nn.ABN):
    """An `abnkit.ABN` with the arguments of `inplace_abn.ABN`. Both use the signed weight.

    Args:
        activation: may also be "none", which means identity.
        activation_param: leaky ReLU's slope or ELU's alpha, 0.01 for both.
        slope: leaky ReLU's slope, as older copies call it. Their ELU has alpha 1.
    """

    _scale: ClassVar[str] = "signed"
    inplace: bool

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool | str = True,
        activation: Any = "leaky_relu",
        activation_param: float = 0.01,
        *,
        slope: float | None = None,
    ) -> None:
        if isinstance(track_running_stats, str):
            # Older copies have no track_running_stats, so what follows comes one place early.
            if not isinstance(activation, str):
                activation_param = activation
            track_running_stats, activation = True, track_running_stats
        if slope is not None:
            if activation_param not in (0.01, slope):
                raise TypeError(f"{type(self).__name__}: pass activation_param or slope, not both")
            activation_param = 1.0 if activation == "elu" else slope
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats),
            *(activation, activation_param),
            scale=self._scale,
        )
        if isinstance(self, nn.InPlaceABN):
            self.inplace = True  # programs for inplace_abn may ignore the returned tensor

    @property
    def slope(self) -> float | None:
        return self.activation_param

    @slope.setter
    def slope(self, slope: float) -> None:
        if self.activation != "elu":
            self.activation_param = slope

    def _options(self, training: bool) -> Options:
        activation = activation_name(self.activation)
        return checked_options(
            self, training, self.momentum, self.eps, activation, self.activation_param, self.scale
        )

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        # Version 1 may lack num_batches_tracked, as may old copies' checkpoints of any version.
        super()._load_from_state_dict(state_dict, prefix, {**local_metadata, "version": 1}, *rest)


class InPlaceABN(ABN, nn.InPlaceABN):
    """Replaces `inplace_abn.InPlaceABN`. It scales by |weight| + eps and overwrites its input."""

    _scale = "abs"


class InPlaceABNSync(ABN, nn.InPlaceABNSync):
    """Replaces `inplace_abn.InPlaceABNSync`. It scales and overwrites as `InPlaceABN` does."""

    _scale = "abs"

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool | str = True,
        activation: Any = "leaky_relu",
        activation_param: Any = 0.01,
        group: Group = None,
        *,
        slope: float | None = None,
    ) -> None:
        shifted = isinstance(track_running_stats, str) and not isinstance(activation, str)
        if shifted and not isinstance(activation_param, float):
            group, activation_param = activation_param, 0.01
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats),
            *(activation, activation_param),
            slope=slope,
        )
        self.group = group
