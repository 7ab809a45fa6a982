"""Where a call enters a model that has a budget."""

import inspect
import warnings
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit.nn import DataParallel
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat.budgets import Budget
from abnkit.remat.compiled import warn_in_compiled_code
from abnkit.remat.planner import Planner, StepPlan
from abnkit.remat.scope import is_checkpointed
from abnkit.remat.tape import active
from abnkit.reports.report import format_bytes
from abnkit.rewrite._private import BatchNorm
from abnkit.rewrite.fusion import known
from abnkit.rewrite.fusion.bindings import BoundForward, installed_on
from abnkit.rewrite.fusion.classes import why_forward_stays
from abnkit.rewrite.fusion.installing import FusingForward, UnguardedForward
from abnkit.rewrite.fusion.saving_check import users_level

PLANNER = "_abnkit_planner"
_TOLERANCE = 1.03  # of the model of memory
_NAMED = 4  # tensors, in a warning


def _run_planned(module: Any, forward: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if type(module).forward in known.FAST_PATHS:
        call = partial(UnguardedForward.enter, module, forward, args, kwargs)
    elif "_abnkit" in vars(module) and not isinstance(module, BatchNorm):
        call = partial(FusingForward.enter, module, forward, args, kwargs)
    else:
        call = partial(forward, *args, **kwargs)
    planner = planner_of(module)
    if planner is None or torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return call()
    if active.tape is not None or plain_ops_needed():
        return call()
    if is_checkpointed():
        _warn_once(planner, "checkpoint", _IN_A_CHECKPOINT)
        return call()
    result, plan = planner.run(module, call, (args, kwargs))
    is_over = plan is not None and plan.solution.peak > _TOLERANCE * plan.limit
    if plan and is_over and planner.budget.kind != "min" and "unmet" not in planner.warned:
        _warn_once(planner, "unmet", _unmet(planner.budget, plan))
    return result


class PlannedForward(BoundForward):
    """The forward of the module that a budget is for."""

    __slots__ = ()
    enter, is_followed = _run_planned, False

    @staticmethod
    def enter_compiled(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled() and not plain_ops_needed():
            warn_in_compiled_code(_COMPILED)
        return FusingForward.enter_compiled(module, args, kwargs)


def planner_of(module: nn.Module) -> Planner | None:
    return vars(module).get(PLANNER)


def budget_holder(model: nn.Module) -> nn.Module:
    """Each rank or replica runs the module inside a wrapper, within the budget."""
    while isinstance(model, DistributedDataParallel | nn.DataParallel | DataParallel):
        model = model.module
    return model


def why_no_budget(module: nn.Module) -> str | None:
    if why := why_forward_stays(module):
        return why
    if inspect.unwrap(type(module).forward) is nn.Module.forward:
        return "it has no forward. Give the budget to the module that you call"
    installed = installed_on(module)
    if installed and vars(module)["forward"] is not installed and not planner_of(module):
        return "its forward has been wrapped since it was converted. Give the budget first"
    return None


def give_budget(module: nn.Module, budget: Budget) -> None:
    vars(module)[PLANNER] = Planner(budget)
    installed = installed_on(module)
    if not isinstance(installed, PlannedForward) or installed.owner() is not module:
        PlannedForward.install(module)


def describe_budget(budget: Budget) -> str:
    if budget.kind in ("min", "auto"):
        return repr(budget.kind)
    return f"{budget.amount:g}" if budget.kind == "share" else format_bytes(budget.amount)


def peak_makers(plan: StepPlan) -> list[tuple[str, int]]:
    """What is in memory at the plan's peak, largest first."""
    graph = plan.graph
    moment = next(m for m in graph.moments(plan.solution.schedule) if m.total == plan.solution.peak)

    def name(value: int) -> str:
        module = graph.estimates[value].module or "the model's own forward"
        return f"the result of {graph.entries[value].op} in {module}"

    running = [v for v, entry in enumerate(graph.entries) if entry.step == moment.step]
    place = graph.estimates[running[-1]].module if running else "the loss"
    parts = [(name(value), graph.sizes[value]) for value in moment.held - graph.escaped]
    parts += [
        (f"{name(value)}, which other code holds", graph.sizes[value]) for value in graph.escaped
    ]
    parts += [
        (f"gradients and workspace at {place or 'the model'}", moment.gradients + moment.workspace),
        ("buffers that extensions fill", graph.untracked),
    ]
    return sorted((part for part in parts if part[1]), key=lambda part: -part[1])


def _unmet(budget: Budget, plan: StepPlan) -> str:
    peak, parts = plan.solution.peak, peak_makers(plan)
    named = [f"{what} ({format_bytes(size)})" for what, size in parts[:_NAMED]]
    if rest := peak - sum(size for _, size in parts[:_NAMED]):
        named.append(f"{format_bytes(rest)} of smaller tensors" if rest > 0 else "")
    return (
        f"abnkit cannot meet budget={describe_budget(budget)}, which allows this step "
        f"{format_bytes(plan.limit)}. It uses the least that it can: a peak of "
        f"{format_bytes(peak)}, or {peak / plan.graph.stock_peak:.2f} of the unconverted model's. "
        f"That is set by {'; '.join(filter(None, named))}. Results are right. A smaller batch "
        "needs less."
    )


_COMPILED = (
    "This model's budget is off under torch.compile, where it saves only what convert does with "
    "no budget. Results are right. Run it uncompiled for the budget to hold."
)
_IN_A_CHECKPOINT = (
    "This model's budget is off, because it runs inside a checkpoint, which decides what is kept. "
    "Results are right. Remove the checkpoint, or give the budget to the module around it."
)


def _warn_once(planner: Planner, topic: str, message: str) -> None:
    if topic not in planner.warned:
        planner.warned.add(topic)
        warnings.warn(message, stacklevel=users_level())
