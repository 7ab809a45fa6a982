"""Estimates the time that each memory budget would cost a model, from one forward pass."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Any, cast

from torch import Tensor, nn

from abnkit.memory._private import has_compiled_parts
from abnkit.memory.profiling import check_step
from abnkit.memory.step import Precision, Step, mean_of_outputs
from abnkit.remat.graph import Graph
from abnkit.remat.passes import stock_peak_of
from abnkit.remat.search import frontier
from abnkit.reports import Report, Row, format_bytes
from abnkit.rewrite.budgeting import budget_holder
from abnkit.rewrite.converting import with_budget

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class FrontierPoint:
    peak_bytes: int
    share: float  # the peak as a share of the unconverted model's
    extra_seconds: float  # the time that backward spends on running ops again
    extra_forwards: float  # that time as a multiple of one forward pass
    replays: int


@dataclass(frozen=True)
class Frontier(Report):
    """Lists the budgets that a model can meet, largest first, as the planner estimates them."""

    model: str
    device: str
    stock_peak_bytes: int
    points: tuple[FrontierPoint, ...]

    def title(self) -> str:
        stock = format_bytes(self.stock_peak_bytes)
        return f"Budgets for {self.model} on {self.device}, whose unconverted peak is {stock}"

    def rows(self) -> list[Row]:
        return [asdict(point) for point in self.points]

    def shown_rows(self) -> list[Row]:
        return [
            {
                "peak": format_bytes(point.peak_bytes),
                "share": f"{point.share:.2f}",
                "extra ms": f"{1000 * point.extra_seconds:,.1f}",
                "in forward passes": f"{point.extra_forwards:.2f}",
                "ops replayed": point.replays,
            }
            for point in self.points
        ]

    def notes(self) -> list[str]:
        device = "a data-centre GPU" if self.device == "meta" else "the device"
        return [f"Estimated from the ops' sizes and a model of {device}, not measured."]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import as_text, look_of, new_figure

        figure, stock = new_figure(), self.stock_peak_bytes / 2**20
        axes = figure.add_subplot(xlabel="peak (MiB)", ylabel="estimated extra time (ms)")
        peaks = [point.peak_bytes / 2**20 for point in self.points]
        times = [1000 * point.extra_seconds for point in self.points]
        for name, x, y in (("planned", peaks, times), ("stock", [stock], [0.0])):
            look = look_of(name)
            axes.plot(x, y, label=name, color=look.colour, marker=look.marker)
        axes.set_xlim(left=0)
        axes.set_title(as_text(f"Budgets for {self.model}"))
        conversions: Any = lambda x: x / stock, lambda x: x * stock
        shares = axes.secondary_xaxis("top", functions=conversions)
        shares.set_xlabel("share of the unconverted model's peak")
        axes.legend()
        return figure


def plan_memory(
    model: nn.Module,
    *inputs: Any,
    kwargs: Mapping[str, Any] | None = None,
    loss: Callable[[Any], Tensor] | None = None,
    precision: Precision = None,
) -> Frontier:
    """Returns the peaks that `convert(model, budget=...)` can reach, and the time each adds.

    It runs forward in the least memory that it can, and leaves the model as it was. The meta
    device allocates no activations. A converted model is planned with its own settings.
    The arguments are those of `profile_memory`. See docs/budget.md.
    """
    check_step("plan_memory", model, loss, precision)
    if has_compiled_parts(model):
        raise ValueError("plan_memory: budgets do not apply to compiled code. Pass it uncompiled")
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

    with step.on_copies() as step, with_budget(step.model, "min") as planner:
        replace(step, loss=recorded_loss).forward()
    if not planner.plans:
        raise ValueError("plan_memory: the model saves nothing for backward, so there is no plan")
    graph = planner.plans[0].graph
    return replace(graph, loss=loss_peaks[0] + sum(graph.sizes[value] for value in graph.outputs))
