"""Runs one part of `abnkit bench` on a machine that has neither rich nor Matplotlib."""

import argparse
import os
import statistics
from contextlib import nullcontext
from pathlib import Path

import torch

from abnkit.lab.bench.parts import PARTS
from abnkit.lab.bench.report import FORMAT_VERSION
from abnkit.lab.bench.runner import DTYPES, BenchSettings, run_benchmark
from abnkit.lab.common import results
from abnkit.lab.common.torchrun import process_group
from abnkit.reports.report import grouped

# A large tensor is read or written 3 times in forward and 5 in backward. A copy makes 2 passes.
PASSES = 8


def targets(rows):
    """Returns the geometric means that docs/building.md sets targets for."""
    ratios = {"speed over cuDNN": [], "share of copy bandwidth": [], "speed over compile": []}
    for (case, _, dtype, shape), group in grouped(
        rows, ["case", "layout", "dtype", "shape"]
    ).items():
        times = {row["method"]: row["seconds"] for row in group}
        ours = times["InPlaceABN"]
        if case == "resnet50":
            ratios["speed over cuDNN"].append(times["stock"] / ours)
        if torch.Size(shape).numel() * DTYPES[dtype].itemsize > 64 << 20:
            ratios["share of copy bandwidth"].append(PASSES / 2 * times["copy"] / ours)
        if "compile" in times:
            ratios["speed over compile"].append(times["compile"] / ours)
    return {name: statistics.geometric_mean(found) for name, found in ratios.items() if found}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    options = parser.parse_args()
    ranks = (
        process_group("cuda") if options.part == "sync" else nullcontext(torch.device("cuda", 0))
    )
    with ranks as device:
        settings = BenchSettings(device, rounds=3 if options.part == "scatter" else 7)
        rows = run_benchmark(PARTS[options.part], settings).rows()
    if os.environ.get("RANK", "0") == "0":
        summary = targets(rows) if options.part == "bandwidth" else {"rows": len(rows)}
        content = {"format_version": FORMAT_VERSION, "summary": summary, "rows": rows}
        results.write_json(options.out / "bench.json", f"bench-{options.part}", content)
        print(summary)


if __name__ == "__main__":
    main()
