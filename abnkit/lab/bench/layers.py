"""Builds the benchmark cases that time the forward and backward of a single layer."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit.functional.scattering import scatter
from abnkit.lab.bench.runner import DTYPES, LAYOUTS, BenchSettings, Case, Contender
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import relative_error, seconds
from abnkit.lab.models.voxel_network import torch_scatter
from abnkit.lab.workload.original import original_layer
from abnkit.nn import ABN, GroupNormAct, InPlaceABN, InPlaceABNSync
from abnkit.ops.scatter_reference import REDUCTIONS
from abnkit.reports import Row

Shape = tuple[int, ...]
Contenders = Callable[[Row, Tensor], list[Contender]]

# These are the channels and the side of each distinct BatchNorm input at 224 px.
RESNET50_SHAPES = (
    *((64, 112), (64, 56), (128, 56), (256, 56), (128, 28), (256, 28)),
    *((512, 28), (256, 14), (512, 14), (1024, 14), (512, 7), (2048, 7)),
)
# These are from a latent diffusion model's autoencoder, and from both ends of its U-Net.
DIFFUSION_SHAPES = ((128, 128), (320, 64), (1280, 16))
OTHER_SHAPES: dict[str, list[Shape]] = {
    "segmentation": [(2, 64, 512, 512)],
    "points": [(200_000, 64)],
    "tiny": [(2, 8, 4, 4)],
}
LARGE_SHAPES: list[Shape] = [(8, 64, 512, 512), (16, 3, 1024, 2048)]
# A GPU gets this many calls between two waits, so that launches overlap with kernels as in a model.
_GPU_CALLS = 8


def batch_norm_cases(settings: BenchSettings) -> Iterator[Case]:
    def contenders(labels: Row, x: Tensor) -> list[Contender]:
        return _leaky_relu(labels, x, settings.peers) + _relu(labels, x)

    shapes = {"resnet50": _batches(RESNET50_SHAPES, settings.batch or 32), **OTHER_SHAPES}
    return _cases(settings, shapes, contenders)


def bandwidth_cases(settings: BenchSettings) -> Iterator[Case]:
    def contenders(labels: Row, x: Tensor) -> list[Contender]:
        # Compiling takes seconds for each case, so only a large and a small shape are compiled.
        compiles = x.dtype == torch.float16 and x.shape[1:3] in ((256, 56), (1024, 14))
        return _leaky_relu(labels, x, [p for p in settings.peers if p == "compile" and compiles])

    shapes = {"resnet50": _batches(RESNET50_SHAPES, settings.batch or 32), "large": LARGE_SHAPES}
    return _cases(settings, shapes, contenders)


def group_norm_cases(settings: BenchSettings) -> Iterator[Case]:
    def contenders(labels: Row, x: Tensor) -> list[Contender]:
        # The parameters have the input's dtype, or stock would make a float32 copy of the input.
        stock = nn.Sequential(nn.GroupNorm(32, x.size(1)), nn.SiLU()).to(x)
        layers = {"stock": stock, "GroupNormAct": GroupNormAct(32, x.size(1)).to(x)}
        if "compile" in settings.peers:
            layers["compile"] = _compiled(stock)
        return _timed(labels, layers, x)

    shapes = {"diffusion": _batches(DIFFUSION_SHAPES, settings.batch or 8)}
    return _cases(settings, shapes, contenders)


def sync_cases(settings: BenchSettings) -> Iterator[Case]:
    """Every rank of the default process group must run these cases together."""
    if not dist.is_initialized():
        raise InputError("the sync benchmark needs ranks: start it with torchrun -m abnkit bench")
    shapes = {"resnet50": _batches(RESNET50_SHAPES, settings.batch or 8)}
    return _cases(settings, shapes, _synced)


def scatter_cases(settings: BenchSettings) -> Iterator[Case]:
    def contenders(dtype: str, voxels: int, reduce: str) -> list[Contender]:
        like = {"device": settings.device, "dtype": DTYPES[dtype]}
        src = torch.empty(settings.points, settings.channels, **like).normal_()  # type: ignore[call-overload]
        index = torch.randint(voxels, (settings.points,), device=settings.device)
        grad = src.new_empty(voxels, settings.channels).normal_()

        def run(pool: Callable[..., Tensor], backward: bool) -> None:
            leaf = src.detach().requires_grad_(backward)
            out = pool(leaf, index, voxels, reduce)
            if backward:
                torch.autograd.grad(out, leaf, grad)

        return [
            Contender(
                {"case": f"{reduce}, {passes}", "dtype": dtype, "method": method}
                | {"shape": (*src.shape, voxels)},
                partial(seconds, partial(run, pool, backward), src.device),
            )
            for passes, backward in (("forward", False), ("with backward", True))
            for method, pool in (("stock", torch_scatter), ("abnkit", scatter))
        ]

    for case in itertools.product(settings.dtypes, settings.voxels, REDUCTIONS):
        yield Case("{}, {:,} voxels, {}".format(*case), partial(contenders, *case))


def _batches(sizes: Sequence[tuple[int, int]], batch: int) -> list[Shape]:
    return [(batch, channels, side, side) for channels, side in sizes]


def _cases(
    settings: BenchSettings, shapes: Mapping[str, Sequence[Shape]], contenders: Contenders
) -> Iterator[Case]:
    """Yields a case for each shape, layout and dtype, with a random input."""

    def build(name: str, layout: str, dtype: str, shape: Shape) -> list[Contender]:
        form = LAYOUTS.get(layout, torch.contiguous_format)
        x = torch.empty(shape, device=settings.device, dtype=DTYPES[dtype], memory_format=form)
        labels = {"case": name, "layout": layout, "dtype": dtype, "shape": shape}
        return contenders(labels, x.normal_())

    for name, listed in shapes.items():
        layouts = settings.layouts if len(listed[0]) == 4 else ["rows"]
        for case in itertools.product(layouts, settings.dtypes, listed):
            yield Case(" ".join(map(str, case)), partial(build, name, *case))


def _stock(x: Tensor, activation: nn.Module) -> nn.Module:
    # Float32 parameters, as under autocast, are what the stock kernels are tuned for.
    norm = nn.BatchNorm2d if x.dim() == 4 else nn.BatchNorm1d
    return nn.Sequential(norm(x.size(1), device=x.device), activation)


def _leaky_relu(labels: Row, x: Tensor, peers: Sequence[str]) -> list[Contender]:
    layers = {
        "stock": _stock(x, nn.LeakyReLU(inplace=True)),
        "InPlaceABN": InPlaceABN(x.size(1), device=x.device, inplace=True),
    }
    if "compile" in peers:
        layers["compile"] = _compiled(_stock(x, nn.LeakyReLU()))
    if "inplace_abn" in peers and (layer := _original_that_takes(x)) is not None:
        layers["inplace_abn"] = layer
    labels, target, calls = labels | {"activation": "leaky_relu"}, torch.empty_like(x), _calls(x)

    def time_copy() -> float:
        return seconds(lambda: [target.copy_(x) for _ in range(calls)], x.device) / calls

    return [*_timed(labels, layers, x), Contender(labels | {"method": "copy"}, time_copy)]


def _relu(labels: Row, x: Tensor) -> list[Contender]:
    layers = {
        "stock": _stock(x, nn.ReLU(inplace=True)),
        "ABN": ABN(x.size(1), activation="relu", device=x.device),
    }
    return _timed(labels | {"activation": "relu"}, layers, x)


def _synced(labels: Row, x: Tensor) -> list[Contender]:
    """InPlaceABN is there to show what the exchanges cost. nn.SyncBatchNorm needs a GPU."""
    layers: dict[str, nn.Module] = {
        kind.__name__: kind(x.size(1), device=x.device, inplace=True)
        for kind in (InPlaceABNSync, InPlaceABN)
    }
    if not x.is_cpu:
        norm = nn.SyncBatchNorm(x.size(1), device=x.device)
        layers["stock"] = nn.Sequential(norm, nn.LeakyReLU(inplace=True))
        ours, theirs = (layers[name](x.clone()).double() for name in ("InPlaceABNSync", "stock"))
        labels = labels | {"output_difference": relative_error([ours], [theirs])}

    def slowest(timer: Callable[[], float]) -> float:
        # The reduction also makes the ranks start the next contender together.
        taken = torch.tensor(timer(), device=x.device, dtype=torch.float64)
        dist.all_reduce(taken, dist.ReduceOp.MAX)
        return float(taken)

    return [each._replace(timer=partial(slowest, each.timer)) for each in _timed(labels, layers, x)]


def _compiled(layer: nn.Module) -> Any:
    torch.compiler.reset()
    return torch.compile(layer, dynamic=False)


def _original_that_takes(x: Tensor) -> nn.Module | None:
    """Returns the `inplace_abn` package's layer, if it is installed and supports this input."""
    try:
        layer = original_layer()(x.size(1)).to(x.device)
        _time_layer(layer, x[:2], torch.ones_like(x[:2]))
    except (InputError, RuntimeError):
        return None
    return layer


def _calls(x: Tensor) -> int:
    """Returns how many calls to time at once. One call on a tiny input is too short to time."""
    return 100 if x.numel() <= 256 else 1 if x.is_cpu else _GPU_CALLS


def _timed(labels: Row, layers: Mapping[str, nn.Module], x: Tensor) -> list[Contender]:
    contenders, grads = [], {}
    for method, layer in layers.items():
        # Each layer gets its gradient in the memory format of its own output.
        out = layer(x.detach().requires_grad_().clone())
        if out.stride() not in grads:
            grads[out.stride()] = torch.randn_like(out)
        timer = partial(_time_layer, layer, x, grads[out.stride()])
        contenders.append(Contender(labels | {"method": method}, timer))
    return contenders


def _time_layer(layer: nn.Module, source: Tensor, grad: Tensor) -> float:
    calls = _calls(source)
    leaves = [source.detach().requires_grad_() for _ in range(calls)]
    # A layer may overwrite its input, and inplace_abn its gradient. These copies are not timed.
    inputs, grads = [leaf.clone() for leaf in leaves], [grad.clone() for _ in leaves]

    def run() -> None:
        torch.autograd.grad([layer(x) for x in inputs], [*leaves, *layer.parameters()], grads)

    return seconds(run, source.device) / calls
