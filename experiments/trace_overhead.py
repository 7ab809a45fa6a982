"""Times a training step with and without abnkit.trace_precision, in turns in one process."""

import argparse
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import nn

import abnkit
from abnkit.cli.arguments import add_device_and_out, positive
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import interleaved_medians, seconds
from abnkit.lab.workload.methods import apply_method
from abnkit.lab.workload.parameters import workload_from
from abnkit.memory.step import OPTIMIZERS
from abnkit.reports import Row
from abnkit.reports.report import text_table

HERE = Path(__file__).stem
# Model, input shape, method and optimizer.
CASES = {
    "stereo": ("stereo", (2, 1, 80, 160), "stock", "adam"),
    "stereo-inplace": ("stereo", (2, 1, 80, 160), "inplace", "adam"),
    "resnet50": ("resnet50", (4, 3, 224, 224), "stock", "sgd"),
    "resnet18": ("resnet18", (8, 3, 64, 64), "stock", "adam"),
    "resnet20": ("resnet20", (32, 3, 32, 32), "stock", "sgd"),
    "transformer": (f"{HERE}:transformer", (8, 128, 256), "stock", "adam"),
    "deep": (f"{HERE}:deep", (32, 64), "stock", "adam"),
    "tiny": ("resnet8", (2, 3, 8, 8), "stock", "sgd"),
}


def transformer() -> nn.Module:
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers)


def deep() -> nn.Module:
    """A network of 60 layers so small that the host sets its pace."""
    blocks = ((nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU()) for _ in range(20))
    return nn.Sequential(*(layer for block in blocks for layer in block))


def measure(case: str, rounds: int, device: torch.device) -> Row:
    name, shape, method, optimizer_name = CASES[case]
    step = workload_from({"model": name, "device": device, "shape": shape}, synthetic=True).stock
    model = apply_method(step.model, method)
    optimizer = OPTIMIZERS[optimizer_name](model.parameters(), lr=1e-4)

    def train(traced: bool) -> None:
        with abnkit.trace_precision(model) if traced else nullcontext():
            step.loss(step.output()).backward()
            optimizer.step()
            optimizer.zero_grad()

    kinds = {"plain": False, "traced": True}
    timers = {kind: partial(seconds, partial(train, on), device) for kind, on in kinds.items()}
    times = interleaved_medians(timers, rounds)
    return {
        "case": case,
        "input": "x".join(map(str, shape)),
        "optimizer": optimizer_name,
        "plain_seconds": times["plain"],
        "traced_seconds": times["traced"],
        "ratio": times["traced"] / times["plain"],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=positive, default=5)
    add_device_and_out(parser)
    options = parser.parse_args()

    results.prepare_folder(options.out)
    rows = [measure(case, options.rounds, options.device) for case in options.cases]
    path = options.out / "trace_overhead.json"
    record = {"environment": results.environment(options.device), "rounds": options.rounds}
    results.write_json(path, "trace_overhead", record | {"rows": rows})
    print(path, text_table(rows), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        sys.exit(f"error: {error}")
