"""Writes a monitor's rows as JSON Lines, and names its bundles. Each rank has its own files."""

import json
import math
import os
from collections.abc import Iterable
from itertools import count
from pathlib import Path

from abnkit.reports import Row

FORMAT, VERSION = "abnkit.monitor", 1


class MonitorFolder:
    def __init__(self, path: Path, rank: int | None, every: int) -> None:
        self._suffix, self._rank = "" if rank is None else f"-rank{rank}", rank
        self._log = path.absolute() / f"precision{self._suffix}.jsonl"
        path.mkdir(parents=True, exist_ok=True)
        with self._log.open("ab+") as file:
            file.seek(max(file.seek(0, os.SEEK_END) - 1, 0))
            if file.read(1) not in (b"", b"\n"):  # an earlier run was killed in a line
                file.write(b"\n")
        self.write("start", [{"format": FORMAT, "format_version": VERSION, "every": every}])

    def write(self, event: str, rows: Iterable[Row]) -> None:
        lines = (json.dumps({"event": event, **_strict(row), "rank": self._rank}) for row in rows)
        with self._log.open("a", encoding="utf-8") as file:
            file.write("".join(f"{line}\n" for line in lines))

    def bundle_path(self, step: int) -> Path:
        """Returns an unused path, since a resumed run counts its steps from 0 again."""
        names = (f"step-{step}{self._suffix}{f'-{n}' * (n > 1)}.pt" for n in count(1))
        return next(path for name in names if not (path := self._log.with_name(name)).exists())


def _strict(row: Row) -> Row:
    """Replaces inf and NaN, which JSON lacks, with strings that `float` reads back."""
    return {
        k: str(v) if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()
    }
