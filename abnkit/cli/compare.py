"""Train a model for a few steps with each way of saving memory, and compare them."""

import argparse
from functools import partial

from abnkit.cli.arguments import add_flag, listed_names, natural
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.cli.workload import add_memory_argument, add_workload_arguments, workload_from
from abnkit.lab.common import results
from abnkit.lab.common.parameters import one_of
from abnkit.lab.workload.budgets import DEFAULT_BUDGETS
from abnkit.lab.workload.methods import METHODS
from abnkit.lab.workload.steps import DTYPES
from abnkit.reports.report import text_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no --model: ResNet-50 with leaky ReLU, which every method can handle."
    add_workload_arguments(parser, batch=8, device="cpu")
    add_memory_argument(parser)
    add = partial(add_flag, parser)
    add(
        "methods",
        nargs="+",
        metavar="NAME",
        help=f"{', '.join(METHODS)} (default: all but compile and inplace_abn)",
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
        default=[],
        metavar="BUDGET",
        help="the budgets of planned if --method names it, and otherwise of compile; planned's "
        "may be sizes such as 8GiB, min or auto "
        "(default: {planned} for planned, {compile} for compile)".format(**DEFAULT_BUDGETS),
    )
    add("steps", type=natural, default=3, metavar="N", help="the steps to time, or 0 (default: 3)")


def run(options: argparse.Namespace) -> int:
    # This is imported late, because it imports Matplotlib.
    from abnkit.lab.compare.comparing import DEFAULT_METHODS, compare
    from abnkit.lab.studies.accuracy import FULL_CHANNEL

    workload = workload_from(options, default_activation="leaky_relu")
    named = [one_of("method", name, METHODS) for name in listed_names(options.methods or ())]
    budgets, plans = options.budget, "planned" in named
    methods = [*(named or DEFAULT_METHODS), *["compile"] * bool(budgets and not plans)]
    results.prepare_folder(options.out)
    with shown_progress() as progress:
        comparison = compare(
            workload,
            methods,
            listed_names(options.dtype),
            budgets=budgets if plans else {"compile": budgets},
            steps=options.steps,
            memory=options.memory,
            progress=progress,
        )
    title, _, table = str(comparison).partition("\n")
    where = "meta device" if workload.device == "meta" else machine(comparison.environment)
    print(title, where, table, "", sep="\n")
    if comparison.overflow:
        digits = ("mean", "variance")
        rows = [row | {name: f"{row[name]:.6f}" for name in digits} for row in comparison.overflow]
        print(f"Statistics of {FULL_CHANNEL:,} fp16 values", text_table(rows), "", sep="\n")
    print_written(comparison.save(options.out))
    return int(any(row.failure for row in comparison.methods))
