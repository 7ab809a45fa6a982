"""Lets a training step run on a model and leave no trace on it.

The model's tensors are swapped for copies. A deep copy of the model would lose its compiled code,
fail on some models, and leave closures pointing at the original.
"""

import copy
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.memory._private import tensor_tables, tree_map
from abnkit.memory.sharding import shards_lent


class StandIns(dict[int, Tensor]):
    """The copy of each tensor, by the original's id."""

    def of(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if id(value) not in self:
            values = value.detach().clone()
            if isinstance(value, nn.Parameter):
                values = nn.Parameter(values, value.requires_grad)
            self[id(value)] = values.requires_grad_(value.requires_grad)
        return self[id(value)]

    def of_tree(self, tree: Any) -> Any:
        return tree_map(self.of, tree)

    def of_optimizer(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        """One with the same settings and no state yet."""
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
def standing_in(model: nn.Module) -> Iterator[StandIns]:
    """On leaving, every attribute of every module is the object that it was before."""
    with shards_lent(model) as shards, _swapped(model, shards) as stand_ins:
        yield stand_ins


@contextmanager
def _swapped(model: nn.Module, shards: list[nn.Parameter]) -> Iterator[StandIns]:
    modules = list(model.modules())
    # A model that a policy has prepared keeps its dtypes in helpers, which another policy edits.
    helpers = [
        value
        for module in modules
        for value in vars(module).values()
        if type(value).__module__.startswith("abnkit.precision")
    ]
    before = [(owner, dict(vars(owner))) for owner in (*modules, *helpers)]
    stand_ins = StandIns({id(shard): shard for shard in shards})
    try:
        for module in modules:
            for name, value in vars(module).items():
                # At its first step FSDP adds hooks for the state dict, which have to stay.
                if isinstance(value, dict | list | set) and not (shards and "state_dict" in name):
                    vars(module)[name] = copy.copy(value)
            for table in tensor_tables(module):
                table.update({name: stand_ins.of(value) for name, value in table.items()})
        yield stand_ins
    finally:
        for owner, attributes in before:
            vars(owner).clear()
            vars(owner).update(attributes)
