"""Applies each way of saving activation memory to a model, by the method's name."""

from collections.abc import Sequence
from typing import Any

from torch import nn

import abnkit
from abnkit.lab.common.parameters import one_of
from abnkit.lab.workload.blocks import (
    add_checkpoints,
    describe_blocks,
    describe_checkpoints,
    named_blocks,
)
from abnkit.lab.workload.budgets import DEFAULT_BUDGET, budget_for
from abnkit.lab.workload.original import with_original_layers
from abnkit.memory._private import BudgetedInductor, allow_recompiles

METHODS = (
    "stock",
    "checkpoint",
    "inplace",
    "recompute",
    "recompute8",
    "planned",
    "compile",
    "inplace_abn",
)

_CONVERSIONS: dict[str, dict[str, Any]] = {
    "inplace": {"strategy": "inplace"},
    "recompute": {"strategy": "recompute"},
    "recompute8": {"strategy": "recompute", "bits": 8},
}


def apply_method(
    model: nn.Module,
    method: str,
    *,
    sync: bool = False,
    budget: float | str = DEFAULT_BUDGET,
    blocks: Sequence[str] = (),
) -> nn.Module:
    """Returns the changed model, which keeps its parameters and state-dict keys.

    With `sync`, the methods that are not abnkit's use `nn.SyncBatchNorm`, which needs GPUs.
    `budget` is that of `planned`, or the compiler's `activation_memory_budget`. `blocks` are the
    modules that `checkpoint` and `compile` wrap, in place of the usual blocks and the whole model.
    """
    one_of("method", method, METHODS, exact=True)
    budget = budget_for(method, budget)
    if settings := {"budget": budget} if method == "planned" else _CONVERSIONS.get(method):
        converted: nn.Module = abnkit.convert(model, sync=sync, **settings)
        return converted
    if sync:
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    if method == "inplace_abn":
        return with_original_layers(model)
    if method == "checkpoint":
        add_checkpoints(model, blocks)
    elif method == "compile":
        allow_recompiles()
        for block in named_blocks(model, blocks).values() or [model]:
            block.compile(backend=BudgetedInductor(float(budget)), dynamic=False)
    return model


def wrapped_by(method: str, model: nn.Module, blocks: Sequence[str] = ()) -> str | None:
    """Describes the parts of a stock model that `checkpoint` or `compile` would wrap."""
    if method == "compile":
        return describe_blocks(named_blocks(model, blocks)) or "the whole model"
    return describe_checkpoints(model, blocks) if method == "checkpoint" else None
