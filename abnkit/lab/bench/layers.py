"""Forward plus backward of one layer, beside its peers."""

import importlib
import itertools
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.nn import ABN, InPlaceABN
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Shape = tuple[int, ...]

# (channels, side) of each distinct BatchNorm input at 224 px.
RESNET50_SHAPES = (
    *((64, 112), (64, 56), (128, 56), (256, 56), (128, 28), (256, 28)),
    *((512, 28), (256, 14), (512, 14), (1024, 14), (512, 7), (2048, 7)),
)
OTHER_SHAPES = {"segmentation": (2, 64, 512, 512), "points": (200_000, 64), "tiny": (2, 8, 4, 4)}
LAYOUTS = {"planar": torch.contiguous_format, "channels-last": torch.channels_last}
DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}
PEERS = ("compile", "inplace_abn")
GPU_CALLS = 8  # queued between waits, as in a model, so that launches overlap with running kernels

# Each speed-up is the first one's time over the second's.
_RATIOS = {
    "stock": ("stock", "inplace"),
    "compile": ("compile", "inplace"),
    "inplace_abn": ("inplace_abn", "inplace"),
    "ReLU: ABN over stock": ("stock_relu", "abn_relu"),
}
_LEAST_COPIES = 2.5  # forward reads one tensor and writes one; backward reads two and writes one


@dataclass(frozen=True)
class Timing:
    layout: str
    dtype: str
    group: str  # "resnet50", or one of OTHER_SHAPES
    shape: Shape
    seconds: dict[str, float]  # of each contender that can run this case


@dataclass(frozen=True)
class LayerBenchmark(Report):
    timings: list[Timing]

    def title(self) -> str:
        return "Speed of InPlaceABN over each peer, forward plus backward"

    def rows(self) -> list[Row]:
        """Geometric means over each group's shapes."""
        rows = []
        for group in ("resnet50", *OTHER_SHAPES):
            members = (timing for timing in self.timings if timing.group == group)
            for (layout, dtype), same in itertools.groupby(members, lambda t: (t.layout, t.dtype)):
                times = [timing.seconds for timing in same]
                row: Row = {"shapes": group, "layout": layout, "dtype": dtype}
                row |= {name: _mean_ratio(times, *pair) for name, pair in _RATIOS.items()}
                row["worst over stock"] = min(
                    time[peer] / time[ours]
                    for time in times
                    for peer, ours in _RATIOS.values()
                    if peer.startswith("stock")
                )
                row["2.5 copies"] = _LEAST_COPIES * (_mean_ratio(times, "copy", "inplace") or 0)
                rows.append(row)
        return rows

    def shown_rows(self) -> list[Row]:
        return [
            {
                key: f"{value:.2f}x" if isinstance(value, float) else value
                for key, value in row.items()
            }
            for row in self.rows()
        ]

    def notes(self) -> list[str]:
        return ["-: not asked for, not installed, or unable to run this case."]

    def plot(self) -> "Figure":
        from abnkit.lab.bench.plots import layer_figure

        return layer_figure([timing for timing in self.timings if timing.group == "resnet50"])


def _mean_ratio(times: Sequence[dict[str, float]], peer: str, ours: str) -> float | None:
    if not all(peer in time for time in times):
        return None
    return statistics.geometric_mean(time[peer] / time[ours] for time in times)


def benchmark_layers(
    batch: int,
    rounds: int,
    layouts: Sequence[str],
    dtypes: Sequence[str],
    peers: Sequence[str],
    device: torch.device,
    progress: Progress = no_progress,
) -> LayerBenchmark:
    shapes: list[tuple[str, Shape]] = [("resnet50", (batch, c, s, s)) for c, s in RESNET50_SHAPES]
    cases = [
        (layout, dtype, group, shape)
        for layout, dtype, (group, shape) in itertools.product(
            layouts, dtypes, [*shapes, *OTHER_SHAPES.items()]
        )
        if len(shape) == 4 or layout == layouts[0]  # (N, C) has one layout
    ]
    timings = []
    for index, (layout, dtype, group, shape) in enumerate(cases):
        progress(f"{layout} {dtype} {shape}", index / len(cases))
        memory_format = LAYOUTS[layout] if len(shape) == 4 else torch.contiguous_format
        x = torch.empty(shape, device=device, dtype=DTYPES[dtype], memory_format=memory_format)
        calls = 100 if group == "tiny" else 1 if x.is_cpu else GPU_CALLS
        times = time_contenders(x.normal_(), peers, rounds, calls)
        timings.append(Timing(layout if len(shape) == 4 else "rows", dtype, group, shape, times))
    return LayerBenchmark(timings)


def time_contenders(x: Tensor, peers: Sequence[str], rounds: int, calls: int) -> dict[str, float]:
    """Median seconds for a call, with `calls` of them between two waits for the device."""
    channels, grad, copy = x.size(1), torch.randn_like(x), torch.empty_like(x)
    norm = nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d
    # Float32 parameters, as under autocast, are what the stock kernels are tuned for.
    layers: dict[str, nn.Module] = {
        "stock": nn.Sequential(norm(channels), nn.LeakyReLU(inplace=True)),
        "inplace": InPlaceABN(channels, inplace=True),
        "stock_relu": nn.Sequential(norm(channels), nn.ReLU(inplace=True)),
        "abn_relu": ABN(channels, activation="relu"),
    }
    if "compile" in peers:
        torch.compiler.reset()
        layers["compile"] = nn.Sequential(norm(channels), nn.LeakyReLU())
        layers["compile"] = torch.compile(layers["compile"], dynamic=False)  # type: ignore[assignment]
    if "inplace_abn" in peers and (layer := _original_layer(x)) is not None:
        layers["inplace_abn"] = layer
    timers: dict[str, Callable[[], float]] = {
        name: partial(_time_layer, layer.to(x.device), x, grad, calls)
        for name, layer in layers.items()
    }
    timers["copy"] = lambda: seconds(lambda: [copy.copy_(x) for _ in range(calls)], x.device)
    return {name: time / calls for name, time in interleaved_medians(timers, rounds).items()}


def _original_layer(x: Tensor) -> nn.Module | None:
    """The `inplace_abn` package's layer, if it is installed and takes such an input."""
    try:
        package: Any = importlib.import_module("inplace_abn")
        layer: nn.Module = package.InPlaceABN(x.size(1)).to(x.device)
        _time_layer(layer, x[:2], torch.ones_like(x[:2]), 1)
    except (ImportError, RuntimeError):
        return None
    return None if isinstance(layer, ABN) else layer  # compat.install() makes it ours


def _time_layer(layer: nn.Module, source: Tensor, grad: Tensor, calls: int) -> float:
    leaves = [source.detach().requires_grad_() for _ in range(calls)]
    inputs = [leaf.clone() for leaf in leaves]  # stand for convolutions' outputs, and are not timed
    # One peer writes over the gradient that it is given.
    grads = [grad.clone() for _ in range(calls)]

    def run() -> None:
        torch.autograd.grad([layer(x) for x in inputs], [*leaves, *layer.parameters()], grads)

    return seconds(run, source.device)
