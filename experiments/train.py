"""Trains a classifier, alone or under torchrun, and writes training.json and training.png.

python experiments/train.py --data fashion-mnist --method recompute
torchrun --standalone --nproc-per-node 2 experiments/train.py --method recompute --sync
"""

import argparse
import os
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from abnkit.cli.arguments import add_parameter
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.jit.errors import BuildError
from abnkit.lab import training
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import checked_arguments, parameters_of
from abnkit.lab.common.torchrun import process_group


def read_arguments() -> tuple[dict[str, Any], Path]:
    """Every parameter of `training.run` is a flag."""
    parser = argparse.ArgumentParser(
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parameters = parameters_of(training.run)
    if torch.cuda.device_count():
        parameters["device"] = replace(parameters["device"], default="cuda")
    for parameter in parameters.values():
        add_parameter(parser, parameter)
    parser.add_argument("--out", type=Path, default="abnkit-results", help="default: %(default)s")
    values = {name: p.default for name, p in parameters.items()} | vars(parser.parse_args())
    folder = values.pop("out").expanduser()
    return checked_arguments(training.run, values), folder


def main() -> None:
    settings, folder = read_arguments()
    device = torch.device(settings["device"])
    launched = "LOCAL_RANK" in os.environ
    with process_group(device.type) if launched else nullcontext(device) as device:
        settings["device"] = str(device)
        if launched and torch.distributed.get_rank() > 0:
            training.run(**settings)
            return
        results.prepare_folder(folder)
        with shown_progress() as progress:
            report = training.run(**settings, progress=progress)

    environment = results.environment(device)
    print(report, machine(environment), sep="\n")
    content = {"settings": settings | {"ranks": report.ranks}, "environment": environment}
    rows = {"rows": report.rows(), "notes": report.notes()}
    print_written(results.save_report(report, content | rows, folder, "training"))


if __name__ == "__main__":
    try:
        main()
    except (InputError, BuildError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)
