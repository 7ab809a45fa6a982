"""Times abnkit.scatter beside Tensor.scatter_reduce, in turns in one process."""

import argparse
import sys
from dataclasses import asdict
from importlib.util import find_spec
from pathlib import Path

import torch

from abnkit.lab.bench.scatter import scatter_benchmark
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("abnkit-results"), metavar="DIR")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--points", type=int, default=1_000_000)
    parser.add_argument("--channels", type=int, default=64)
    parser.add_argument("--voxels", type=int, nargs="+", default=[100, 100_000, 1_000_000])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()

    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise InputError("there is no GPU that this torch can use")
    results.prepare_folder(options.out)
    sizes = (options.points, options.channels, options.voxels)
    report = scatter_benchmark(*sizes, options.rounds, device)
    path = options.out / "scatter_speed.json"
    record = {"environment": results.environment(device), "rounds": options.rounds}
    results.write_json(path, "scatter_speed", record | asdict(report))
    # A bare GPU machine may lack the package that draws tables.
    print(path, *([report] if find_spec("rich") else report.notes()), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
