"""Process groups that carry only the layers' exchanges.

A group pairs collectives by their order alone. DistributedDataParallel starts its own whenever a
bucket is full, which with unused parameters is at another moment on each rank.
"""

import weakref

import torch
import torch.distributed as dist

from abnkit.sync._private import unregistered_group
from abnkit.sync.errors import ExchangeError

Channels = dict[tuple[str, tuple[int, ...]], "dist.ProcessGroup | None"]

_channels: "weakref.WeakKeyDictionary[dist.ProcessGroup, Channels]" = weakref.WeakKeyDictionary()


def channel_for(
    group: "dist.ProcessGroup", device: torch.device, absent: frozenset[int] = frozenset()
) -> "dist.ProcessGroup":
    """For the ranks of `group` but the `absent` ones. The first call waits for them all."""
    if group not in _channels:
        _channels[group] = {}
        weakref.finalize(group, _close, _channels[group])
    channels, key = _channels[group], (device.type, tuple(sorted(absent)))
    if key not in channels:
        ranks = [rank for rank in dist.get_process_group_ranks(group) if rank not in absent]
        name = "-".join(["abnkit", group.group_name, *map(str, key[1])])
        channels[key] = unregistered_group(group, ranks, device, name)
    if channels[key] is None and absent:
        raise ExchangeError(
            "cannot go on without the ranks that have joined, on a backend other than gloo or "
            "NCCL. Pass throw_on_early_termination=True to join()"
        )
    return channels[key] or group


def _close(channels: Channels) -> None:
    """With the group, or at exit. After an error, a shutdown might wait for a dead rank."""
    for channel in () if dist.is_initialized() else filter(None, channels.values()):
        channel.shutdown()
    channels.clear()
