"""Time the layers, and training steps of ResNet-50, beside their peers."""

import argparse
from dataclasses import asdict

from abnkit.cli.arguments import add_device_and_out, add_flag, positive
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.lab.bench.budget import BudgetBenchmark, benchmark_budgets
from abnkit.lab.bench.card import CardBenchmark, benchmark_card_steps
from abnkit.lab.bench.group_norms import GroupNormBenchmark, benchmark_group_norms
from abnkit.lab.bench.host import HostBenchmark, benchmark_host
from abnkit.lab.bench.layers import DTYPES, LAYOUTS, PEERS, LayerBenchmark, benchmark_layers
from abnkit.lab.bench.steps import StepBenchmark, benchmark_steps
from abnkit.lab.common import results
from abnkit.lab.common.parameters import one_of

_PARTS = ("layers", "steps", "card", "host", "budget", "group-norms")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=_PARTS, help="default: layers, steps, and on a GPU card")
    parser.add_argument(
        "--batch",
        type=positive,
        help="default: 32 for layers, 16 for steps, 8 for group-norms, and each case's own for "
        "card and budget",
    )
    parser.add_argument("--rounds", type=positive, default=9, help="for each case (default: 9)")
    for name, choices in (("layouts", LAYOUTS), ("dtypes", DTYPES)):
        text = f"{', '.join(choices)} (default: all)"
        add_flag(parser, name, nargs="+", default=list(choices), metavar="NAME", help=text)
    parser.add_argument(
        "--peers",
        nargs="*",
        choices=PEERS,
        default=PEERS,
        help="beside the stock layers (default: both; compiling takes most of the time)",
    )
    add_device_and_out(parser)


def run(options: argparse.Namespace) -> int:
    results.prepare_folder(options.out)
    environment = results.environment(options.device)
    print(machine(environment))
    for part in [options.only] if options.only else _PARTS[: 2 + (options.device.type == "cuda")]:
        batch = options.batch or {"layers": 32, "steps": 16, "group-norms": 8}.get(part)
        report = _measure(part, batch, options)
        settings = {"batch": batch, "rounds": options.rounds}
        content = {"settings": settings, "environment": environment, "summary": report.rows()}
        paths = results.save_report(report, content | asdict(report), options.out, f"bench-{part}")
        print(f"\n{report}")
        print_written(paths)
    return 0


def _measure(
    part: str, batch: int | None, options: argparse.Namespace
) -> (
    LayerBenchmark
    | StepBenchmark
    | CardBenchmark
    | HostBenchmark
    | BudgetBenchmark
    | GroupNormBenchmark
):
    layouts = list(dict.fromkeys(one_of("layout", name, LAYOUTS) for name in options.layouts))
    dtypes = list(dict.fromkeys(one_of("dtype", name, DTYPES) for name in options.dtypes))
    with shown_progress() as progress:
        rest = (options.peers, options.device, progress)
        if part == "host":
            return benchmark_host(options.rounds, options.device, progress)
        if part == "budget":
            return benchmark_budgets(batch, options.rounds, *rest)
        if part == "card" or batch is None:
            return benchmark_card_steps(batch, options.rounds, layouts, *rest)
        if part == "group-norms":
            return benchmark_group_norms(batch, options.rounds, layouts, dtypes, *rest)
        if part == "layers":
            return benchmark_layers(batch, options.rounds, layouts, dtypes, *rest)
        return benchmark_steps(batch, options.rounds, layouts, *rest)
