"""Forward plus backward of `InPlaceABNSync` beside `nn.SyncBatchNorm`, on every rank at once."""

import itertools
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit import InPlaceABN, InPlaceABNSync
from abnkit.lab.bench.layers import DTYPES, LAYOUTS, RESNET50_SHAPES
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import interleaved_medians, relative_error, seconds


@dataclass(frozen=True)
class SyncTiming:
    """Seconds are the slowest rank's median. `nn.SyncBatchNorm` needs a GPU, or it is None."""

    layout: str
    dtype: str
    shape: tuple[int, ...]  # on each rank
    abnkit_seconds: float
    unsynced_seconds: float  # InPlaceABN, to show what the exchanges cost
    stock_seconds: float | None
    output_difference: float | None  # from nn.SyncBatchNorm's, relative L2, on this rank


@dataclass(frozen=True)
class SyncBenchmark:
    settings: dict[str, Any]
    environment: dict[str, Any]
    timings: list[SyncTiming]

    def __str__(self) -> str:
        lines = [f"{'ms':<44}{'InPlaceABNSync':>16}{'InPlaceABN':>12}{'SyncBatchNorm':>15}"]
        for row in self.timings:
            stock = "-" if row.stock_seconds is None else f"{1e3 * row.stock_seconds:.3f}"
            lines.append(
                f"{row.layout:<14}{row.dtype:<9}{row.shape!s:<21}{1e3 * row.abnkit_seconds:>16.3f}"
                f"{1e3 * row.unsynced_seconds:>12.3f}{stock:>15}"
            )
        return "\n".join(lines)

    def save(self, folder: Path) -> list[Path]:
        results.write_json(folder / "sync_speed.json", "sync_speed", asdict(self))
        return [folder / "sync_speed.json"]


def sync_benchmark(device: torch.device, batch: int = 8, rounds: int = 9) -> SyncBenchmark:
    """Every rank of the default process group calls this, with `batch` samples of its own."""
    if batch < 1 or rounds < 1:
        raise InputError(f"batch and rounds must be at least 1, got {batch} and {rounds}")
    generator = torch.Generator().manual_seed(dist.get_rank())
    timings = []
    for layout, dtype, (channels, side) in itertools.product(
        LAYOUTS, ("float16", "bfloat16"), RESNET50_SHAPES
    ):
        shape = (batch, channels, side, side)
        like = torch.empty(shape, device=device, dtype=DTYPES[dtype], memory_format=LAYOUTS[layout])
        x, grad = (
            torch.empty_like(like).copy_(torch.randn(shape, generator=generator)) for _ in range(2)
        )
        timings.append(SyncTiming(layout, dtype, shape, *_compare(x, grad, rounds)))
    settings = {
        "batch": batch,
        "rounds": rounds,
        "ranks": dist.get_world_size(),
        "process_group": str(dist.get_backend()),
    }
    return SyncBenchmark(settings, results.environment(device), timings)


def _compare(
    x: Tensor, grad: Tensor, rounds: int
) -> tuple[float, float, float | None, float | None]:
    # Float32 parameters, as under autocast, are what the stock kernels are tuned for.
    channels = x.size(1)
    layers: dict[str, nn.Module] = {
        "abnkit": InPlaceABNSync(channels, device=x.device, inplace=True),
        "unsynced": InPlaceABN(channels, device=x.device, inplace=True),
    }
    difference = None
    if not x.is_cpu:
        norm = nn.SyncBatchNorm(channels, device=x.device)
        layers["stock"] = nn.Sequential(norm, nn.LeakyReLU(inplace=True))
        ours, theirs = (layers[name](x.clone()).double() for name in ("abnkit", "stock"))
        difference = relative_error([ours], [theirs])
    timers = {name: partial(_time, layer, x, grad) for name, layer in layers.items()}
    medians = interleaved_medians(timers, rounds)
    slowest = torch.tensor(list(medians.values()), device=x.device, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    medians = dict(zip(medians, slowest.tolist(), strict=True))
    return medians["abnkit"], medians["unsynced"], medians.get("stock"), difference


def _time(layer: nn.Module, source: Tensor, grad: Tensor) -> float:
    leaf = source.detach().requires_grad_()
    x = leaf.clone()  # stands for a convolution's output, and is not timed
    inputs = [leaf, *layer.parameters()]
    dist.all_reduce(source.new_zeros(1))  # starts the ranks together
    return seconds(lambda: torch.autograd.grad(layer(x), inputs, grad), source.device)
