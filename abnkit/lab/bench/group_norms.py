"""Forward plus backward of `GroupNormAct`, beside `nn.GroupNorm` and SiLU."""

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from abnkit.lab.bench.layers import DTYPES, GPU_CALLS, LAYOUTS
from abnkit.lab.common.measure import Progress, interleaved_medians, no_progress, seconds
from abnkit.nn import GroupNormAct
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

# (channels, side) in a latent diffusion model's autoencoder, and at both ends of its U-Net.
SHAPES = ((128, 128), (320, 64), (1280, 16))
_GROUPS = 32
_PEERS = ("stock", "compile")


@dataclass(frozen=True)
class GroupNormTiming:
    dtype: str
    layout: str
    shape: tuple[int, ...]
    seconds: dict[str, float]  # of "abnkit" and each peer

    def speed_over(self, peer: str) -> float:
        return self.seconds[peer] / self.seconds["abnkit"]


@dataclass(frozen=True)
class GroupNormBenchmark(Report):
    timings: list[GroupNormTiming]

    def title(self) -> str:
        return "Speed of GroupNormAct over GroupNorm and SiLU, forward plus backward"

    def rows(self) -> list[Row]:
        """Each case, and for each dtype the geometric mean."""
        rows = []
        for dtype, grouped in itertools.groupby(self.timings, lambda timing: timing.dtype):
            timings = list(grouped)
            rows += [self._row(dtype, t.layout, str(t.shape), [t]) for t in timings]
            rows.append(self._row(dtype, "all", "geometric mean", timings))
        return rows

    def shown_rows(self) -> list[Row]:
        return [
            {key: f"{value:.2f}x" if key in _PEERS else value for key, value in row.items()}
            for row in self.rows()
        ]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import new_figure

        figure = new_figure(height=1.4 + 0.3 * len(self.timings))
        axes = figure.add_subplot(xlabel="speed of GroupNormAct (times the peer's)")
        cases = [f"{t.dtype} {t.layout} {t.shape}" for t in self.timings]
        for peer, marker in zip(self._peers(), "ox", strict=False):
            axes.scatter(
                [t.speed_over(peer) for t in self.timings], cases, marker=marker, label=peer
            )
        axes.axvline(1, color="#555555", linewidth=1)
        axes.set_xlim(left=0)
        axes.invert_yaxis()
        axes.legend()
        figure.suptitle(self.title())
        return figure

    def _peers(self) -> list[str]:
        return [peer for peer in _PEERS if peer in self.timings[0].seconds]

    def _row(self, dtype: str, layout: str, shape: str, timings: list[GroupNormTiming]) -> Row:
        row: Row = {"dtype": dtype, "layout": layout, "shape": shape}
        for peer in self._peers():
            row[peer] = statistics.geometric_mean(timing.speed_over(peer) for timing in timings)
        return row


def benchmark_group_norms(
    batch: int,
    rounds: int,
    layouts: Sequence[str],
    dtypes: Sequence[str],
    peers: Sequence[str],
    device: torch.device,
    progress: Progress = no_progress,
) -> GroupNormBenchmark:
    cases, timings = list(itertools.product(dtypes, layouts, SHAPES)), []
    for index, (dtype, layout, (channels, side)) in enumerate(cases):
        shape = batch, channels, side, side
        progress(f"{layout} {dtype} {shape}", index / len(cases))
        x = torch.empty(shape, device=device, dtype=DTYPES[dtype], memory_format=LAYOUTS[layout])
        times = _time_contenders(x.normal_(), "compile" in peers, rounds)
        timings.append(GroupNormTiming(dtype, layout, shape, times))
    return GroupNormBenchmark(timings)


def _time_contenders(x: Tensor, compiles: bool, rounds: int) -> dict[str, float]:
    """Parameters have the input's dtype, so that stock makes no float32 copy as under autocast."""
    stock = nn.Sequential(nn.GroupNorm(_GROUPS, x.size(1)), nn.SiLU()).to(x)
    layers: dict[str, Any] = {"abnkit": GroupNormAct(_GROUPS, x.size(1)).to(x), "stock": stock}
    if compiles:
        torch.compiler.reset()
        layers["compile"] = torch.compile(stock, dynamic=False)
    calls = 1 if x.is_cpu else GPU_CALLS

    def run(layer: nn.Module, grad: Tensor) -> None:
        for _ in range(calls):
            torch.autograd.grad(layer(x), [x, *layer.parameters()], grad)

    # Each is given its gradient in the layout of its own output.
    x.requires_grad_()
    timers = {
        name: partial(seconds, partial(run, layer, torch.randn_like(layer(x))), x.device)
        for name, layer in layers.items()
    }
    return {name: time / calls for name, time in interleaved_medians(timers, rounds).items()}
