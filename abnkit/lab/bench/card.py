"""Whole training steps as a GPU user runs them: peak memory, wall time, and the card's own time."""

import copy
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile

from abnkit.lab.bench.layers import LAYOUTS
from abnkit.lab.bench.steps import METHODS
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.lab.models.building import MODELS, build_model
from abnkit.lab.workload.budgets import DEFAULT_BUDGETS
from abnkit.lab.workload.methods import apply_method
from abnkit.memory._private import allocator_events
from abnkit.memory.allocator import quiet_kineto
from abnkit.memory.trees import tensors_in
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Cost = TypeVar("Cost")


class Case(NamedTuple):
    model: str
    batch: int
    resolution: int
    layout: str

    def __str__(self) -> str:
        return f"{self.model}, {self.batch} at {self.resolution} px, {self.layout}"


_DEEPLAB = "deeplabv3_resnet50"
CASES = (
    Case("resnet50", 256, 224, "channels-last"),
    Case("resnet50", 128, 224, "planar"),
    Case(_DEEPLAB, 4, 769, "channels-last"),
    Case("resnet50", 32, 224, "channels-last"),
)
_STEPS_BETWEEN_WAITS = 4  # as in training, where the host runs ahead of the card


@dataclass(frozen=True)
class StepCost:
    case: str
    method: str
    peak_bytes: int  # above what is allocated between steps
    wall_seconds: float
    busy_seconds: float | None  # in kernels and copies; None on a CPU
    launches: int | None


@dataclass(frozen=True)
class CardBenchmark(Report):
    costs: list[StepCost]
    left_out: list[str]

    def title(self) -> str:
        return "Training steps under bf16 autocast, with shares of stock"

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
                "case": row["case"],
                "method": row["method"],
                "peak": f"{row['peak_bytes'] / 2**20:.0f} MiB ({row['peak_share']:.2f})",
                "wall time": f"{row['wall_seconds'] * 1e3:.1f} ms ({row['wall_share']:.2f})",
                "card busy": row["busy_seconds"] and f"{row['busy_seconds'] * 1e3:.1f} ms",
                "launches": row["launches"],
            }
            for row in self.rows()
        ]

    def notes(self) -> list[str]:
        left_out = [f"Left out: {case}." for case in self.left_out]
        return [f"The budget of planned is {DEFAULT_BUDGETS['planned']}.", *left_out]

    def plot(self) -> "Figure":
        from abnkit.lab.bench.plots import cost_figure

        return cost_figure(self.rows())


def benchmark_card_steps(
    batch: int | None,
    rounds: int,
    layouts: Sequence[str],
    peers: Sequence[str],
    device: torch.device,
    progress: Progress = no_progress,
) -> CardBenchmark:
    """`batch`, if given, replaces that of every case."""
    methods = [*METHODS, *(["compile"] if "compile" in peers else [])]
    cases = (case._replace(batch=batch or case.batch) for case in CASES if case.layout in layouts)
    measure = partial(_measure, methods=methods, rounds=rounds, device=device, progress=progress)
    return CardBenchmark(*measure_cases(dict.fromkeys(cases), measure))


def measure_cases(
    cases: Iterable[Case], measure: Callable[[Case], list[Cost]]
) -> tuple[list[Cost], list[str]]:
    """The costs, and the cases that were left out."""
    costs, left_out = [], []
    for case in cases:
        if case.model not in MODELS and find_spec("torchvision") is None:
            left_out.append(f"{case}, which needs torchvision")
            continue
        try:
            costs += measure(case)
        except torch.OutOfMemoryError:
            left_out.append(f"{case}, which does not fit; try a smaller --batch")
    return costs, left_out


def case_on(case: Case, device: torch.device) -> tuple[nn.Module, Tensor]:
    """The stock model and its batch."""
    form = LAYOUTS[case.layout]
    stock = _build(case.model).to(device, memory_format=form)  # type: ignore[call-overload]
    x = torch.randn(case.batch, 3, case.resolution, case.resolution, device=device)
    return stock, x.contiguous(memory_format=form)


def _measure(
    case: Case, methods: Sequence[str], rounds: int, device: torch.device, progress: Progress
) -> list[StepCost]:
    (stock, x), steps = case_on(case, device), {}
    for method in methods:
        model = apply_method(copy.deepcopy(stock), method, budget=DEFAULT_BUDGETS.get(method, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, fused=True)
        steps[method] = partial(_steps, model, optimizer, x)
    timers = {
        method: partial(seconds, partial(step, _STEPS_BETWEEN_WAITS), device)
        for method, step in steps.items()
    }
    times = interleaved_medians(timers, rounds, lambda _, share: progress(str(case), share))
    costs = []
    for method, step in steps.items():
        wall = times[method] / _STEPS_BETWEEN_WAITS
        peak, busy, launches = profiled(step, device)
        costs.append(StepCost(str(case), method, peak, wall, busy, launches))
    return costs


def _build(name: str) -> nn.Module:
    if name in MODELS:
        return build_model(name)
    from torchvision.models import get_model

    model: nn.Module = get_model(name, **{"weights_backbone": None} if name == _DEEPLAB else {})
    return model


def _steps(model: nn.Module, optimizer: torch.optim.Optimizer, x: Tensor, count: int = 1) -> None:
    for _ in range(count):
        with torch.autocast(x.device.type, torch.bfloat16):
            out = next(iter(tensors_in(model(x))))
        out.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def profiled(step: Callable[[], None], device: torch.device) -> tuple[int, Any, Any]:
    """The peak, the time in kernels, and their number."""
    if device.type != "cuda":
        with quiet_kineto(), profile(profile_memory=True) as trace:
            step()
        sizes = (event.size for event in allocator_events(trace))
        return max(itertools.accumulate(sizes)), None, None
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    with quiet_kineto(), profile(use_device="cuda", use_kineto=True) as trace:
        seconds(step, device)
    return torch.cuda.max_memory_allocated(device) - before, *card_time(trace.function_events)


def card_time(events: Any) -> tuple[float, int]:
    """A named range, such as an optimizer's step, is listed on the card too, around its kernels."""
    kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
    return sum(event.time_range.elapsed_us() for event in kernels) / 1e6, len(kernels)
