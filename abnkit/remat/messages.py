"""Words the warnings that a budget is off, cannot be met, or has been exceeded."""

import sys
import traceback
import warnings

from abnkit.remat.budgets import Budget
from abnkit.remat.planner import Planner, StepPlan
from abnkit.remat.sizes import format_bytes

TOLERANCE = 1.03  # a step may go over its budget by this ratio
_NAMED = 4  # tensors, in a warning

COMPILED = (
    "abnkit's budget is off under torch.compile, where a model saves only what convert does with "
    "no budget. Results are right. Run it uncompiled for the budget to hold."
)
IN_A_CHECKPOINT = (
    "abnkit's budget is off, because it runs inside a checkpoint, which decides what is kept. "
    "Results are right. Remove the checkpoint, or give the budget to the module around it."
)
TRANSFORMED = (
    "abnkit's budget is off inside torch.func's transforms and in forward-mode differentiation. "
    "Results are right."
)
OPAQUE = (
    "abnkit's budget is off for most of this step, because ops on nested, sparse, distributed or "
    "forward-mode tensors cannot be run again in backward. Results are right."
)
NOTHING_SAVED = (
    "abnkit's budget is off, because a checkpoint, saved-tensor hooks or compiled code holds all "
    "that this step saves for backward. Results are right."
)
BYPASSED = (
    "This model's budget is off, because its parts are called without its own forward, as a "
    "training_step may do. Results are right. Put those calls and the loss inside "
    "`with abnkit.recompute(budget=...)`."
)


def describe_budget(budget: Budget) -> str:
    if budget.kind in ("min", "auto"):
        return repr(budget.kind)
    return f"{budget.amount:g}" if budget.kind == "share" else format_bytes(budget.amount)


def warn_once(planner: Planner, message: str) -> None:
    if message not in planner.warned:
        planner.warned.add(message)
        _warn(message)


def warn_unmet(planner: Planner, plan: StepPlan, limit: float) -> None:
    if not planner.warned.isdisjoint({"unmet", OPAQUE}):
        return
    planner.warned.add("unmet")
    peak = plan.solution.peak
    _warn(
        f"abnkit cannot meet budget={describe_budget(planner.budget)}, which allows this step "
        f"{format_bytes(limit)}. It uses the least that it can: a peak of {format_bytes(peak)}, or "
        f"{peak / plan.graph.stock_peak:.2f} of the unconverted model's. That is set by "
        f"{_peak_makers(plan)}. Results are right. A smaller batch needs less."
    )


def warn_exceeded(planner: Planner, plan: StepPlan, peak: int, limit: float) -> None:
    _warn(
        f"This step took {format_bytes(peak)}, where budget={describe_budget(planner.budget)} "
        f"allows {format_bytes(limit)}. Its peak was set by {_peak_makers(plan)}. abnkit has "
        "measured that now, and plans the next steps for it."
    )


def _peak_makers(plan: StepPlan) -> str:
    """Lists what is in memory at the plan's peak, largest first."""
    graph, peak = plan.graph, plan.solution.peak
    moment = next(m for m in graph.moments(plan.solution.schedule) if m.total == peak)

    def place(value: int) -> str:
        module = graph.estimates[value].module
        return graph.entries[value].op + (f" in {module}" if module else "")

    running = [v for v, entry in enumerate(graph.entries) if entry.step == moment.step]
    where = place(running[-1]) if running else "the loss"
    parts = [(f"the result of {place(v)}", graph.sizes[v]) for v in moment.held - graph.escaped]
    parts += [
        (f"the result of {place(v)}, which other code holds", graph.sizes[v]) for v in graph.escaped
    ]
    parts.append((f"gradients and temporaries at {where}", moment.gradients + moment.workspace))
    unrecorded = peak - sum(size for _, size in parts)
    parts.append(("tensors that abnkit has not recorded", unrecorded))
    parts.sort(key=lambda part: -part[1])
    parts[_NAMED:] = [("smaller tensors", sum(size for _, size in parts[_NAMED:]))]
    return "; ".join(f"{what} ({format_bytes(size)})" for what, size in parts if size > 0)


def _warn(message: str) -> None:
    """Points at the nearest caller outside abnkit and PyTorch."""
    frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
    packages = (frame.f_globals.get("__name__", "").partition(".")[0] for frame in frames)
    levels = (n for n, package in enumerate(packages, 1) if package not in ("abnkit", "torch"))
    warnings.warn(message, stacklevel=next(levels, 1))
