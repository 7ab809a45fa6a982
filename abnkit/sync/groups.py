"""Decides which processes share a layer's statistics."""

import os
from datetime import timedelta
from typing import Any, Self, TypeAlias
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
import torch.distributed as dist
from torch import nn

from abnkit._pickles import pickled_stably
from abnkit.sync.errors import ExchangeError
from abnkit.sync.uneven_inputs import joined_among

# None is the default group. The integer is what `new_group` gives the ranks that it leaves out.
Group: TypeAlias = "dist.ProcessGroup | int | None"

# torchrun, srun, Open MPI and MPICH set these. SLURM_NTASKS would not do: it is set outside srun.
_RANK_COUNTS = ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")

_chosen: WeakValueDictionary[tuple[int, ...], Any] = WeakValueDictionary()
_active: WeakKeyDictionary[Any, dict[tuple[int, ...], Group]] = WeakKeyDictionary()


def default_group() -> "dist.ProcessGroup | None":
    if not dist.is_available():
        return None
    # torch.compile recompiles when WORLD changes, but not when is_initialized() does. And in
    # torch 2.11 it takes WORLD for a group even if it is None.
    world = dist.group.WORLD
    return world if world is not None and dist.is_initialized() else None


def announced_ranks() -> str | None:
    """Returns the variable by which a launcher says that there are several ranks, or None."""
    for name in _RANK_COUNTS:
        value = os.environ.get(name, "")
        if value:
            return f"{name}={value}" if value.isdigit() and int(value) > 1 else None
    return None


@pickled_stably
class GroupChoice:
    """Holds a layer's process group, which could not be copied or pickled by itself.

    A copy shares the group. A pickle holds a subgroup's ranks, and finds it again by those.
    """

    _alone = False

    def __init__(self, group: Group = None, ranks: tuple[int, ...] | None = None) -> None:
        if group is not None and not _is_group(group):
            raise TypeError(
                "group must be None or a process group, such as torch.distributed.new_group "
                f"returns, got {group!r}"
            )
        if isinstance(group, dist.ProcessGroup) and group is not default_group():
            ranks = tuple(dist.get_process_group_ranks(group))
            _chosen[ranks] = group
        self.group: Group = _chosen.get(ranks) if group is None and ranks else group
        self._ranks = ranks

    def was_launched_alone(self) -> bool:
        """Returns whether no launcher has announced several ranks.

        A true answer is cached, since the environment is slow to read and launchers set it early.
        """
        if torch.compiler.is_compiling():
            return announced_ranks() is None
        self._alone = self._alone or announced_ranks() is None
        return self._alone

    def peers(self) -> "dist.ProcessGroup | None":
        """Returns the group to synchronise with now, or None if this process is alone in it."""
        group = world = default_group()
        if world is None or isinstance(self.group, int):
            return None
        if self.group is not None:
            group = self.group
        elif self._ranks is not None and len(self._ranks) != world.size():
            raise ExchangeError(
                f"was saved with a group of ranks {list(self._ranks)}, and a process group does "
                "not outlive its processes. Make the group again and call "
                "abnkit.set_active_group(model, group), or pass None for all ranks"
            )
        return group if group is not None and group.size() - len(joined_among(group)) > 1 else None

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupChoice, (self.group if isinstance(self.group, int) else None, self._ranks)


def _is_group(group: object) -> bool:
    if isinstance(group, int):
        return dist.is_available() and group == dist.GroupMember.NON_GROUP_MEMBER
    return isinstance(group, dist.ProcessGroup)


def active_group(active: bool, *, timeout: timedelta | None = None) -> Group:
    """Returns the group of the ranks that pass True. Every rank must call it.

    A rank that passes False gets a placeholder, with which sync layers act locally. Each set of
    ranks gets its group once, with `timeout` as in `torch.distributed.new_group`.
    """
    world = default_group()
    if world is None:
        return None
    on_cpu = "cpu:" in dist.get_backend_config(world)
    flags = torch.zeros(world.size(), device="cpu" if on_cpu else "cuda")
    flags[world.rank()] = bool(active)
    dist.all_reduce(flags)
    ranks = tuple(rank for rank, flag in enumerate(flags.tolist()) if flag)
    if len(ranks) == world.size():
        return world
    groups = _active.setdefault(world, {(): dist.GroupMember.NON_GROUP_MEMBER})
    if ranks not in groups:
        groups[ranks] = dist.new_group(list(ranks), timeout=timeout)
    return groups[ranks]


def set_active_group(module: nn.Module, group: Group) -> None:
    """Calls `set_group(group)` on every layer in `module` that has it."""
    for layer in module.modules():
        set_group = getattr(layer, "set_group", None)
        if callable(set_group):
            set_group(group)
