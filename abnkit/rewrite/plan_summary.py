"""Reports what a budget's latest plan keeps and replays in each module."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from torch import nn

from abnkit.remat.messages import describe_budget
from abnkit.remat.planner import Planner
from abnkit.reports import Report, Row, format_bytes
from abnkit.rewrite.budgeting import planner_of

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_BARS = 30


@dataclass(frozen=True)
class ModulePlan:
    module: str  # the module whose own forward made the tensors
    kept_bytes: int  # the bytes that are in memory when forward ends
    replayed_bytes: int  # a tensor counts each time that it is made again
    replays: int
    ops: str  # the names of the replayed ops
    extra_seconds: float


@dataclass(frozen=True)
class PlanSummary(Report):
    """Reports a budget's latest plan.

    `measured_peak_bytes` is the allocator's count. The other figures are the planner's.
    """

    budget: str
    peak_bytes: int | None  # None until a training step has run
    stock_peak_bytes: int | None
    modules: tuple[ModulePlan, ...]
    measured_peak_bytes: int | None = None  # None until backward has run, and on the meta device

    def title(self) -> str:
        if self.peak_bytes is None or not self.stock_peak_bytes:
            return f"budget={self.budget}: the first training step will make the plan"
        kept = format_bytes(sum(part.kept_bytes for part in self.modules))
        peak = self.measured_peak_bytes
        measured = "" if peak is None else f"; the step took {format_bytes(peak)}"
        return (
            f"budget={self.budget}: keeps {kept} and replays "
            f"{sum(part.replays for part in self.modules)} ops, for a planned peak of "
            f"{format_bytes(self.peak_bytes)} "
            f"({self.peak_bytes / self.stock_peak_bytes:.2f} of the unconverted model's){measured}"
        )

    def rows(self) -> list[Row]:
        return [asdict(part) for part in self.modules]

    def shown_rows(self) -> list[Row]:
        return [
            {
                "module": part.module or "(the model)",
                "kept": format_bytes(part.kept_bytes) if part.kept_bytes else None,
                "replayed": format_bytes(part.replayed_bytes) if part.replays else None,
                "ops replayed": part.ops or None,
            }
            for part in self.modules
        ]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import as_text, look_of, new_figure

        largest = sorted(self.modules, key=lambda p: -p.kept_bytes - p.replayed_bytes)[:_MOST_BARS]
        parts = [part for part in reversed(self.modules) if part in largest]
        names = [as_text(part.module or "(the model)") for part in parts]
        kept = [part.kept_bytes / 2**20 for part in parts]
        replayed = [part.replayed_bytes / 2**20 for part in parts]
        figure = new_figure(height=1.4 + 0.22 * len(parts))
        axes = figure.add_subplot(xlabel="MiB", title=f"budget={self.budget}")
        for label, sizes, left, look in (
            ("kept", kept, 0, look_of("stock")),
            ("replayed", replayed, kept, look_of("planned")),
        ):
            axes.barh(names, sizes, left=left, label=label, color=look.colour, hatch=look.hatch)
        axes.legend()
        return figure


def summarise_plan(model: nn.Module) -> PlanSummary | None:
    """Summarises the outermost budget in the model, if it has one."""
    found = ((name, planner_of(module)) for name, module in model.named_modules())
    return next((summarise_budget(planner, name) for name, planner in found if planner), None)


def summarise_budget(planner: Planner, prefix: str = "") -> PlanSummary:
    budget = describe_budget(planner.budget)
    if planner.latest is None:
        return PlanSummary(budget, None, None, ())
    plan, measured = planner.latest
    graph, solution = plan.graph, plan.solution
    times = Counter(value for phase in solution.schedule.phases for value, _ in phase.replays)
    kept, by_module = solution.schedule.kept | graph.escaped, defaultdict(list)
    for value in sorted(kept | times.keys()):
        by_module[graph.estimates[value].module].append(value)
    parts = []
    for module, values in by_module.items():
        ops = dict.fromkeys(graph.entries[value].op for value in values if times[value])
        parts.append(
            ModulePlan(
                module=".".join(filter(None, (prefix, module))),
                kept_bytes=sum(graph.sizes[value] for value in values if value in kept),
                replayed_bytes=sum(graph.sizes[value] * times[value] for value in values),
                replays=sum(times[value] for value in values),
                ops=", ".join(op.lstrip("_") for op in ops),
                extra_seconds=sum(graph.estimates[v].seconds * times[v] for v in values),
            )
        )
    return PlanSummary(budget, solution.peak, graph.stock_peak, (*parts,), measured)
