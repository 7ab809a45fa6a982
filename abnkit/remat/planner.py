"""A model's budget, and the plans that it has made for the steps that it has seen."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit.remat import engine
from abnkit.remat._private import is_sharded
from abnkit.remat.budgets import Budget, free_bytes
from abnkit.remat.costs import OpPricer
from abnkit.remat.graph import Graph, Schedule
from abnkit.remat.scope import new_tape
from abnkit.remat.search import Solution, quickest

MOST_PLANS = 32
_HEADROOM = 0.9  # of free memory, for fragmentation and for what the model of memory misses
_SLACK = 1.15  # a plan that leaves more of its limit unused is made again


class Batch(NamedTuple):
    """What is known of a step before it runs."""

    device: torch.device
    modes: Hashable
    shapes: Hashable
    size: int


class StepPlan(NamedTuple):
    batch: Batch
    graph: Graph
    solution: Solution  # with its peak and seconds on this graph
    limit: float
    trace: Any  # the engine's forms of the graph and of the schedule
    schedule: Any
    least_share: float | None  # of the stock peak, if the limit could not be met


@pickled_stably
class Planner:
    """Replicas share it, and copies start afresh."""

    def __init__(self, budget: Budget) -> None:
        self.budget = budget
        self.plans: list[StepPlan] = []  # the latest first
        self.warned: set[str] = set()
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Planner, (self.budget,)

    def run(
        self, model: nn.Module, forward: Callable[[], Any], inputs: Any, bits: int | None
    ) -> tuple[Any, StepPlan | None]:
        """Returns the result of `forward`, and the plan for its backward if it needs one."""
        batch = batch_of(model, inputs)
        plans = self._nearest(batch)
        limit = self._limit_before(model, batch, plans)
        if self.budget.kind == "auto" and plans and _fits_with_ease(plans[0], batch, limit):
            return forward(), None
        guides = [_guide(plan, limit) for plan in plans]
        result, tape = record(model, batch.device, forward, bits, guides)
        with self._lock:
            plan = self._plan(batch, tape.trace, limit)
        if plan is not None:
            tape.follow(plan.schedule)
        return result, plan

    def _nearest(self, batch: Batch) -> list[StepPlan]:
        """A plan for a larger batch fits a smaller one too, so those come first."""
        return sorted(
            (plan for plan in self.plans if plan.batch.device == batch.device),
            key=lambda plan: (
                plan.batch.modes != batch.modes,
                plan.batch.shapes != batch.shapes,
                plan.batch.size < batch.size,
                abs(plan.batch.size - batch.size),
            ),
        )

    def _limit_before(self, model: nn.Module, batch: Batch, plans: list[StepPlan]) -> float | None:
        """None if it depends on the step."""
        if self.budget.kind != "auto":
            return self.budget.amount if self.budget.kind == "bytes" else None
        if plans and batch.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return plans[0].limit
        gradients = sum(p.nbytes for p in model.parameters() if _lacks_gradient(p))
        return max(0.0, _HEADROOM * free_bytes(batch.device) - gradients)

    def _plan(self, batch: Batch, trace: Any, limit: float | None) -> StepPlan | None:
        same = next((plan for plan in self.plans if plan.trace == trace), None)
        graph = Graph.of_trace(trace) if same is None else same.graph
        if not (graph.saved or graph.outputs):
            return None
        if limit is None:
            limit = self.budget.amount and self.budget.amount * graph.stock_peak
        similar = (
            [same] if same else [p for p in self._nearest(batch) if p.graph.has_shape_of(graph)]
        )
        for plan in similar[:3]:
            solution, least_share, for_engine = plan.solution, plan.least_share, plan.schedule
            if plan is not same:
                schedule = solution.schedule
                solution = solution._replace(
                    peak=graph.peak(schedule), seconds=graph.seconds(schedule)
                )
            if _suits(plan, solution, graph, limit):
                break
        else:
            # A model whose steps keep changing cannot afford the whole search each time.
            known = self.plans[0].solution if similar or len(self.plans) > 1 else None
            solution = quickest(graph, limit, known)
            least_share = solution.peak / graph.stock_peak if solution.peak > limit else None
            for_engine = _engine_schedule(solution.schedule, len(graph.entries))
        made = StepPlan(batch, graph, solution, limit, trace, for_engine, least_share)
        self.plans = [made, *(plan for plan in self.plans if plan is not same)][:MOST_PLANS]
        return made


def record(
    model: nn.Module,
    device: torch.device,
    forward: Callable[[], Any],
    bits: int | None = None,
    guides: Sequence[Any] = (),
) -> tuple[Any, Any]:
    """Runs `forward` on a tape that traces it, and returns the result and the tape.

    With no guide, the tape keeps only what cannot be replayed.
    """
    tape, result = new_tape(bits), None
    may_borrow_weights = not (dist.is_available() and dist.is_initialized() and is_sharded(model))
    with OpPricer(model) as pricer:
        if not guides:
            pricer.track_modules()
        tape.plan(device, may_borrow_weights, pricer, guides)
        tape.begin()
        try:
            result = forward()
        finally:
            tape.end(list(_tensors_among(result)))
    return result, tape


def _tensors_among(*items: Any, depth: int = 4) -> Iterator[Tensor]:
    """Looks into any list, tuple or dict, also of a subclass, and only so deep as to end."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif depth and isinstance(item, list | tuple | dict):
            parts = dict.values(item) if isinstance(item, dict) else item
            yield from _tensors_among(*parts, depth=depth - 1)


def _engine_schedule(schedule: Schedule, values: int) -> Any:
    kept, replayed = ([value in given for value in range(values)] for given in schedule[:2])
    return engine.library.Schedule(kept, replayed, schedule.phases)


def batch_of(model: nn.Module, inputs: Any) -> Batch:
    tensors = [t for t in _tensors_among(inputs) if not t.is_nested]
    first = next(model.parameters(), None)
    devices = [tensor.device for tensor in (first, *tensors) if tensor is not None]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    autocasts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    shapes = tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)
    return Batch(device, (model.training, autocasts), shapes, sum(map(Tensor.numel, tensors)))


def _guide(plan: StepPlan, limit: float | None) -> tuple[Any, Any, float]:
    """Gives the fields of `Guide` in kernels/engine/trace.h."""
    growth = math.inf if limit is None else limit / max(plan.solution.peak, 1)
    fits = growth >= 1 or plan.least_share is not None
    return plan.trace, plan.schedule if fits else None, max(growth, 1)


def _suits(plan: StepPlan, solution: Solution, graph: Graph, limit: float) -> bool:
    if plan.least_share is not None:
        share = solution.peak / graph.stock_peak
        return limit <= _SLACK * solution.peak and abs(share / plan.least_share - 1) < 0.05
    if solution.peak > limit:
        return False
    used = max(solution.peak, plan.limit if plan.graph is graph else 0)
    return not solution.seconds or limit <= _SLACK * used


def _fits_with_ease(plan: StepPlan, batch: Batch, limit: float | None) -> bool:
    """Then it need not even be recorded. The margin is for sizes that depend on the data."""
    is_known = plan.batch == batch and not plan.solution.seconds
    return is_known and limit is not None and 2 * plan.solution.peak <= limit


def _lacks_gradient(parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter.grad is None
