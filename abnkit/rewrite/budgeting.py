"""Runs a converted model's forward pass within its budget."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit.nn import DataParallel
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat import messages
from abnkit.remat.compiled import warn_in_compiled_code
from abnkit.remat.passes import PlannedPass, batch_of
from abnkit.remat.planner import Planner
from abnkit.remat.recomputing import may_plan
from abnkit.remat.scope import may_be_run_again

# These name attributes of modules. One submodule also gets the model's planner, so that it can warn
# if it is called without the model's forward.
PLANNER, OWNERS_PLANNER = "_abnkit_planner", "_abnkit_owners_planner"


def run_planned(
    module: nn.Module, forward: Callable[[], Any], inputs: Any, bits: int | None
) -> Any:
    """Runs `forward` within the module's budget, if it has one."""
    planner = planner_of(module)
    if planner is None:
        return forward()
    planner.has_run = True
    if not may_plan(planner):
        return forward()
    planned = PlannedPass(planner, module, batch_of(module, inputs))
    if planned.is_needless():
        return forward()
    planned.begin(bits)
    try:
        result = forward()
    except BaseException:
        planned.end(has_failed=True)
        raise
    planned.end(result)
    return result


def warn_if_bypassed(part: nn.Module) -> None:
    """Warns if a part of a model with a budget is trained without the model's own forward."""
    planner = vars(part).get(OWNERS_PLANNER)
    is_training = part.training and torch.is_grad_enabled() and not may_be_run_again()
    if planner is not None and is_training and not planner.has_run:
        messages.warn_once(planner, messages.BYPASSED)


def warn_if_compiled(module: nn.Module) -> None:
    if hasattr(module, PLANNER) and torch.is_grad_enabled() and not plain_ops_needed():
        warn_in_compiled_code(messages.COMPILED)


def planner_of(module: nn.Module) -> Planner | None:
    return vars(module).get(PLANNER)


def budget_holder(model: nn.Module) -> nn.Module:
    """Returns the module inside any parallel wrapper, which each rank or replica runs."""
    while isinstance(model, DistributedDataParallel | nn.DataParallel | DataParallel):
        model = model.module
    return model
