"""Run a study over the grid in a TOML file. The same command resumes it."""

import argparse
import shlex
import sys
from contextlib import nullcontext
from pathlib import Path

from abnkit.cli.arguments import positive
from abnkit.cli.output import shown_progress
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import no_progress


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", type=Path, metavar="FILE.toml")
    add("--out", type=Path, metavar="DIR", help="the results folder (default: abnkit-results/FILE)")
    add("--dry-run", action="store_true", help="check the file and list the cells; write nothing")
    for flag, does in (
        ("--set", "replace the grid's values of a parameter"),
        ("--only", "run only cells with these values, and leave the rest pending"),
    ):
        add(flag, action="append", default=[], metavar="KEY=A,B", help=f"{does}; may be repeated")
    add("--limit", type=int, metavar="N", help="run at most N cells, and leave the rest pending")
    add("--retry", action="store_true", help="run failed cells again")
    add("--jobs", type=positive, metavar="N", help="cells at a time (default: 1, or one a GPU)")
    add("--time-limit", metavar="TIME", help="for each cell, such as 90s or 2h (default: 1h)")
    add("--executor", metavar="NAME", help="local (default), slurm or submitit-local")


def run(options: argparse.Namespace) -> int:
    from abnkit.lab.sweeps.running import sweep

    try:
        with nullcontext(no_progress) if options.dry_run else shown_progress() as progress:
            report = sweep(
                options.file,
                options.out,
                dry_run=options.dry_run,
                override=_values("--set", options.set),
                only=_values("--only", options.only),
                limit=options.limit,
                retry=options.retry,
                jobs=options.jobs,
                time_limit=options.time_limit,
                executor=options.executor,
                progress=progress,
            )
    except KeyboardInterrupt:
        print("Stopped. Finished cells are kept, and the same command resumes.", file=sys.stderr)
        raise
    print(report)
    if options.dry_run:
        return 0
    failed = any(cell.failed for cell in report.cells)
    if failed:
        print(f"Each cell's output is in {report.folder / 'logs'}. --retry runs failed ones again.")
    if report.unfinished:
        print("The same command runs the pending cells.")
    print(f"For tables and figures: abnkit report {shlex.quote(str(report.folder))}")
    return int(
        bool(report.unfinished)
        or (failed and not any(cell.status == "ok" for cell in report.cells))
    )


def _values(flag: str, assignments: list[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {}
    for assignment in assignments:
        key, _, listed = assignment.partition("=")
        if not key or not listed:
            raise InputError(f"{flag} takes KEY=VALUE or KEY=A,B, got {assignment!r}")
        values.setdefault(key, []).extend(listed.split(","))
    return values
