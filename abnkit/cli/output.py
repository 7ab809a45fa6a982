"""Tables on stdout and progress on stderr."""

import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

from abnkit.lab.common.measure import Progress


def print_table(title: str, headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    columns = [Column(text, justify="right" if i else "left") for i, text in enumerate(headers)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*row)
    print(title)
    Console(markup=False, highlight=False, emoji=False).print(table)
    print()


def machine(environment: dict[str, Any]) -> str:
    return "{device}, {threads} threads, {backend} backend, torch {torch}".format(**environment)


@contextmanager
def shown_progress() -> Iterator[Progress]:
    """A bar on a terminal, and a line for each step in a log."""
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
