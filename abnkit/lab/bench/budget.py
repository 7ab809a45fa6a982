"""The peak and the time of steps within a memory budget, beside the other exact methods."""

import copy
import importlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from abnkit.lab.bench.card import Case, case_on, measure_cases, profiled
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.workload.budgets import DEFAULT_BUDGET, method_label
from abnkit.lab.workload.methods import apply_method
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LAYOUT = "channels-last"
CASES: dict[Case, tuple[float | str, ...]] = {
    Case("resnet50", 16, 224, _LAYOUT): (0.4, 0.3, "min"),
    Case("unet", 4, 64, _LAYOUT): (0.33, "min"),
    Case("densenet121", 8, 224, _LAYOUT): ("min",),
    Case("efficientnet_b0", 8, 224, _LAYOUT): ("min",),
    Case("convnext_tiny", 8, 224, _LAYOUT): ("min",),
}


@dataclass(frozen=True)
class BudgetCost:
    case: str
    method: str
    budget: float | str | None
    peak_bytes: int  # above what is allocated between steps, which includes the gradients
    wall_seconds: float
    first_seconds: float  # of the first step, which makes the plan


@dataclass(frozen=True)
class BudgetBenchmark(Report):
    costs: list[BudgetCost]
    left_out: list[str]

    def title(self) -> str:
        return "Forward and backward in float32, with shares of stock"

    def rows(self) -> list[Row]:
        stock = {cost.case: cost for cost in self.costs if cost.method == "stock"}
        return [
            asdict(cost)
            | {"peak_share": cost.peak_bytes / stock[cost.case].peak_bytes}
            | {"wall_share": cost.wall_seconds / stock[cost.case].wall_seconds}
            for cost in self.costs
        ]

    def shown_rows(self) -> list[Row]:
        return [
            {
                "case": row["case"].removesuffix(f", {_LAYOUT}"),
                "method": method_label(row["method"], row["budget"]),
                "peak": f"{row['peak_bytes'] / 2**20:.0f} MiB ({row['peak_share']:.2f})",
                "time": f"{row['wall_seconds']:.3g} s ({row['wall_share']:.2f})",
                "first step": f"{row['first_seconds']:.3g} s",
            }
            for row in self.rows()
        ]

    def notes(self) -> list[str]:
        return [f"Left out: {case}." for case in self.left_out]

    def plot(self) -> "Figure":
        from abnkit.lab.bench.plots import cost_figure

        return cost_figure(self.rows())


def benchmark_budgets(
    batch: int | None,
    rounds: int,
    peers: Sequence[str],
    device: torch.device,
    progress: Progress = no_progress,
) -> BudgetBenchmark:
    """`batch`, if given, replaces that of every case."""
    cases = {case._replace(batch=batch or case.batch): budgets for case, budgets in CASES.items()}

    def measure(case: Case) -> list[BudgetCost]:
        methods: list[tuple[str, float | str | None]] = [("stock", None), ("checkpoint", None)]
        if case == next(iter(cases)):
            methods += [("recompute", None), *[("compile", DEFAULT_BUDGET)] * ("compile" in peers)]
        methods += [("planned", budget) for budget in cases[case]]
        return measure_methods(case, methods, rounds, device, progress)

    return BudgetBenchmark(*measure_cases(cases, measure))


def measure_methods(
    case: Case,
    methods: Sequence[tuple[str, float | str | None]],
    rounds: int,
    device: torch.device,
    progress: Progress = no_progress,
) -> list[BudgetCost]:
    """Each method with its budget, or None."""
    (stock, x), steps = case_on(case, device), {}
    for method, budget in methods:
        given = DEFAULT_BUDGET if budget is None else budget
        model = apply_method(copy.deepcopy(stock), method, budget=given)
        steps[method_label(method, budget)] = partial(_step, model, x)
    timers = {name: partial(seconds, step, device) for name, step in steps.items()}
    progress(str(case), 0)
    importlib.import_module("torch._dynamo")  # as an optimizer would have, before a first step
    first = {name: timer() for name, timer in timers.items()}
    times = interleaved_medians(timers, rounds, lambda _, share: progress(str(case), share))
    return [
        BudgetCost(str(case), *pair, profiled(steps[name], device)[0], times[name], first[name])
        for pair in methods
        for name in [method_label(*pair)]
    ]


def _step(model: nn.Module, x: Tensor) -> None:
    """The gradients add up, and so stay allocated, as a budget takes them to be."""
    model(x).square().mean().backward()
