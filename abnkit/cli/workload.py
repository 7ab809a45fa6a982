"""Adds and reads the flags that choose a model, a batch and a loss."""

import argparse
from dataclasses import replace

from abnkit.cli.arguments import add_out, add_parameter
from abnkit.lab.workload import Workload, parameters
from abnkit.lab.workload.description import STEREO


def add_workload_arguments(
    parser: argparse.ArgumentParser,
    batch: int | None = None,
    device: str = "cpu",
    *,
    synthetic: bool = False,
) -> None:
    """Adds the flags, with this default `batch` and `device`. `Workload` explains `synthetic`."""
    group = parser.add_argument_group("workload")
    for name, parameter in parameters.workload_parameters(synthetic).items():
        default = {"batch": batch, "device": device}.get(name, parameter.default)
        if name == "model" and synthetic:
            group.add_argument("--model", required=True, help=f"{parameter.help}, or {STEREO}")
        elif name != "blocks" or not synthetic:
            add_parameter(group, replace(parameter, default=default))
    parser.set_defaults(workload_defaults=(batch, synthetic), device=device)
    add_out(parser)


def workload_from(options: argparse.Namespace, default_activation: str | None = None) -> Workload:
    """Builds the flags' workload. `default_activation` applies only to the default model."""
    default_batch, synthetic = options.workload_defaults
    names = parameters.workload_parameters(synthetic)
    values = {name: value for name, value in vars(options).items() if name in names}
    if "model" not in values:
        values = {"model": Workload.model, "activation": default_activation} | values
    if len(values.get("shape", ())) == 1 and not synthetic:
        values["shape"] = values["shape"][0].replace(",", "x")  # "3,32,32" is one sample
    return parameters.workload_from(values, synthetic=synthetic, default_batch=default_batch)


def add_memory_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        metavar="SIZE",
        help="the memory that the largest batch must fit in (default: the GPU's, or 16GiB)",
    )
