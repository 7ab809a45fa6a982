"""Training steps of ResNet-50 under each method, in both memory formats."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit.lab.bench.layers import LAYOUTS
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.models.building import build_model
from abnkit.lab.workload.budgets import DEFAULT_BUDGETS
from abnkit.lab.workload.methods import apply_method
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MODEL, RESOLUTION = "resnet50", 224
METHODS = ("stock", "checkpoint", "recompute", "recompute8", "planned")


@dataclass(frozen=True)
class StepBenchmark(Report):
    batch: int
    seconds: dict[str, dict[str, float]]  # by method, then by layout

    def title(self) -> str:
        return f"Training step of ResNet-50 with ReLU, float32, batch {self.batch}: share of stock"

    def rows(self) -> list[Row]:
        stock = self.seconds["stock"]
        return [
            {
                "method": method,
                **{layout: time / stock[layout] for layout, time in times.items()},
                "each at its best": min(times.values()) / min(stock.values()),
                "best layout": min(times, key=times.__getitem__),
                "best seconds": min(times.values()),
            }
            for method, times in self.seconds.items()
        ]

    def shown_rows(self) -> list[Row]:
        return [
            {
                key: f"{value:.2f}" if isinstance(value, float) else value
                for key, value in row.items()
            }
            for row in self.rows()
        ]

    def notes(self) -> list[str]:
        return [f"The budget of planned is {DEFAULT_BUDGETS['planned']}."]

    def plot(self) -> "Figure":
        from abnkit.lab.bench.plots import step_figure

        return step_figure(self.seconds, self.batch)


def benchmark_steps(
    batch: int,
    rounds: int,
    layouts: Sequence[str],
    peers: Sequence[str],
    device: torch.device,
    progress: Progress = no_progress,
) -> StepBenchmark:
    methods = [*METHODS, *(["compile"] if "compile" in peers else [])]
    stock = build_model(MODEL).to(device)
    images = torch.randn(batch, 3, RESOLUTION, RESOLUTION, device=device)
    labels = torch.zeros(batch, dtype=torch.int64, device=device)
    timers = {}
    for layout in layouts:
        x = images.contiguous(memory_format=LAYOUTS[layout])
        for method in methods:
            model = copy.deepcopy(stock).to(memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
            optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
            model = apply_method(model, method, budget=DEFAULT_BUDGETS.get(method, 1))
            step = partial(_step, model, optimizer, x, labels)
            timers[f"{method} {layout}"] = partial(seconds, step, device)
    times = interleaved_medians(timers, rounds, lambda _, share: progress("training steps", share))
    return StepBenchmark(
        batch, {m: {layout: times[f"{m} {layout}"] for layout in layouts} for m in methods}
    )


def _step(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, labels: Tensor) -> None:
    optimizer.zero_grad()
    F.cross_entropy(model(x), labels).backward()
    optimizer.step()
