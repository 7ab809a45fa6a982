"""Lets sync layers go on under `DistributedDataParallel.join()`, among the ranks that have data.

A rank whose data has run out is said to have joined. It runs only DDP's join hook, which knows
nothing of sync layers. So that hook is extended: in each step, every rank says whether it has data.

NCCL needs every rank to start its collectives in one order. So this one runs on DDP's own group,
right after the last that DDP starts before forward. The host waits for it, and so for all of those,
before a layer uses another group.
"""

import functools
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit._pickles import pickled_stably
from abnkit._torch_private import never_compiled
from abnkit.sync._private import (
    after_forward_collectives,
    goes_on_without_joined_ranks,
    running_ddp,
)

_joining: WeakSet[DistributedDataParallel] = WeakSet()
_joined: set[int] = set()  # the global ranks whose data has run out


def joined_among(group: "dist.ProcessGroup") -> frozenset[int]:
    return frozenset(_joined and _joined.intersection(dist.get_process_group_ranks(group)))


@functools.cache
def extend_join_hook() -> None:
    """Patches DDP when the first sync layer is made. Models with none keep PyTorch's hook."""
    original = DistributedDataParallel.join_hook

    @functools.wraps(original)
    def join_hook(ddp: DistributedDataParallel, **options: Any) -> Any:
        hook = original(ddp, **options)
        syncs = bool(_sync_layers(ddp))
        return _JoinHook(ddp, hook) if syncs and ddp.process_group.size() > 1 else hook

    DistributedDataParallel.join_hook = join_hook  # type: ignore[assignment]


class _JoinHook:
    def __init__(self, ddp: DistributedDataParallel, inner: Any) -> None:
        self._ddp, self._inner = ddp, inner
        _joined.clear()
        # It is still there after a `join` block that was disabled or failed.
        if ddp not in _joining:
            _joining.add(ddp)
            vars(ddp)["_abnkit_join"] = ddp.module.register_forward_pre_hook(JoinedRanksHook())

    def main_hook(self) -> None:
        with after_forward_collectives(self._ddp, lambda: _gather_flags(self._ddp, False)):
            self._inner.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        _joined.clear()
        _joining.discard(self._ddp)
        vars(self._ddp).pop("_abnkit_join").remove()
        self._inner.post_hook(is_last_joiner)
        _catch_up(self._ddp, is_last_joiner)


def _sync_layers(ddp: DistributedDataParallel) -> list[Any]:
    return [module for module in ddp.modules() if vars(module).get("_identity") is not None]


def _catch_up(ddp: DistributedDataParallel, is_last_joiner: bool) -> None:
    """Gives all ranks the last rank's statistics. DDP does that only if it broadcasts buffers."""
    last = _gather_flags(ddp, is_last_joiner)
    for layer in () if all(last) else _sync_layers(ddp):
        group = getattr(layer, "process_group", None) or layer._group_choice.group
        for statistic in layer.buffers(recurse=False) if group in (None, ddp.process_group) else ():
            wide = statistic.to(ddp.join_device, torch.float64, copy=True)
            ddp.process_group.broadcast(wide, last.index(1)).wait()
            statistic.copy_(wide)


@pickled_stably
class JoinedRanksHook:
    """Finds the joined ranks before forward. It is pickled with a model saved inside `join()`."""

    def __call__(self, module: nn.Module, _: object) -> None:
        _find_joined_ranks(module)


@never_compiled
def _find_joined_ranks(module: nn.Module) -> None:
    ddp = running_ddp()
    if ddp is None or ddp not in _joining or ddp.module is not module:
        return
    if goes_on_without_joined_ranks(ddp):
        flags = _gather_flags(ddp, True)
        ranks = dist.get_process_group_ranks(ddp.process_group)
        _joined.update(rank for rank, flag in zip(ranks, flags, strict=True) if not flag)


def _gather_flags(ddp: DistributedDataParallel, flag: bool) -> list[float]:
    """Returns every rank's flag, in the order of DDP's group."""
    group = ddp.process_group
    flags = torch.zeros(group.size(), device=ddp.join_device)
    flags[group.rank()] = flag
    # As an asynchronous op, it queues on NCCL's stream after DDP's unfinished collectives.
    dist.all_reduce(flags, dist.ReduceOp.SUM, group, async_op=True).wait()
    return flags.tolist()
