"""Counts what abnkit.convert saves on models from torchvision, timm and other libraries.

Bytes are counted on the meta device. With --rounds, it also times a step on the CPU or GPU.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import timm
import torch
import transformers
from monai.networks import nets
from torch import nn
from torchvision.models import get_model

import abnkit
from abnkit.lab.common import results
from abnkit.lab.common.measure import interleaved_medians, seconds
from abnkit.lab.models import build_model
from abnkit.memory.trees import tensors_in
from abnkit.reports.report import text_table

_TORCHVISION = ("resnet50", "resnext50_32x4d", "densenet121", "mobilenet_v2", "efficientnet_b0")

MODELS: dict[str, Callable[[], nn.Module]] = {
    **{f"torchvision {name}": partial(get_model, name) for name in _TORCHVISION},
    "torchvision deeplabv3_resnet50": partial(
        get_model, "deeplabv3_resnet50", weights_backbone=None
    ),
    "timm resnet50": partial(timm.create_model, "resnet50"),
    "timm regnetx_032 (BatchNormAct2d)": partial(timm.create_model, "regnetx_032"),
    "transformers ResNet-50": lambda: transformers.ResNetForImageClassification(
        transformers.ResNetConfig()
    ),
}


class Denoiser(nn.Module):
    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.unet = diffusers.UNet2DModel(**settings)

    def forward(self, x: torch.Tensor) -> Any:
        return self.unet(x, torch.arange(len(x), device=x.device)).sample


_DDPM = {
    "down_block_types": (*["DownBlock2D"] * 4, "AttnDownBlock2D", "DownBlock2D"),
    "up_block_types": ("UpBlock2D", "AttnUpBlock2D", *["UpBlock2D"] * 4),
    "block_out_channels": (128, 128, 256, 256, 512, 512),
    "attention_head_dim": None,
}
_STABLE_DIFFUSION = {
    "down_block_types": ("DownEncoderBlock2D",) * 4,
    "up_block_types": ("UpDecoderBlock2D",) * 4,
    "block_out_channels": (128, 256, 512, 512),
    "layers_per_block": 2,
}
_STRIDES, _VOLUMES = (1, 2, 2, 2, 2), (2, 1, 96, 96, 96)

# Models with group or instance norms, each with the shape of a usual batch.
SMALL_BATCH_MODELS: dict[str, tuple[Callable[..., nn.Module], tuple[int, ...]]] = {
    "abnkit's unet": (partial(build_model, "unet", classes=3), (4, 3, 64, 64)),
    "diffusers UNet2DModel": (partial(Denoiser, **_DDPM), (2, 3, 256, 256)),
    "diffusers AutoencoderKL": (
        partial(diffusers.AutoencoderKL, **_STABLE_DIFFUSION),
        (2, 3, 256, 256),
    ),
    "MONAI BasicUNet": (nets.BasicUNet, _VOLUMES),
    "MONAI DynUNet": (
        partial(nets.DynUNet, 3, 1, 2, [3] * 5, _STRIDES, _STRIDES[1:], res_block=True),
        _VOLUMES,
    ),
    "MONAI SegResNet": (nets.SegResNet, _VOLUMES),
    "MONAI UNet (PReLU)": (
        partial(nets.UNet, 3, 1, 2, (16, 32, 64, 128), (2, 2, 2), num_res_units=2),
        _VOLUMES,
    ),
}


def measure_small_batch(name: str) -> dict[str, Any]:
    """Returns the peak as a share of stock's, in float32 and under a GPU's autocast."""
    build, shape = SMALL_BATCH_MODELS[name]
    with torch.device("meta"):
        model, x = build(), torch.empty(shape)

    def peak(precision: torch.dtype | None = None) -> int:
        return abnkit.profile_memory(model, x, precision=precision).peak_bytes

    stock, mixed = peak(), peak(torch.bfloat16)
    abnkit.convert(model)
    row = {
        "stock MiB": stock / 2**20,
        "peak": peak() / stock,
        "autocast": peak(torch.bfloat16) / mixed,
    }
    sites = abnkit.summary(model).sites
    counts = {"norms": len(sites), "fused": sum(site.fused for site in sites)}
    return {"model": name, "input": str(shape), **counts, **row}


def measure(name: str, batch: int, resolution: int) -> dict[str, Any]:
    """Returns the held and peak bytes as shares of stock's."""
    with torch.device("meta"):
        model, x = MODELS[name](), torch.empty(batch, 3, resolution, resolution)
    stock = abnkit.profile_memory(model, x)
    converted = abnkit.profile_memory(abnkit.convert(model), x)
    sites = abnkit.summary(model).sites
    return {
        "model": name,
        "norms": len(sites),
        "fused": sum(site.fused for site in sites),
        "stock MiB an image": stock.saved_bytes / batch / 2**20,
        "held": converted.saved_bytes / stock.saved_bytes,
        "peak": converted.peak_bytes / stock.peak_bytes,
    }


def step_time(name: str, batch: int, resolution: int, rounds: int) -> float:
    """Returns the time of a converted step as a share of stock's."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    stock = MODELS[name]().to(device)
    x = torch.randn(batch, 3, resolution, resolution, device=device)

    def step(model: nn.Module) -> None:
        model.zero_grad()
        sum(out.mean() for out in tensors_in(model(x))).backward()

    models = {"stock": stock, "converted": abnkit.convert(copy.deepcopy(stock))}
    timers = {key: partial(seconds, partial(step, m), device) for key, m in models.items()}
    times = interleaved_medians(timers, rounds)
    return times["converted"] / times["stock"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--resolution", type=int, default=224)
    parser.add_argument("--rounds", type=int, default=0, help="of timing; default: none")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the rows as JSON")
    options = parser.parse_args()
    sizes = {"batch": options.batch, "resolution": options.resolution}
    if min(sizes.values()) < 2 or options.rounds < 0:
        parser.error("--batch and --resolution must be at least 2, and --rounds at least 0")

    rows = [measure(name, **sizes) for name in MODELS]
    for row in rows if options.rounds else ():
        row["step time"] = step_time(row["model"], **sizes, rounds=options.rounds)
    others = [*map(measure_small_batch, SMALL_BATCH_MODELS)]
    print(text_table(rows), text_table(others), sep="\n\n")
    if options.out:
        content = {**sizes, "rows": rows, "small_batch_rows": others}
        results.write_json(options.out, "converted_models", content)


if __name__ == "__main__":
    main()
