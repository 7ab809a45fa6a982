"""Prints the progress of a command, the machine that it ran on and the files that it wrote."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rich import progress
from rich.console import Console

from abnkit.lab.common.measure import Progress


def print_written(paths: list[Path]) -> None:
    print("Wrote", " and ".join(map(str, paths)))


def machine(environment: dict[str, Any]) -> str:
    return "{device}, {threads} threads, {backend} backend, torch {torch}".format(**environment)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """Shows a progress bar on a terminal, and otherwise prints a line for each update."""
    if not sys.stderr.isatty():
        started = time.monotonic()
        yield lambda doing, share: print(
            f"[{share:4.0%} {time.monotonic() - started:3.0f} s] {doing}", file=sys.stderr
        )
        return
    description = progress.TextColumn("{task.description}", markup=False)
    columns = (progress.BarColumn(), progress.TimeElapsedColumn(), description)
    with progress.Progress(
        *columns, console=Console(stderr=True), transient=True, refresh_per_second=1
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda doing, share: bar.update(task, description=doing, completed=share)
