"""What abnkit.convert saves on models from torchvision, timm and transformers.

Bytes are counted on the meta device. With --rounds, it also times a step on the CPU or GPU.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import transformers
from torch import nn
from torchvision.models import get_model

import abnkit
from abnkit.lab.common import results
from abnkit.lab.common.measure import interleaved_medians, seconds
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


def measure(name: str, batch: int, resolution: int) -> dict[str, Any]:
    """Held and peak bytes as shares of stock's."""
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
    """As a share of stock's."""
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
    print(text_table(rows))
    if options.out:
        results.write_json(options.out, "converted_models", {**sizes, "rows": rows})


if __name__ == "__main__":
    main()
