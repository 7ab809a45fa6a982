"""Times InPlaceABN on a GPU. `python -m tests.gpu` runs this."""

import argparse
from pathlib import Path

import torch

from abnkit.lab.bench.gpu import gpu_benchmark

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("abnkit-results"), metavar="DIR")
    summary = gpu_benchmark(torch.device("cuda", 0), parser.parse_args().out)
    print(*(f"{name}: {value:.2f}" for name, value in summary.items()), sep="; ")
