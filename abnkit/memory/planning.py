"""Finds what each budget would cost a model, from one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, cast

from torch import Tensor, nn

from abnkit.memory._private import has_compiled_parts
from abnkit.memory.frontier import Frontier, FrontierPoint
from abnkit.memory.profiling import check_step
from abnkit.memory.step import Precision, Step, mean_of_outputs
from abnkit.remat.graph import Graph
from abnkit.remat.passes import stock_peak_of
from abnkit.remat.search import frontier
from abnkit.rewrite.budgeting import budget_holder
from abnkit.rewrite.converting import with_budget


def plan_memory(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    precision: Precision = None,
) -> Frontier:
    """The peaks that `abnkit.convert(model, budget=...)` can reach, and the time that each adds.

    It runs forward in the least memory that it can, and leaves the model as it was. On the meta
    device nothing is computed or allocated. A converted model is planned with its own settings.
    The arguments are those of `profile_memory`. See docs/budget.md.
    """
    check_step("plan_memory", model, loss, precision)
    if has_compiled_parts(model):
        raise ValueError("plan_memory: a budget is for eager code. Pass the model uncompiled")
    step = Step(budget_holder(model), inputs, kwargs or {}, loss or mean_of_outputs, precision)
    graph = _graph_of(step)
    forward = sum(estimate.seconds for estimate in graph.estimates)
    points = (
        FrontierPoint(
            peak_bytes=solution.peak,
            share=solution.peak / graph.stock_peak,
            extra_seconds=float(solution.seconds),
            extra_forwards=solution.seconds / forward,
            replays=sum(len(phase.replays) for phase in solution.schedule.phases),
        )
        for solution in frontier(graph)
    )
    return Frontier(type(step.model).__name__, str(step.device), graph.stock_peak, (*points,))


def _graph_of(step: Step) -> Graph:
    loss_peaks = []

    def recorded_loss(output: Any) -> Tensor:
        value, peak = stock_peak_of(lambda: step.loss(output), step.device)
        loss_peaks.append(peak)
        return cast(Tensor, value)

    with step.rehearsal() as step, with_budget(step.model, "min") as planner:
        replace(step, loss=recorded_loss).forward()
    if not planner.plans:
        raise ValueError("plan_memory: the model's forward leaves backward nothing to plan")
    graph = planner.plans[0].graph
    return replace(graph, loss=loss_peaks[0] + sum(graph.sizes[value] for value in graph.outputs))
