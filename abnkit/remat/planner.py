"""Makes, reuses and corrects the plans of one budget."""

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from abnkit._pickles import pickled_stably
from abnkit.remat import engine
from abnkit.remat.budgets import Budget
from abnkit.remat.corrections import Readings, after_backward, after_forward
from abnkit.remat.graph import Graph
from abnkit.remat.search import Solution, quickest

MOST_PLANS = 32
_CLOSE = 1.015  # peaks within this ratio count as equal
# The planner searches again if another plan may be better by this ratio. The ratio is larger for
# new sizes, which may never come again.
_SLACK_OF_A_GUESS, _SLACK, _SLACK_OF_NEW_SIZES = 1.03, 1.15, 1.5
# The first steps may tune convolutions or set up libraries. So the readings of this many steps may
# lower a correction as well as raise it.
TRIAL_STEPS = 2


class Batch(NamedTuple):
    """Describes a step as far as it is known before it runs."""

    device: torch.device
    modes: Hashable = None
    shapes: Hashable = None
    size: int = 0


@dataclass(frozen=True)
class StepPlan:
    batch: Batch
    graph: Graph
    trace: Any  # the engine's form of the graph
    solution: Solution  # with its peak and seconds on this graph
    schedule: Any  # the engine's form of `solution.schedule`
    limit: float
    excess: float | None  # its peak over the graph's floor, if no search could meet the limit
    is_guess: bool = False  # its schedule was chosen with no measurement to trust
    measurements: int = 0
    calm_steps: int = 0  # the steps in a row that have stayed well below its peak
    is_stale: bool = False  # a correction has moved its peak since its schedule was chosen


@pickled_stably
class Planner:
    """Holds a budget and its plans. Replicas share it, and copies start afresh.

    Its methods take the `allowed` bytes, or None if the budget is a share or "min".
    """

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.plans: list[StepPlan] = []  # the latest first
        self.latest: tuple[StepPlan, int | None] | None = None  # a step's plan and measured peak
        self.missing_gradients = 0  # the bytes that parameters gained in the latest backward
        self.has_run = False
        self.warned: set[str] = set()
        self._patience = 8  # the calm steps after which a plan is measured afresh

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self.budget,)

    def nearest(self, batch: Batch) -> list[StepPlan]:
        """Sorts the plans by likeness. One for a larger batch fits a smaller one, and is first."""
        return sorted(
            (plan for plan in self.plans if plan.batch.device == batch.device),
            key=lambda plan: (
                plan.batch.modes != batch.modes,
                plan.batch.shapes != batch.shapes,
                plan.batch.size < batch.size,
                abs(plan.batch.size - batch.size),
            ),
        )

    def guides(self, batch: Batch, allowed: float | None) -> list[tuple[Any, Any, float, bool]]:
        """Describes the earlier plans to the engine, as `Guide` in kernels/engine/trace.h does."""
        guides = []
        for plan in self.nearest(batch):
            if plan.is_stale and plan.batch == batch:
                plan = self.revise(plan, allowed)
            growth = math.inf if allowed is None else allowed / max(plan.solution.peak, 1)
            fits = _CLOSE * growth >= 1 or plan.excess is not None
            is_settled = plan.measurements >= TRIAL_STEPS
            guides.append((plan.trace, plan.schedule if fits else None, max(growth, 1), is_settled))
        return guides

    def plan(self, batch: Batch, trace: Any, readings: Any, allowed: float | None) -> StepPlan:
        """Finds or makes the plan for a forward pass that has just ended."""
        plan = next((plan for plan in self.plans if plan.trace == trace), None)
        if plan is not None:
            plan = self.revise(replace(plan, batch=batch), allowed)
        else:
            graph = Graph.of_trace(trace)
            similar = [old for old in self.nearest(batch) if old.graph.has_shape_of(graph)][:3]
            like = next((old.graph for old in similar if old.measurements), None)
            graph = after_forward(graph, Readings.of(readings), like)
            limit = self._limit(graph, allowed)
            for old in similar:
                plan = replace(_on(old, graph, limit), batch=batch, trace=trace, measurements=0)
                if _suits(plan, _SLACK_OF_NEW_SIZES):
                    break
            else:
                # A model whose steps keep changing cannot afford the whole search each time.
                known = self.plans[0].solution if similar or len(self.plans) > 1 else None
                plan = _search(batch, graph, trace, limit, known)
            plan = self._store(replace(plan, is_guess=like is None))
        self.latest = plan, None
        return plan

    def measure(self, plan: StepPlan, readings: Any, allowed: float | None) -> StepPlan:
        """Corrects the plan's graph by the step that has followed it."""
        self.latest = plan, readings.peak
        is_trial = plan.measurements < TRIAL_STEPS
        if not is_trial and readings.peak <= _CLOSE * plan.solution.peak:
            is_calm = readings.peak < 0.95 * plan.solution.peak
            calm_steps = plan.calm_steps + 1 if is_calm else 0
            if calm_steps < self._patience:
                return self._store(replace(plan, calm_steps=calm_steps))
            # The steps no longer need the memory that raised the corrections, so measure afresh.
            # The next wait is longer, in case they need it again.
            self._patience *= 4
            return self._store(
                replace(plan, is_guess=True, calm_steps=0, measurements=TRIAL_STEPS - 1)
            )
        schedule = plan.solution.schedule
        graph = after_backward(plan.graph, schedule, Readings.of(readings), only_up=not is_trial)
        self.latest = replace(plan, graph=graph), readings.peak
        guessed, plan = plan.solution.peak, _on(plan, graph, self._limit(graph, allowed))
        is_new = not guessed / _CLOSE <= plan.solution.peak <= guessed * _CLOSE
        if plan.is_guess and plan.excess and is_new:
            plan = replace(plan, excess=1.0)  # the peak has moved, so a search may do better
        is_stale = plan.is_stale or is_new
        return self._store(replace(plan, measurements=plan.measurements + 1, is_stale=is_stale))

    def revise(self, plan: StepPlan, allowed: float | None) -> StepPlan:
        """Searches again, if the plan no longer suits its graph or its limit."""
        limit = self._limit(plan.graph, allowed)
        is_as_before = plan.limit / _SLACK <= limit <= plan.limit * _SLACK and not plan.is_stale
        if is_as_before and plan.solution.peak <= _CLOSE * limit:
            return self._store(plan)
        slack = _SLACK_OF_A_GUESS if plan.is_guess and plan.is_stale else _SLACK
        plan = replace(plan, limit=limit, is_stale=False)
        if not _suits(plan, slack):
            found = _search(plan.batch, plan.graph, plan.trace, limit, None, plan.solution)
            plan = replace(found, is_guess=plan.is_guess, measurements=plan.measurements)
        return self._store(plan)

    def _limit(self, graph: Graph, allowed: float | None) -> float:
        if allowed is None:
            return self.budget.amount and self.budget.amount * graph.stock_peak
        return min(allowed, _CLOSE * graph.stock_peak)

    def _store(self, plan: StepPlan) -> StepPlan:
        others = (other for other in self.plans if other.trace is not plan.trace)
        self.plans = [plan, *others][:MOST_PLANS]
        return plan


def _on(plan: StepPlan, graph: Graph, limit: float) -> StepPlan:
    """Returns the plan with the same schedule, on another graph of the same shape."""
    schedule = plan.solution.schedule
    solution = plan.solution._replace(peak=graph.peak(schedule), seconds=graph.seconds(schedule))
    return replace(plan, graph=graph, solution=solution, limit=limit)


def _suits(plan: StepPlan, slack: float) -> bool:
    peak = plan.solution.peak
    if peak <= _CLOSE * plan.limit:
        # A schedule that was chosen for the least peak is seldom the quickest one that fits.
        is_too_thrifty = plan.limit > slack * peak or (plan.excess and peak <= plan.limit)
        return not (plan.solution.seconds and is_too_thrifty)
    least = plan.graph.floor * (plan.excess or 0)  # what a search can be expected to find
    return plan.limit < least and peak <= min(slack, 1.1) * least


def _search(
    batch: Batch,
    graph: Graph,
    trace: Any,
    limit: float,
    known: Solution | None,
    present: Solution | None = None,
) -> StepPlan:
    solution = quickest(graph, limit, known, present)
    values = range(len(graph.entries))
    kept, replayed = ([value in given for value in values] for given in solution.schedule[:2])
    schedule = engine.library.Schedule(kept, replayed, solution.schedule.phases)
    excess = solution.peak / max(graph.floor, 1) if solution.peak > limit else None
    return StepPlan(batch, graph, trace, solution, schedule, limit, excess)
