"""Runs a forward pass within its model's budget, and says so where the budget cannot hold."""

import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit.nn import DataParallel
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat import engine
from abnkit.remat.budgets import Budget
from abnkit.remat.compiled import warn_in_compiled_code
from abnkit.remat.planner import Planner, StepPlan
from abnkit.remat.scope import is_checkpointed
from abnkit.reports.report import format_bytes

PLANNER = "_abnkit_planner"
_TOLERANCE = 1.03  # of the model of memory
_NAMED = 4  # tensors, in a warning


def run_planned(
    module: nn.Module, forward: Callable[[], Any], inputs: Any, bits: int | None
) -> Any:
    """Runs `forward` within the module's budget, if it has one."""
    planner = planner_of(module)
    if planner is None or not torch.is_grad_enabled() or plain_ops_needed():
        return forward()
    require_engine()
    if (tape := engine.current_tape()) is not None and tape.is_planned:
        return forward()
    if is_checkpointed():
        _warn_once(planner, "checkpoint", _IN_A_CHECKPOINT)
        return forward()
    result, plan = planner.run(module, forward, inputs, bits)
    is_over = plan is not None and plan.solution.peak > _TOLERANCE * plan.limit
    if plan and is_over and planner.budget.kind != "min" and "unmet" not in planner.warned:
        _warn_once(planner, "unmet", _unmet(planner.budget, plan))
    return result


def require_engine() -> None:
    if not engine.load():
        raise RuntimeError(
            f"A memory budget needs abnkit's C++ engine, which cannot be had: {engine.failure}. "
            "Install a C++20 compiler and Python's headers, or convert the model with no budget."
        )


def warn_if_compiled(module: nn.Module) -> None:
    if hasattr(module, PLANNER) and torch.is_grad_enabled() and not plain_ops_needed():
        warn_in_compiled_code(_COMPILED)


def planner_of(module: nn.Module) -> Planner | None:
    return vars(module).get(PLANNER)


def budget_holder(model: nn.Module) -> nn.Module:
    """Each rank or replica runs the module inside a wrapper, within the budget."""
    while isinstance(model, DistributedDataParallel | nn.DataParallel | DataParallel):
        model = model.module
    return model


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
        warnings.warn(message, stacklevel=_users_level())


def _users_level() -> int:
    """Returns the stack level of the nearest caller outside abnkit and PyTorch."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("abnkit", "torch"):
            return level
    return 1
