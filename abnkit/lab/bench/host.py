"""The host's share of a step, on networks so narrow that their arithmetic is negligible."""

import copy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.workload.methods import apply_method
from abnkit.nn import ABN, InPlaceABN, InPlaceABNSync
from abnkit.reports import Report, Row
from abnkit.rewrite import convert

if TYPE_CHECKING:
    from matplotlib.figure import Figure

WIDTH, SHAPE = 8, (2, 8, 4, 4)
CHAIN = 50
BUDGET = "min"  # which replays the most
STEPS_A_ROUND = 10


class _NarrowBlock(nn.Module):
    """Written as torchvision's bottleneck is."""

    def __init__(self, projects: bool) -> None:
        super().__init__()
        self.conv1, self.conv2, self.conv3 = (_conv() for _ in range(3))
        self.bn1, self.bn2, self.bn3 = (nn.BatchNorm2d(WIDTH) for _ in range(3))
        self.relu = nn.ReLU(inplace=True)
        self.downsample = nn.Sequential(_conv(), nn.BatchNorm2d(WIDTH)) if projects else None

    def forward(self, x: Tensor) -> Tensor:
        skip = x
        out: Tensor = self.relu(self.bn1(self.conv1(x)))
        out = self.relu(self.bn2(self.conv2(out)))
        out = self.bn3(self.conv3(out))
        if self.downsample is not None:
            skip = self.downsample(x)
        out += skip
        result: Tensor = self.relu(out)
        return result


@dataclass(frozen=True)
class HostCost:
    network: str
    method: str
    seconds: float
    python_calls: int


@dataclass(frozen=True)
class HostBenchmark(Report):
    costs: list[HostCost]

    def title(self) -> str:
        return "The host's time for a step with negligible arithmetic"

    def rows(self) -> list[Row]:
        stock = {cost.network: cost.seconds for cost in self.costs if cost.method == "stock"}
        return [
            {
                "network": cost.network,
                "method": cost.method,
                "share of stock": round(cost.seconds / stock[cost.network], 2),
                "Python calls": cost.python_calls,
            }
            for cost in self.costs
        ]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import look_of, new_figure

        rows = [row for row in self.rows() if row["method"] != "stock"]
        figure = new_figure(6, 1.2 + 0.4 * len(rows))
        axes = figure.subplots()
        for row in rows:
            look = look_of(row["method"].replace("convert", "recompute"))
            name = f"{row['network']}, {row['method']}"
            axes.barh(name, row["share of stock"], color=look.colour, hatch=look.hatch)
        axes.axvline(1, color="black", linewidth=1)
        axes.set(xlabel="host time, as a share of stock layers'")
        axes.invert_yaxis()
        return figure


def narrow_networks() -> dict[tuple[str, str], nn.Module]:
    """By network and method."""
    stages = ([_NarrowBlock(i == 0) for i in range(depth)] for depth in (3, 4, 6, 3))
    resnet = nn.Sequential(*(nn.Sequential(*blocks) for blocks in stages))
    return {
        ("ResNet-50", "stock"): resnet,
        ("ResNet-50", "convert"): convert(copy.deepcopy(resnet)),
        ("ResNet-50", "checkpoint"): apply_method(copy.deepcopy(resnet), "checkpoint"),
        ("ResNet-50", "planned"): convert(copy.deepcopy(resnet), budget=BUDGET),
        ("chain", "stock"): _chain(nn.BatchNorm2d, lambda _: nn.LeakyReLU(inplace=True)),
        **{("chain", kind.__name__): _chain(kind) for kind in (ABN, InPlaceABN, InPlaceABNSync)},
    }


def python_calls(model: nn.Module, x: Tensor) -> int:
    """In one step, on this thread."""
    calls, before = 0, sys.getprofile()

    def count(frame: object, event: str, argument: object) -> None:
        nonlocal calls
        calls += event == "call"

    sys.setprofile(count)
    try:
        _step(model, x)
    finally:
        sys.setprofile(before)
    return calls


def benchmark_host(
    rounds: int, device: torch.device, progress: Progress = no_progress
) -> HostBenchmark:
    models = {key: model.to(device) for key, model in narrow_networks().items()}
    x, threads = torch.randn(SHAPE, device=device), torch.get_num_threads()
    timers = {" ".join(key): partial(_time, model, x) for key, model in models.items()}
    torch.set_num_threads(1)
    try:
        times = interleaved_medians(timers, STEPS_A_ROUND * rounds, progress)
    finally:
        torch.set_num_threads(threads)
    return HostBenchmark(
        [HostCost(*key, times[" ".join(key)], python_calls(m, x)) for key, m in models.items()]
    )


def _conv() -> nn.Conv2d:
    return nn.Conv2d(WIDTH, WIDTH, 1, bias=False)


def _chain(*kinds: Callable[[int], nn.Module]) -> nn.Module:
    links = ([_conv(), *(kind(WIDTH) for kind in kinds)] for _ in range(CHAIN))
    return nn.Sequential(*(layer for link in links for layer in link))


def _time(model: nn.Module, x: Tensor) -> float:
    model.zero_grad()
    return seconds(partial(_step, model, x), x.device)


def _step(model: nn.Module, x: Tensor) -> None:
    model(x).sum().backward()
