"""Builds cases that measure the time and peak memory of a whole model's step."""

import copy
import importlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.profiler import profile

from abnkit.lab.bench.runner import LAYOUTS, BenchSettings, Case, Contender, MissingPackageError
from abnkit.lab.common.measure import seconds
from abnkit.lab.models.building import MODELS, build_model
from abnkit.lab.workload.budgets import DEFAULT_BUDGET, DEFAULT_BUDGETS
from abnkit.lab.workload.methods import apply_method
from abnkit.memory._private import allocator_events
from abnkit.memory.allocator import quiet_kineto
from abnkit.memory.trees import tensors_in
from abnkit.reports import Row

Methods = Sequence[tuple[str, float | str | None]]  # each with its budget, if it takes one


@dataclass(frozen=True)
class Network:
    """A built-in model or one of torchvision's, with the size of its input."""

    model: str
    batch: int
    resolution: int
    layouts: Sequence[str] = ("channels-last",)

    def __str__(self) -> str:
        return f"{self.model}, {self.batch} at {self.resolution} px"


METHODS = ("stock", "checkpoint", "recompute", "recompute8", "planned")
FLOAT32_NETWORK = Network("resnet50", 16, 224, tuple(LAYOUTS))
AUTOCAST_NETWORKS = (
    Network("resnet50", 256, 224),
    Network("resnet50", 128, 224, ("planar",)),
    Network("deeplabv3_resnet50", 4, 769),
    Network("resnet50", 32, 224),
)
BUDGETS: dict[Network, tuple[float | str, ...]] = {
    Network("resnet50", 16, 224): (0.4, 0.3, "min"),
    Network("unet", 4, 64): (0.33, "min"),
    Network("densenet121", 8, 224): ("min",),
    Network("efficientnet_b0", 8, 224): ("min",),
    Network("convnext_tiny", 8, 224): ("min",),
}
_GPU_STEPS = 4  # are queued between two waits, because in training the host runs ahead of the GPU


def float32_cases(settings: BenchSettings) -> Iterator[Case]:
    return _cases(FLOAT32_NETWORK, _every_method(settings), settings)


def autocast_cases(settings: BenchSettings) -> Iterator[Case]:
    # With --batch, two of the networks become the same one.
    resized = (replace(each, batch=settings.batch or each.batch) for each in AUTOCAST_NETWORKS)
    for network in dict.fromkeys(resized):
        yield from _cases(network, _every_method(settings), settings, autocast=True)


def budget_cases(settings: BenchSettings) -> Iterator[Case]:
    for index, (network, budgets) in enumerate(BUDGETS.items()):
        others = ("recompute", "compile") if index == 0 else ()
        methods = [m for m in _every_method(settings) if m[0] in ("stock", "checkpoint", *others)]
        methods += [("planned", budget) for budget in budgets]
        # With no optimizer the gradients add up and stay allocated, which a budget assumes.
        yield from _cases(network, methods, settings, updates=False)


def _every_method(settings: BenchSettings) -> Methods:
    names = [*METHODS, "compile"] if "compile" in settings.peers else METHODS
    return [(name, DEFAULT_BUDGETS.get(name)) for name in names]


def _cases(
    network: Network,
    methods: Methods,
    settings: BenchSettings,
    *,
    autocast: bool = False,
    updates: bool = True,
) -> Iterator[Case]:
    """Yields the network's case, unless the settings leave out all of its layouts."""
    network, device = replace(network, batch=settings.batch or network.batch), settings.device
    layouts = [layout for layout in network.layouts if layout in settings.layouts]

    def build() -> list[Contender]:
        importlib.import_module("torch._dynamo")  # or the first step would pay for the import
        stock, contenders = _build(network.model).to(device), []
        images = torch.randn(network.batch, 3, *[network.resolution] * 2, device=device)
        batches = {name: images.contiguous(memory_format=LAYOUTS[name]) for name in layouts}
        for (layout, x), (method, budget) in itertools.product(batches.items(), methods):
            model = copy.deepcopy(stock).to(memory_format=LAYOUTS[layout])  # type: ignore[call-overload]
            model = apply_method(model, method, budget=budget or DEFAULT_BUDGET)
            optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9, fused=autocast)
            step = partial(_step, model, x, optimizer if updates else None, autocast)
            labels = {"case": str(network), "layout": layout, "method": method, "budget": budget}
            timer = partial(_time, step, device)
            contenders.append(Contender(labels, timer, partial(profiled, step, device)))
        return contenders

    if layouts:
        yield Case(str(network), build)


def _build(name: str) -> nn.Module:
    if name in MODELS:
        return build_model(name)
    if find_spec("torchvision") is None:
        raise MissingPackageError("torchvision")
    from torchvision.models import get_model

    no_download = {"weights_backbone": None} if name.startswith("deeplab") else {}
    model: nn.Module = get_model(name, **no_download)
    return model


def _step(
    model: nn.Module, x: Tensor, optimizer: torch.optim.Optimizer | None, autocast: bool
) -> None:
    with torch.autocast(x.device.type, torch.bfloat16, enabled=autocast):
        out = next(iter(tensors_in(model(x))))
    out.float().square().mean().backward()
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()


def _time(step: Callable[[], object], device: torch.device) -> float:
    count = 1 if device.type == "cpu" else _GPU_STEPS
    return seconds(lambda: [step() for _ in range(count)], device) / count


def profiled(step: Callable[[], None], device: torch.device) -> Row:
    """Returns the step's peak above what was allocated before it, and a GPU's kernel time."""
    if device.type != "cuda":
        with quiet_kineto(), profile(profile_memory=True) as trace:
            step()
        sizes = (event.size for event in allocator_events(trace))
        return {"peak_bytes": max(itertools.accumulate(sizes))}
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    with quiet_kineto(), profile(use_device="cuda", use_kineto=True) as trace:
        seconds(step, device)
    peak = torch.cuda.max_memory_allocated(device) - before
    return {"peak_bytes": peak} | gpu_time(trace.function_events)


def gpu_time(events: Any) -> Row:
    # The profiler also lists named ranges, such as an optimizer's step, around their kernels.
    kernels = [e for e in events if e.device_type.name == "CUDA" and not e.is_user_annotation]
    busy = sum(event.time_range.elapsed_us() for event in kernels) / 1e6
    return {"busy_seconds": busy, "launches": len(kernels)}
