"""Holds BatchNorm's parameters and buffers, with running statistics that never drop to 16 bits."""

from collections.abc import Callable
from functools import partial
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.functional.kept_channels import Capacities
from abnkit.nn import statistics
from abnkit.nn.statistics import STATISTICS, statistics_of
from abnkit.ops.formulas import wide_dtype


@pickled_stably
class NormState(nn.Module):
    """Holds the parameters and running statistics of a layer. See statistics.py."""

    _version = 2  # this tells BatchNorm's loader that the state dict has num_batches_tracked

    num_features: int
    affine: bool
    track_running_stats: bool
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    _skipped: Tensor | None = None
    _uncounted = False
    _capacities: Capacities

    def __init__(
        self,
        num_features: int,
        affine: bool,
        track_running_stats: bool,
        device: torch.device | str | None,
        dtype: torch.dtype | None,
        bias: bool = True,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if not isinstance(num_features, Integral) or num_features < 1:
            raise ValueError(
                f"{name}: num_features must be a positive integer, got {num_features!r}"
            )
        dtype = dtype or torch.get_default_dtype()
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"{name}: dtype must be one of {FLOAT_DTYPES}, got {dtype}")
        self.num_features = channels = int(num_features)
        self._capacities = Capacities()
        self.affine = affine
        self.track_running_stats = track_running_stats

        def buffer(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor | None:
            return torch.empty(shape, device=device, dtype=dtype) if track_running_stats else None

        for key, wanted in (("weight", affine), ("bias", affine and bias)):
            values = torch.empty(channels, device=device, dtype=dtype)
            self.register_parameter(key, nn.Parameter(values) if wanted else None)
        for key in STATISTICS:
            self.register_buffer(key, buffer((channels,), wide_dtype(dtype)))
        self.register_buffer("num_batches_tracked", buffer((), torch.int64))
        self.reset_parameters()

    @property
    def skipped_batches(self) -> int:
        """The number of batches with inf or NaN that some channel's statistics left out.

        Resetting or loading the statistics sets it to 0.
        """
        return 0 if self._skipped is None or self._skipped.is_meta else int(self._skipped[-1])

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            for buffer, value in zip(statistics_of(self), (0, 1, 0), strict=False):
                if buffer is not None:
                    buffer.fill_(value)
            statistics.reset_counters(self)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        self._capacities.clear()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        statistics.keep_wide(self, partial(super()._apply, fn, recurse))
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        count = statistics_of(self).batches
        if count is not None and (local_metadata.get("version") or 1) < 2:
            default = torch.tensor(0) if count.is_meta else count
            state_dict.setdefault(prefix + "num_batches_tracked", default)
        load = partial(super()._load_from_state_dict, state_dict, prefix, local_metadata, *rest)
        statistics.load_wide(self, state_dict, prefix, load)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        statistics.upgrade_from_version_1(self)
