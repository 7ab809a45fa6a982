"""The `[run]`, `[slurm]` and `[[plot]]` tables of a sweep file. Each field is a key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Count, Range, Reader, as_list, checked_arguments

_SECONDS_IN = {
    **dict.fromkeys(("", "s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
}


def _read_seconds(value: object) -> float:
    found = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]*)", str(value).strip().lower())
    unit = found and _SECONDS_IN.get(found[2], _SECONDS_IN.get(found[2].removesuffix("s")))
    if not found or not unit or found[2] == "ms" or float(found[1]) == 0:
        raise InputError(
            f'time_limit must be a positive number of seconds, or such as "90s", "10m" or "2h", '
            f"got {value!r}"
        )
    return float(found[1]) * unit


def _read_sbatch(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f'sbatch must be a table, as in {{ gres = "gpu:1" }}, got {table!r}')
    return dict(table)


def _read_where(table: object) -> dict[str, list[Any]]:
    if not isinstance(table, Mapping):
        raise InputError(f"where and baseline take a table, as in {{ batch = 8 }}, got {table!r}")
    return {
        str(column): [v if isinstance(v, int | float) else str(v) for v in as_list(values)]
        for column, values in table.items()
    }


def _read_baseline(given: object) -> dict[str, list[Any]]:
    baseline = _read_where({"method": given} if isinstance(given, str) else given)
    if any(len(values) != 1 for values in baseline.values()):
        raise InputError("baseline takes one value for each column")
    return baseline


@dataclass(frozen=True)
class RunSettings:
    time_limit: Annotated[float, Reader(_read_seconds)] = 3600  # for one cell, in seconds
    jobs: Count | None = None
    max_cells: Count = 1000
    max_gpus: Count = 8  # for one cell
    executor: Literal["local", "slurm", "submitit-local"] = "local"


@dataclass(frozen=True)
class SlurmSettings:
    """Only the keys that a file gives are passed to submitit, which has its own defaults."""

    partition: str = ""
    account: str = ""
    qos: str = ""
    constraint: str = ""
    exclude: str = ""
    cpus_per_task: Count | None = None
    mem_gb: Annotated[float, Range(0.1)] | None = None
    setup: Annotated[Sequence[str], Reader(lambda lines: list(map(str, as_list(lines))))] = ()
    sbatch: Annotated[dict[str, Any], Reader(_read_sbatch)] | None = None


@dataclass(frozen=True)
class Plot:
    """Draws `y` against `x`. With `colour`, it draws a heat map of that column over both."""

    x: str
    y: str
    colour: str | None = None
    series: tuple[str, ...] = ()
    panels: tuple[str, ...] = ()
    where: Annotated[dict[str, list[Any]], Reader(_read_where)] = field(default_factory=dict)
    last: bool = False  # keeps only each cell's last row
    lines: bool | None = None  # joins the points, if x is a number
    bars: bool | None = None  # None means bars for sizes, times and ratios, and otherwise points
    baseline: Annotated[dict[str, list[Any]], Reader(_read_baseline)] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = False
    log_colour: bool = False
    y_min: float | None = None
    y_max: float | None = None
    name: str | None = None
    title: str | None = None  # None means the sweep's title, and "" no title
    x_label: str | None = None
    y_label: str | None = None
    colour_label: str | None = None
    size: Annotated[tuple[float, ...], Range(1, 50)] = ()  # width and height, in inches
    font_size: Annotated[float, Range(4, 40)] = 10
    digits: Annotated[int, Range(0, 15)] | None = None  # after the decimal point, in its table


def plot_settings(table: object, base: Plot | None = None) -> Plot:
    """Reads a `[[plot]]` table. Keys that it lacks are taken from `base`."""
    if isinstance(table, Mapping):
        table = {re.sub("(?i)color", "colour", str(key)): value for key, value in table.items()}
        table = table if base is None else {"x": base.x, "y": base.y} | table
    plot = replace(base or Plot("", ""), **checked_arguments(Plot, table))
    if not re.fullmatch(r"\w[\w.-]{0,80}", "plot" if plot.name is None else plot.name):
        raise InputError(f"name must be usable as a file's name, got {plot.name!r}")
    if len(plot.size) not in (0, 2):
        raise InputError("size must be a width and a height in inches, as in [3.25, 2.5]")
    return plot
