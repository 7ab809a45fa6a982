"""Times InPlaceABNSync beside nn.SyncBatchNorm, in fp16 and bf16 on ResNet-50's shapes.

torchrun --standalone --nproc-per-node gpu experiments/sync_speed.py --out DIR
"""

import argparse
import sys
from pathlib import Path

import torch.distributed as dist

from abnkit.lab.bench.sync import sync_benchmark
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.torchrun import process_group


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("abnkit-results"), metavar="DIR")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is one")
    parser.add_argument("--batch", type=int, default=8, help="samples on each rank")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()

    with process_group(options.device) as device:
        if dist.get_rank() == 0:
            results.prepare_folder(options.out)
        benchmark = sync_benchmark(device, options.batch, options.rounds)
        if dist.get_rank() == 0:
            print(benchmark, *benchmark.save(options.out), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
