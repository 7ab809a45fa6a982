"""Lets sync layers go on under `DistributedDataParallel.join()`, among the ranks that have data.

A rank that has run out only runs DDP's join hook, which has no way to take part in more. So that
hook is extended: in each step, every rank says whether it is still there.
"""

import functools
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abnkit._pickles import pickled_stably
from abnkit._torch_private import never_compiled
from abnkit.sync._private import goes_on_without_joined_ranks, running_ddp
from abnkit.sync.channels import channel_for

_joining: WeakSet[DistributedDataParallel] = WeakSet()
_joined: set[int] = set()  # global ranks


def joined_among(group: "dist.ProcessGroup") -> frozenset[int]:
    return frozenset(_joined and _joined.intersection(dist.get_process_group_ranks(group)))


@functools.cache
def extend_join_hook() -> None:
    """Once a sync layer exists. A model with none keeps PyTorch's hook."""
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
        channel_for(ddp.process_group, ddp.join_device)  # while every rank is here
        _joined.clear()
        if ddp not in _joining:  # it still is after a block that was disabled, or that failed
            _joining.add(ddp)
            vars(ddp)["_abnkit_join"] = ddp.module.register_forward_pre_hook(RollCall())

    def main_hook(self) -> None:
        # The others answer between DDP's collectives, which this rank has to match meanwhile.
        work, _ = _answer(self._ddp, present=False)
        self._inner.main_hook()
        work.wait()

    def post_hook(self, is_last_joiner: bool) -> None:
        _joined.clear()
        _joining.discard(self._ddp)
        vars(self._ddp).pop("_abnkit_join").remove()
        self._inner.post_hook(is_last_joiner)
        _catch_up(self._ddp, is_last_joiner)


def _sync_layers(ddp: DistributedDataParallel) -> list[Any]:
    return [module for module in ddp.modules() if vars(module).get("_identity") is not None]


def _catch_up(ddp: DistributedDataParallel, is_last_joiner: bool) -> None:
    """Gives all ranks the statistics of the last, as DDP does only if it broadcasts buffers."""
    work, flags = _answer(ddp, present=is_last_joiner)
    work.wait()
    channel, last = channel_for(ddp.process_group, ddp.join_device), flags.tolist()
    for layer in () if all(last) else _sync_layers(ddp):
        group = getattr(layer, "process_group", None) or layer._group_choice.group
        for statistic in layer._statistics() if group in (None, ddp.process_group) else ():
            if statistic is not None:
                wide = statistic.to(ddp.join_device, torch.float64, copy=True)
                channel.broadcast(wide, last.index(1)).wait()
                statistic.copy_(wide)


@pickled_stably
class RollCall:
    """A forward pre-hook, which a model that is saved inside `join()` takes along."""

    def __call__(self, module: nn.Module, _: object) -> None:
        _ask_who_is_left(module)


@never_compiled
def _ask_who_is_left(module: nn.Module) -> None:
    ddp = running_ddp()
    if ddp is None or ddp not in _joining or ddp.module is not module:
        return
    if goes_on_without_joined_ranks(ddp):
        work, flags = _answer(ddp, present=True)
        work.wait()
        ranks = dist.get_process_group_ranks(ddp.process_group)
        _joined.update(rank for rank, flag in zip(ranks, flags.tolist(), strict=True) if not flag)


def _answer(ddp: DistributedDataParallel, present: bool) -> tuple[Any, Tensor]:
    channel = channel_for(ddp.process_group, ddp.join_device)
    flags = torch.zeros(channel.size(), device=ddp.join_device)
    flags[channel.rank()] = present
    return dist.all_reduce(flags, dist.ReduceOp.SUM, channel, async_op=True), flags
