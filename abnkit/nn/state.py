"""BatchNorm's parameters and buffers, with running statistics that never drop to 16 bits."""

from collections.abc import Callable
from numbers import Integral
from typing import Any, Self

import torch
from torch import Tensor, nn

from abnkit import _torch_private as private
from abnkit._pickles import pickled_stably
from abnkit.functional.call import LayerCall
from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.functional.kept_channels import Capacities
from abnkit.functional.layer import run_layer
from abnkit.functional.native import run_if_ordinary
from abnkit.functional.synced import is_alone, run_synced_layer
from abnkit.ops import Running
from abnkit.ops.dispatch import Uncounted, is_concrete, plain_ops_needed
from abnkit.ops.formulas import wide_dtype
from abnkit.remat.guards import unguarded
from abnkit.sync.groups import GroupChoice
from abnkit.sync.pairing import Identity
from abnkit.sync.replicas import current_replica

STATISTICS = ("running_mean", "running_var")
_HALVES = (torch.float16, torch.bfloat16)


@pickled_stably
class NormState(nn.Module):
    """Holds the parameters and running statistics of a layer, and runs its calls."""

    _version = 2  # as BatchNorm's, whose loader takes it to mean that num_batches_tracked is there
    _owns_forward = False  # whether it is a converted norm with its own, which may need 16 bits

    num_features: int
    affine: bool
    track_running_stats: bool
    weight: nn.Parameter | None
    bias: nn.Parameter | None
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None
    # Loaders, pruners and sharders know only the state dict, so this follows the statistics.
    _skipped: Tensor | None = None
    _uncounted = False  # whether the latest first pass left the statistics alone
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
        """Non-finite batches that the running statistics of some channel left out.

        Counted since the statistics were last reset or loaded.
        """
        return 0 if self._skipped is None or self._skipped.is_meta else int(self._skipped[-1])

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            for buffer, value in zip(self._statistics(), (0, 1, 0), strict=False):
                if buffer is not None:
                    buffer.fill_(value)
            self._reset_counters()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        self._capacities.clear()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _statistics(self) -> Running:
        """A subclass may have deleted them."""
        return Running(
            getattr(self, "running_mean", None),
            getattr(self, "running_var", None),
            getattr(self, "num_batches_tracked", None),
        )

    def _running(self) -> tuple[Running, bool]:
        """The running statistics that this call sees, and whether it normalises by the batch."""
        if self.training and not self.track_running_stats:
            return Running(), True
        running = self._statistics()
        return running, self.training or (running.mean is None and running.var is None)

    def _run(self, call: LayerCall, sync: tuple[GroupChoice, Identity | None] | None) -> Tensor:
        """`call` has the statistics as the layer holds them. `sync` names whom to join."""
        running, training, momentum = call.running, call.options.training, call.options.momentum
        if not (torch.compiler.is_compiling() or private.is_replica(self)):
            # Once a first call has set these up, `_for_kernel` has nothing more to do.
            tracks = training and running.mean is not None
            skipped = self._skipped if tracks else None
            is_settled = not training or (
                self._uncounted == (not tracks or momentum == 0) and tracks == (skipped is not None)
            )
            if is_settled and (sync is None or is_alone(*sync)):
                if private.count_function_modes():
                    with unguarded():
                        out = run_if_ordinary(call, skipped)
                else:
                    out = run_if_ordinary(call, skipped)
                if out is not None:
                    return out
        with unguarded():
            used = self._for_kernel(running, training, momentum)
            call = LayerCall(*call[:4], used, *call[5:])
            out = run_layer(call) if sync is None else run_synced_layer(call, *sync)
            if training and used.mean is not running.mean:  # the kernel updated wider copies
                for old, new in zip(running[:2], used[:2], strict=True):
                    assert old is not None and new is not None
                    old.copy_(new)
            return out

    def _for_kernel(self, running: Running, training: bool, momentum: float | None) -> Running:
        """`running` in float32 or wider, with its counters."""
        mean, var, batches, _ = running
        eager = not (torch.compiler.is_compiling() or plain_ops_needed())
        kind = Running
        if training and eager:
            # Some checkpoints turn tracking off for the first pass, and on for the second.
            if private.in_backward():
                kind = Uncounted if self._uncounted else Running
            elif self._uncounted != (mean is None or momentum == 0):
                self._uncounted = not self._uncounted
        if not (isinstance(mean, Tensor) and isinstance(var, Tensor)):
            return running
        if mean.dtype in _HALVES and var.dtype in _HALVES:  # as FSDP's buffer_dtype leaves them
            lasting = training and eager and not self._owns_forward
            mean, var = _widened(mean, lasting), _widened(var, lasting)
        return kind(mean, var, batches, self._counters_for(mean) if training else None)

    def _counters_for(self, mean: Tensor) -> Tensor | None:
        """None for a tracer, for a part of the statistics, and in replicas that do not last."""
        if plain_ops_needed():
            return None
        if private.is_replica(self):
            if (replica := current_replica()) is not None and replica.number > 0:
                return None
        elif is_concrete(mean) and not _counts(self._skipped, mean):
            self._place_counters()
        return self._skipped if _counts(self._skipped, mean) else None

    def _place_counters(self) -> None:
        mean, skipped = self._statistics().mean, self._skipped
        with torch.inference_mode(False):
            if mean is None:
                self._skipped = None
            elif skipped is None or skipped.is_meta or skipped.numel() != mean.numel() + 1:
                self._skipped = torch.zeros(mean.numel() + 1, dtype=torch.int64, device=mean.device)
            else:
                self._skipped = skipped.to(mean.device)

    def _reset_counters(self) -> None:
        self._place_counters()
        if self._skipped is not None:
            self._skipped.zero_()  # in place, since a captured graph has its address

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        for key in () if self._owns_forward else (*STATISTICS, "num_batches_tracked"):
            old, new = before.get(key), self._buffers.get(key)
            if old is None or new is None:
                continue
            dtype = wide_dtype(new.dtype) if key in STATISTICS else torch.int64
            if new.dtype != dtype:
                # From the old tensor, since the new one has been rounded already.
                self._buffers[key] = old.to(new.device, dtype)
        self._place_counters()
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *rest: Any
    ) -> None:
        self._capacities.clear()
        # `state_dict` is torch's own copy. With assign=True its tensors become our buffers.
        for key in () if self._owns_forward else STATISTICS:
            value = state_dict.get(prefix + key)
            if isinstance(value, Tensor) and value.dtype != wide_dtype(value.dtype):
                state_dict[prefix + key] = value.float()
        count = self._statistics().batches
        if count is not None and (local_metadata.get("version") or 1) < 2:
            default = torch.tensor(0) if count.is_meta else count
            state_dict.setdefault(prefix + "num_batches_tracked", default)
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *rest)

        mean, _, count, _ = self._statistics()
        if mean is not None and prefix + "running_mean" in state_dict:
            if count is not None and not count.is_meta:  # it changes only after assign=True
                self.num_batches_tracked = count.to(mean.device, torch.int64)
            self._reset_counters()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if vars(self).pop("_keep_budgets", None) is not None:  # in a pickle of version 1
            self._capacities = Capacities()
        if "_skipped" in self._buffers:  # likewise
            self._non_persistent_buffers_set.discard("_skipped")
            vars(self)["_skipped"] = self._buffers.pop("_skipped")


def _widened(statistic: Tensor, lasting: bool) -> Tensor:
    if not lasting or statistic.is_inference() or not is_concrete(statistic):
        return statistic.float()
    with torch.inference_mode(False):
        statistic.data = statistic.float()
    return statistic


def _counts(skipped: Tensor | None, mean: Tensor) -> bool:
    if skipped is None or skipped.device != mean.device or skipped.numel() != mean.numel() + 1:
        return False
    return torch.compiler.is_compiling() or is_concrete(skipped) == is_concrete(mean)
