"""Trains a small network with one image on each rank, normalised over all of them.

torchrun --standalone --nproc-per-node 4 experiments/train_distributed.py
"""

import argparse
import sys

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abnkit import InPlaceABNSync
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.torchrun import process_group


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, bias=False),
        InPlaceABNSync(16),
        nn.Conv2d(16, 16, 3, bias=False),
        InPlaceABNSync(16),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(16, 2),
    )


def stripes(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Noisy images of rows (label 0) or columns (label 1)."""
    labels = torch.randint(2, (count,), device=device)
    rows = torch.randn(count, 1, 12, 1, device=device).expand(-1, -1, -1, 12)
    images = torch.where(labels.view(-1, 1, 1, 1) == 0, rows, rows.mT)
    return images + 0.5 * torch.randn_like(images), labels


def train(device: torch.device, steps: int, dtype: torch.dtype) -> nn.Module:
    torch.manual_seed(dist.get_rank())  # each rank's own data; DDP hands out rank 0's weights
    module = network().to(device)
    model = DistributedDataParallel(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
    for _ in range(steps):
        images, labels = stripes(1, device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return module


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--dtype", choices=["float32", "float16", "bfloat16"], default="float32")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()

    with process_group(options.device) as device:
        model = train(device, options.steps, getattr(torch, options.dtype))
        if dist.get_rank() == 0:  # eval has no collective, so one rank can do it alone
            images, labels = stripes(500, device)
            with torch.no_grad():
                right = model.eval()(images).argmax(1) == labels
            print(f"{dist.get_world_size()} ranks, accuracy {right.float().mean():.2f}")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
