"""Time abnkit's layers and whole training steps beside stock layers and other libraries."""

import argparse
import os
from contextlib import nullcontext
from dataclasses import asdict

import torch

from abnkit.cli.arguments import add_device_and_out, add_flag, positive
from abnkit.cli.output import machine, print_written, shown_progress
from abnkit.lab.bench.parts import PARTS
from abnkit.lab.bench.report import FORMAT_VERSION
from abnkit.lab.bench.runner import DTYPES, LAYOUTS, PEERS, BenchSettings, run_benchmark
from abnkit.lab.common import results
from abnkit.lab.common.parameters import one_of
from abnkit.lab.common.torchrun import process_group


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--only", choices=PARTS, help="default: layers, steps, and on a GPU card")
    add("--batch", type=positive, help="default: each case's own")
    add("--rounds", type=positive, default=9, help="times to run each case (default: 9)")
    for name, choices in (("layouts", LAYOUTS), ("dtypes", DTYPES)):
        text = f"{', '.join(choices)} (default: all)"
        add_flag(parser, name, nargs="+", default=list(choices), metavar="NAME", help=text)
    text = "other libraries to time (default: both; compiling takes most of the time)"
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help=text)
    for name, count in (("points", None), ("channels", None), ("voxels", "+")):
        default, text = getattr(BenchSettings, name), "for scatter (default: %(default)s)"
        add(f"--{name}", type=positive, nargs=count, default=default, help=text)
    add_device_and_out(parser)


def run(options: argparse.Namespace) -> int:
    has_ranks = options.only == "sync" and "LOCAL_RANK" in os.environ
    with process_group(options.device.type) if has_ranks else nullcontext(options.device) as device:
        settings = BenchSettings(
            device,
            rounds=options.rounds,
            batch=options.batch,
            layouts=list(dict.fromkeys(one_of("layout", n, LAYOUTS) for n in options.layouts)),
            dtypes=list(dict.fromkeys(one_of("dtype", n, DTYPES) for n in options.dtypes)),
            peers=options.peers,
            points=options.points,
            channels=options.channels,
            voxels=options.voxels,
        )
        if has_ranks and torch.distributed.get_rank() > 0:
            run_benchmark(PARTS["sync"], settings)
        else:
            _run_and_write(options, settings)
    return 0


def _run_and_write(options: argparse.Namespace, settings: BenchSettings) -> None:
    results.prepare_folder(options.out)
    environment = results.environment(settings.device)
    print(machine(environment))
    usual = ["layers", "steps", "card"] if settings.device.type == "cuda" else ["layers", "steps"]
    for name in [options.only] if options.only else usual:
        with shown_progress() as progress:
            report = run_benchmark(PARTS[name], settings, progress)
        content = {
            "format_version": FORMAT_VERSION,
            "settings": asdict(settings) | {"device": str(settings.device)},
            "environment": environment,
            "rows": report.rows(),
            "summary": report.shown_rows(),
            "left_out": report.left_out,
        }
        paths = results.save_report(report, content, options.out, f"bench-{name}")
        print(f"\n{report}")
        print_written(paths)
