"""Manages the running statistics of abnkit's layers and of converted BatchNorms.

Statistics never drop to 16 bits, leave out batches that are not finite, and count a checkpointed
batch once. These are functions of a norm, since a converted BatchNorm keeps its class. Besides
BatchNorm's attributes, they use two that no state dict holds:

_skipped     counts the batches that each channel has left out, and then those that any has.
_uncounted   says that the latest forward pass left the statistics alone, so a checkpoint's
             recomputation has to update them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from abnkit import _torch_private as private
from abnkit.functional.call import LayerCall
from abnkit.functional.kept_channels import Capacities
from abnkit.functional.layer import run_layer
from abnkit.functional.native import run_if_ordinary
from abnkit.functional.synced import is_alone, run_synced_layer
from abnkit.ops import Running
from abnkit.ops.dispatch import Uncounted, is_concrete, plain_ops_needed
from abnkit.ops.formulas import wide_dtype
from abnkit.sync.groups import GroupChoice
from abnkit.sync.pairing import Identity
from abnkit.sync.replicas import current_replica

STATISTICS = ("running_mean", "running_var")
STOCK_FORWARDS = (private.BatchNorm.forward, nn.SyncBatchNorm.forward)
_BATCHES = "num_batches_tracked"
_HALVES = (torch.float16, torch.bfloat16)


def has_own_forward(norm: nn.Module) -> bool:
    """Returns whether it is a BatchNorm whose own `forward` may need 16-bit statistics."""
    return isinstance(norm, private.BatchNorm) and type(norm).forward not in STOCK_FORWARDS


def statistics_of(norm: nn.Module) -> Running:
    """Returns the norm's running statistics, with None for any that a subclass has deleted."""
    buffers = private.buffers_of(norm)
    try:
        return Running(buffers["running_mean"], buffers["running_var"], buffers[_BATCHES])
    except KeyError:
        return Running(*(getattr(norm, key, None) for key in (*STATISTICS, _BATCHES)))


def running_for_call(norm: Any) -> tuple[Running, bool]:
    """Returns the statistics that this call sees, and whether it normalises by the batch."""
    if norm.training and not norm.track_running_stats:
        return Running(), True
    running = statistics_of(norm)
    return running, norm.training or (running.mean is None and running.var is None)


def run_call(norm: Any, call: LayerCall, sync: tuple[GroupChoice, Identity] | None) -> Tensor:
    """Runs `call`, which has the norm's own statistics. `sync` says which ranks share them."""
    running, training, momentum = call.running, call.options.training, call.options.momentum
    if not (torch.compiler.is_compiling() or private.is_replica(norm)):
        # Once a first call has set these up, `_for_kernel` has nothing more to do.
        tracks = training and running.mean is not None
        skipped = norm._skipped if tracks else None
        is_prepared = not training or (
            norm._uncounted == (not tracks or momentum == 0) and tracks == (skipped is not None)
        )
        if is_prepared and (sync is None or is_alone(*sync)):
            out = run_if_ordinary(call, skipped)
            if out is not None:
                return out
    used = _for_kernel(norm, running, training, momentum)
    call = LayerCall(*call[:4], used, *call[5:])
    out = run_layer(call) if sync is None else run_synced_layer(call, *sync)
    if training and used.mean is not running.mean:  # the kernel updated wider copies
        for old, new in zip(running[:2], used[:2], strict=True):
            assert old is not None and new is not None
            old.copy_(new)
    return out


def place_counters(norm: Any) -> None:
    """Gives `_skipped` the statistics' size and device, which loaders may have changed."""
    mean, skipped = statistics_of(norm).mean, norm._skipped
    with torch.inference_mode(False):
        if mean is None:
            skipped = None
        elif skipped is None or skipped.is_meta or skipped.numel() != mean.numel() + 1:
            skipped = torch.zeros(mean.numel() + 1, dtype=torch.int64, device=mean.device)
        else:
            skipped = skipped.to(mean.device)
        vars(norm)["_skipped"] = skipped
        # A stock BatchNorm has no `skipped_batches` property, so it gets a view of the counter.
        if isinstance(norm, private.BatchNorm):
            vars(norm)["skipped_batches"] = torch.tensor(0) if skipped is None else skipped[-1]


def reset_counters(norm: Any) -> None:
    place_counters(norm)
    if norm._skipped is not None:
        norm._skipped.zero_()  # in place, since a captured graph has its address


def keep_wide(norm: nn.Module, cast: Callable[[], object]) -> None:
    """Runs `cast`, and puts the statistics back in float32 if it has made them narrower."""
    before = dict(buffers := private.buffers_of(norm))
    cast()
    for key in () if has_own_forward(norm) else (*STATISTICS, _BATCHES):
        old, new = before.get(key), buffers.get(key)
        if old is None or new is None:
            continue
        dtype = wide_dtype(new.dtype) if key in STATISTICS else torch.int64
        if new.dtype != dtype:
            # Start from the old tensor, since the new one has been rounded already.
            buffers[key] = old.to(new.device, dtype)
    place_counters(norm)


def load_wide(norm: Any, state_dict: dict[str, Any], prefix: str, load: Callable[[], None]) -> None:
    """Runs `load` with the state dict's statistics in float32 or wider, and resets the counters."""
    norm._capacities.clear()
    # `state_dict` is torch's own copy. With assign=True its tensors become the norm's buffers.
    for key in () if has_own_forward(norm) else STATISTICS:
        value = state_dict.get(prefix + key)
        if isinstance(value, Tensor) and value.dtype != wide_dtype(value.dtype):
            state_dict[prefix + key] = value.float()
    load()
    mean, _, count, _ = statistics_of(norm)
    if mean is not None and prefix + "running_mean" in state_dict:
        # Only a load with assign=True can have changed the count's device or dtype.
        if count is not None and not count.is_meta:
            norm.num_batches_tracked = count.to(mean.device, torch.int64)
        reset_counters(norm)


def upgrade_from_version_1(norm: Any) -> None:
    """Updates a norm from a pickle of format 1, which has its counters among the buffers."""
    if vars(norm).pop("_keep_budgets", None) is not None:
        norm._capacities = Capacities()
    if "_skipped" in (buffers := private.buffers_of(norm)):
        counters = buffers["_skipped"]
        delattr(norm, "_skipped")
        vars(norm)["_skipped"] = counters


def _for_kernel(norm: Any, running: Running, training: bool, momentum: float | None) -> Running:
    """Returns `running` in float32 or wider, with its counters."""
    mean, var, batches, _ = running
    eager = not (torch.compiler.is_compiling() or plain_ops_needed())
    kind = Running
    if training and eager:
        # Some checkpoints turn tracking off for the first pass, and on for the second.
        if private.in_backward():
            kind = Uncounted if norm._uncounted else Running
        elif norm._uncounted != (mean is None or momentum == 0):
            norm._uncounted = not norm._uncounted
    if not (isinstance(mean, Tensor) and isinstance(var, Tensor)):
        return running
    if mean.dtype in _HALVES and var.dtype in _HALVES:  # as FSDP's buffer_dtype leaves them
        lasting = training and eager and not has_own_forward(norm)
        mean, var = _widened(mean, lasting), _widened(var, lasting)
    return kind(mean, var, batches, _counters_for(norm, mean) if training else None)


def _counters_for(norm: Any, mean: Tensor) -> Tensor | None:
    """Returns None when tracing, for a slice of the statistics, and in replicas after the first."""
    if plain_ops_needed():
        return None
    if private.is_replica(norm):
        if (replica := current_replica()) is not None and replica.number > 0:
            return None
    elif is_concrete(mean) and not _fits(norm._skipped, mean):
        place_counters(norm)
    skipped: Tensor | None = norm._skipped
    return skipped if _fits(skipped, mean) else None


def _widened(statistic: Tensor, lasting: bool) -> Tensor:
    if not lasting or statistic.is_inference() or not is_concrete(statistic):
        return statistic.float()
    with torch.inference_mode(False):
        statistic.data = statistic.float()
    return statistic


def _fits(skipped: Tensor | None, mean: Tensor) -> bool:
    if skipped is None or skipped.device != mean.device or skipped.numel() != mean.numel() + 1:
        return False
    return torch.compiler.is_compiling() or is_concrete(skipped) == is_concrete(mean)
