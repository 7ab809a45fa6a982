"""Wraps the private parts of torch.distributed. tests/sync/test_private.py checks each."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def unregistered_group(
    parent: "dist.ProcessGroup", ranks: list[int], device: torch.device, name: str
) -> "dist.ProcessGroup | None":
    """Makes a group of some of `parent`'s global `ranks`, or None unless it is on gloo or NCCL.

    It has `parent`'s timeout, and only those ranks call this. `new_group` would not do: it either
    needs every process, or names the group by a count that differs between ranks with different
    subgroups.
    """
    config = dict(pair.split(":") for pair in dist.get_backend_config(parent).split(","))
    kind = config.get(device.type)
    if kind not in ("gloo", "nccl"):
        return None
    like: Any = parent._get_backend(device)
    timeout = getattr(like, "wrapped_pg", like).options._timeout
    store = dist.PrefixStore(f"{name}/{device.type}/", parent.get_group_store())  # type: ignore[attr-defined]
    place = ranks.index(dist.get_rank()), len(ranks)
    backend: Any
    if kind == "gloo":
        backend = dist.ProcessGroupGloo(store, *place, timeout=timeout)
    else:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = timeout, ranks
        options.group_name = name  # type: ignore[assignment]
        backend = dist.ProcessGroupNCCL(store, *place, options)
    group = dist.ProcessGroup(store, *place)
    backend_type = getattr(dist.ProcessGroup.BackendType, kind.upper())
    group._set_default_backend(backend_type)
    group._register_backend(torch.device(device.type), backend_type, backend)
    return group


def running_ddp() -> DistributedDataParallel | None:
    """Returns the DistributedDataParallel whose forward is running, if any."""
    return DistributedDataParallel._get_active_ddp_module()  # type: ignore[no-any-return]


@contextmanager
def after_forward_collectives(
    ddp: DistributedDataParallel, callback: Callable[[], object]
) -> Iterator[None]:
    """Makes DDP's join hook run `callback` between the collectives of forward and of backward."""
    last = ddp._check_global_requires_backward_grad_sync

    def followed(*arguments: Any, **options: Any) -> Any:
        result = last(*arguments, **options)
        callback()
        return result

    vars(ddp)["_check_global_requires_backward_grad_sync"] = followed
    try:
        yield
    finally:
        del vars(ddp)["_check_global_requires_backward_grad_sync"]


def goes_on_without_joined_ranks(ddp: DistributedDataParallel) -> bool:
    config = ddp._join_config
    return bool(config.enable and not config.throw_on_early_termination)
