"""Train a model for a few steps with each way of saving memory, and compare them."""

import argparse
from functools import partial

from abnkit.cli.arguments import add_flag, listed_names
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.cli.workload import (
    add_blocks_argument,
    add_memory_argument,
    add_workload_arguments,
    natural,
    workload_from,
)
from abnkit.lab.common import naive_statistics, results
from abnkit.lab.compare.comparing import DEFAULT_METHODS, compare
from abnkit.lab.compare.report import Comparison
from abnkit.lab.workload.description import DTYPES
from abnkit.lab.workload.methods import DEFAULT_BUDGET, METHODS
from abnkit.reports.report import text_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no --model: ResNet-50 with leaky ReLU, which every method can handle."
    add_workload_arguments(parser, batch=8, device="cpu")
    add_blocks_argument(parser)
    add_memory_argument(parser)
    add = partial(add_flag, parser)
    add(
        "methods",
        nargs="+",
        metavar="NAME",
        help=f"{', '.join(METHODS)} (default: all but compile)",
    )
    add(
        "dtype",
        nargs="+",
        default=["float32"],
        metavar="NAME",
        help=f"{', '.join(DTYPES)}; 16 bits mean autocast",
    )
    add(
        "budget",
        nargs="+",
        type=float,
        metavar="SHARE",
        help=f"adds compile with these memory budgets (default: {DEFAULT_BUDGET})",
    )
    add("steps", type=natural, default=3, metavar="N", help="to time, or 0 (default: 3)")


def run(options: argparse.Namespace) -> int:
    workload = workload_from(options, default_activation="leaky_relu")
    methods = listed_names(options.methods or DEFAULT_METHODS) + ["compile"] * bool(options.budget)
    results.prepare_folder(options.out)
    with shown_progress() as progress:
        comparison = compare(
            workload,
            methods,
            listed_names(options.dtype),
            budgets=options.budget or [DEFAULT_BUDGET],
            steps=options.steps,
            memory=options.memory,
            progress=progress,
        )
    _print(comparison)
    print_written(comparison.save(options.out))
    return int(any(row.failure for row in comparison.methods))


def _print(comparison: Comparison) -> None:
    title, _, table = str(comparison).partition("\n")
    on_meta = comparison.settings["device"] == "meta"
    print(title, "meta device" if on_meta else machine(comparison.environment), table, "", sep="\n")
    if comparison.overflow:
        rows = [
            {"method": row.method, "mean": f"{row.mean:.6f}", "variance": f"{row.variance:.6f}"}
            for row in comparison.overflow
        ]
        title = f"Statistics of {naive_statistics.COUNT:,} fp16 values"
        print(title, text_table(rows), "", sep="\n")
