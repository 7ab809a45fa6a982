"""Makes process groups that carry only the sync layers' all-reduces.

A group pairs collectives by their order alone. DistributedDataParallel starts its own whenever a
bucket is full, which with unused parameters is at another moment on each rank.
"""

import weakref

import torch
import torch.distributed as dist

from abnkit.sync._private import unregistered_group
from abnkit.sync.errors import ExchangeError

Dedicated = dict[tuple[str, tuple[int, ...]], "dist.ProcessGroup | None"]

_by_parent: "weakref.WeakKeyDictionary[dist.ProcessGroup, Dedicated]" = weakref.WeakKeyDictionary()


def dedicated_group(
    group: "dist.ProcessGroup", device: torch.device, absent: frozenset[int] = frozenset()
) -> "dist.ProcessGroup":
    """Returns a group of `group`'s ranks that are not `absent`. The first call waits for them."""
    if group not in _by_parent:
        _by_parent[group] = {}
        weakref.finalize(group, _close, _by_parent[group])
    groups, key = _by_parent[group], (device.type, tuple(sorted(absent)))
    if key not in groups:
        ranks = [rank for rank in dist.get_process_group_ranks(group) if rank not in absent]
        name = "-".join(["abnkit", group.group_name, *map(str, key[1])])
        groups[key] = unregistered_group(group, ranks, device, name)
    if groups[key] is None and absent:
        raise ExchangeError(
            "cannot go on without the ranks that have joined, on a backend other than gloo or "
            "NCCL. Pass throw_on_early_termination=True to join()"
        )
    return groups[key] or group


def _close(groups: Dedicated) -> None:
    """Runs when the parent group is freed, or at exit.

    If torch.distributed is still initialised, as after an error, a shutdown might wait for a dead
    rank.
    """
    for group in () if dist.is_initialized() else filter(None, groups.values()):
        group.shutdown()
    groups.clear()
