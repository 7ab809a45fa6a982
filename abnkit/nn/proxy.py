"""Gives each layer a child module, through which tools that look for `_BatchNorm` find it.

A layer cannot be a `_BatchNorm` itself, since tools such as `convert_sync_batchnorm` and Conv-BN
fusers replace those, and would drop its activation.
"""

import weakref
from collections.abc import Iterator
from typing import Any, NoReturn, Self

from torch import nn

from abnkit import _torch_private as private
from abnkit._pickles import pickled_stably

PROXY = "norm_proxy"  # its name among the layer's children

_SHARED = frozenset(
    {"num_features", "eps", "momentum", "affine", "track_running_stats", "training"}
    | {"weight", "bias", "running_mean", "running_var", "num_batches_tracked"}
)


@pickled_stably
class NormProxy(private.BatchNorm):
    """A `_BatchNorm` whose settings, mode and tensors are those of its parent layer.

    It is never called and registers no tensor, so state dicts and parameter names do not show it.
    """

    def __init__(self, layer: nn.Module) -> None:
        vars(self).update(vars(nn.Module()))
        del vars(self)["training"]
        # The reference is weak, so that a layer is freed as soon as it is dropped.
        vars(self)["_layer"] = weakref.ref(layer)

    @property
    def layer(self) -> Any:
        return self._layer()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name) if name in _SHARED else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SHARED:
            setattr(self.layer, name, value)
        else:
            super().__setattr__(name, value)

    def parameters(self, recurse: bool = True) -> Iterator[nn.Parameter]:
        """Yields the layer's parameters, for code that freezes or groups those of BatchNorms."""
        if not private.is_managed_by_a_wrapper(self.layer):
            yield from nn.Module.parameters(self.layer, recurse)

    def reset_running_stats(self) -> None:
        self.layer.reset_running_stats()

    def reset_parameters(self) -> None:
        self.layer.reset_parameters()

    def float(self) -> Self:
        self.layer.float()
        return self

    def forward(self, input: Any) -> NoReturn:
        raise RuntimeError(
            f"{PROXY} only exposes the state of its {type(self.layer).__name__}. Call the layer"
        )

    def extra_repr(self) -> str:
        return ""

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        """Skips BatchNorm's loader, which would add a key for `num_batches_tracked`."""
        nn.Module._load_from_state_dict(self, *arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return NormProxy, (self.layer,)
