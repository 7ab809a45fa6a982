"""Gives a measured step copies of the model's tensors, and an optimizer for those copies."""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from abnkit.memory.sharding import shards_lent
from abnkit.precision import stand_ins as shared


class StepStandIns(shared.StandIns):
    def of_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """Returns an optimizer with the same settings and no state yet."""
        if not any(id(p) in self for group in optimizer.param_groups for p in group["params"]):
            raise ValueError("profile_memory: the optimizer has the parameters of another model")
        memo: dict[int, Any] = {**self, id(optimizer.state): defaultdict(dict)}
        twin = copy.deepcopy(optimizer, memo)
        for name in vars(optimizer).keys() - vars(twin).keys():
            # A subclass's own settings, which deepcopy drops. A scheduler's `step` is not one.
            if not callable(value := getattr(optimizer, name)):
                setattr(twin, name, copy.deepcopy(value, memo))
        return twin


@contextmanager
def standing_in(model: nn.Module) -> Iterator[StepStandIns]:
    """On leaving, every attribute of every module is the object that it was before."""
    with shards_lent(model) as shards:
        stand_ins = StepStandIns()
        stand_ins.update({id(shard): shard for shard in shards})
        # At its first step FSDP adds hooks for the state dict, which have to stay.
        lasting = "state_dict" if shards else None
        with shared.standing_in(shared.attributes_of(model), stand_ins, lasting):
            yield stand_ins
