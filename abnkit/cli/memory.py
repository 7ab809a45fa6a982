"""Show where the memory of a training step goes, and the largest batch that fits."""

import argparse
from dataclasses import asdict, replace
from functools import partial

import torch

from abnkit.cli.arguments import add_flag
from abnkit.cli.output import print_written, shown_progress
from abnkit.cli.workload import add_memory_argument, add_workload_arguments, workload_from
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError, is_out_of_memory
from abnkit.lab.common.parameters import one_of
from abnkit.lab.workload.budgets import (
    BUDGETED,
    DEFAULT_BUDGET,
    budget_for,
    memory_limit,
    method_label,
)
from abnkit.lab.workload.methods import METHODS
from abnkit.lab.workload.steps import DTYPES, precision_named
from abnkit.memory.profiling import profile_step
from abnkit.memory.step import OPTIMIZERS, Precision
from abnkit.precision import Policy
from abnkit.reports import format_bytes
from abnkit.reports.report import text_table


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The default model is resnet50. The meta device computes and allocates nothing."
    add_workload_arguments(parser, batch=32, device="meta")
    add_memory_argument(parser)
    add = partial(add_flag, parser)
    add("method", default="stock", metavar="NAME", help=f"{', '.join(METHODS)} (default: stock)")
    add(
        "budget",
        default=DEFAULT_BUDGET,
        metavar="BUDGET",
        help="a share, for planned or compile; planned also takes a size such as 8GiB, min or auto "
        "(default: %(default)s)",
    )
    add(
        "dtype",
        metavar="NAME",
        help=f"{', '.join(DTYPES)}; 16 bits mean autocast, unless --policy says otherwise",
    )
    add("policy", metavar="LEVEL", help=f"{', '.join(Policy.LEVELS)}, in --dtype or float16")
    add(
        "optimizer",
        default="sgd",
        metavar="NAME",
        help=f"{', '.join(OPTIMIZERS)} or none (default: sgd, with momentum)",
    )


def run(options: argparse.Namespace) -> int:
    workload, precision = workload_from(options), _precision(options.policy, options.dtype)
    method = one_of("method", options.method, METHODS)
    budget = budget_for(method, options.budget)
    used = budget if method in BUDGETED else None
    optimizer = one_of("optimizer", options.optimizer, [*OPTIMIZERS, "none"])
    limit = memory_limit(options.memory, workload.device)
    results.prepare_folder(options.out)
    with shown_progress() as progress:
        progress("building the model", 0)
        step = workload.step(method, precision, budget)
        progress("profiling a training step", 0.2)
        try:
            with workload.explaining_failures():
                report = profile_step(
                    replace(step, optimizer=None if optimizer == "none" else optimizer)
                )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise InputError("out of memory: use a smaller --batch, or --device meta") from error
    report = replace(report, model=f"{workload.model} ({method_label(method, used)})")
    largest = report.largest_batch(limit)

    print(report, f"Largest batch in {format_bytes(limit)}: {largest:,}.", sep="\n")
    wrapped = workload.wrapped_by(method)
    print(f"{method} wraps {wrapped}.\n" if wrapped else "")
    rows = [{"op": op.name, "held": format_bytes(op.saved_bytes)} for op in report.ops]
    print("Held for backward, by op", text_table(rows), "", sep="\n")
    settings = {"method": method, "optimizer": optimizer, "memory_bytes": limit, "budget": used}
    content = {
        "settings": workload.settings() | settings,
        "environment": results.environment(torch.device(workload.device)),
        "largest_batch": largest,
        "wrapped": wrapped,
        "total_peak_bytes": report.total_peak_bytes,
        **asdict(report),
    }
    print_written(results.save_report(report, content, options.out, "memory"))
    return 0


def _precision(level: str | None, dtype: str | None) -> Precision:
    if level is None:
        return precision_named(one_of("dtype", dtype or "float32", DTYPES))
    level, dtype = one_of("policy", level, Policy.LEVELS), one_of("dtype", dtype or "half", DTYPES)
    try:
        return Policy(level, getattr(torch, dtype))
    except ValueError as error:
        raise InputError(str(error)) from None
