"""`abnkit.scatter` beside `Tensor.scatter_reduce`, on points in random order."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from abnkit.functional.scattering import scatter
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import interleaved_medians, seconds
from abnkit.lab.models.voxel_network import Scatter, torch_scatter
from abnkit.ops.scatter_reference import REDUCTIONS
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_DTYPES = ("float32", "float16", "bfloat16")
_PASSES = ("forward", "both")


@dataclass(frozen=True)
class ScatterSpeed(Report):
    points: int
    channels: int
    timings: list[Row]

    def title(self) -> str:
        return (
            f"Speed of abnkit.scatter over Tensor.scatter_reduce, {self.points:,} points of "
            f"{self.channels} channels"
        )

    def rows(self) -> list[Row]:
        return self.timings

    def shown_rows(self) -> list[Row]:
        return [
            {
                **{name: row[name] for name in ("dtype", "voxels", "reduce")},
                "forward": f"{_speedup(row, 'forward'):.2f}",
                "with backward": f"{_speedup(row, 'both'):.2f}",
            }
            for row in self.timings
        ]

    def notes(self) -> list[str]:
        ratios = {name: [_speedup(row, name) for row in self.timings] for name in _PASSES}
        forward, both = (f"{min(r):.2f} to {max(r):.2f}" for r in ratios.values())
        return [f"Forward: {forward} times as fast. With backward: {both}."]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import look_of, new_figure

        figure = new_figure(7, 1 + 0.2 * len(self.timings))
        axes = figure.subplots()
        labels = [f"{r['dtype']}, {r['voxels']:,} voxels, {r['reduce']}" for r in self.timings]
        for i, (name, label) in enumerate(zip(_PASSES, ("forward", "with backward"), strict=True)):
            look, ratios = look_of(name, i), [_speedup(row, name) for row in self.timings]
            axes.scatter(ratios, labels, color=look.colour, marker=look.marker, label=label)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(xlabel="speed over Tensor.scatter_reduce (ratio)", xlim=(0, None))
        axes.invert_yaxis()
        axes.legend()
        return figure


def scatter_benchmark(
    points: int, channels: int, sizes: Sequence[int], rounds: int, device: torch.device
) -> ScatterSpeed:
    if min(points, channels, rounds, *sizes) < 1:
        raise InputError("points, channels, voxels and rounds must each be at least 1")
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(points, channels, generator=generator)
    timings = []
    for dtype, size in itertools.product(_DTYPES, sizes):
        src = values.to(device, getattr(torch, dtype))
        index = torch.randint(size, (points,), generator=generator).to(device)
        grad = torch.randn(size, channels, generator=generator).to(src)
        for reduce in REDUCTIONS:
            timers = {
                f"{method}_{name}_seconds": partial(
                    seconds, partial(run, pool, src, index, grad, reduce), device
                )
                for name, run in zip(_PASSES, (_forward, _both), strict=True)
                for method, pool in (("torch", torch_scatter), ("abnkit", scatter))
            }
            case = {"dtype": dtype, "voxels": size, "reduce": reduce}
            timings.append(case | interleaved_medians(timers, rounds))
    return ScatterSpeed(points, channels, timings)


def _forward(pool: Scatter, src: Tensor, index: Tensor, grad: Tensor, reduce: str) -> None:
    pool(src, index, grad.size(0), reduce)


def _both(pool: Scatter, src: Tensor, index: Tensor, grad: Tensor, reduce: str) -> None:
    leaf = src.detach().requires_grad_()
    torch.autograd.grad(pool(leaf, index, grad.size(0), reduce), leaf, grad)


def _speedup(row: Row, name: str) -> float:
    return float(row[f"torch_{name}_seconds"] / row[f"abnkit_{name}_seconds"])
