"""Measures the host's time for a step, on networks so narrow that arithmetic is negligible."""

import copy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from abnkit.lab.bench.runner import BenchSettings, Case, Contender
from abnkit.lab.common.measure import seconds
from abnkit.lab.workload.methods import apply_method
from abnkit.nn import ABN, InPlaceABN, InPlaceABNSync
from abnkit.rewrite import convert

WIDTH, SHAPE = 8, (2, 8, 4, 4)
CHAIN = 50
BUDGET = "min"  # makes backward repeat the most ops


class _NarrowBlock(nn.Module):
    """A bottleneck block with the same Python calls as torchvision's."""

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


def narrow_networks() -> dict[tuple[str, str], nn.Module]:
    """Returns the models by the names of their network and method."""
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
    """Counts the Python functions that one step calls on this thread."""
    calls, before = 0, sys.getprofile()

    def count(frame: object, event: str, argument: object) -> None:
        nonlocal calls
        calls += event == "call"

    with _one_thread():
        sys.setprofile(count)
        try:
            _step(model, x)
        finally:
            sys.setprofile(before)
    return calls


def host_cases(settings: BenchSettings) -> Iterator[Case]:
    x = torch.randn(SHAPE, device=settings.device)

    def contender(network: str, method: str, model: nn.Module) -> Contender:
        return Contender(
            {"case": network, "method": method},
            partial(_time, model.to(x.device), x),
            lambda: {"python_calls": python_calls(model, x)},
        )

    yield Case("narrow networks", lambda: [contender(*k, m) for k, m in narrow_networks().items()])


def _conv() -> nn.Conv2d:
    return nn.Conv2d(WIDTH, WIDTH, 1, bias=False)


def _chain(*kinds: Callable[[int], nn.Module]) -> nn.Module:
    links = ([_conv(), *(kind(WIDTH) for kind in kinds)] for _ in range(CHAIN))
    return nn.Sequential(*(layer for link in links for layer in link))


def _time(model: nn.Module, x: Tensor) -> float:
    model.zero_grad()
    with _one_thread():
        return seconds(partial(_step, model, x), x.device)


@contextmanager
def _one_thread() -> Iterator[None]:
    # Waking other threads would take longer than the arithmetic. Calls are counted on one thread
    # too, since more would change the workspaces, and a budget would then plan again.
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def _step(model: nn.Module, x: Tensor) -> None:
    model(x).sum().backward()
