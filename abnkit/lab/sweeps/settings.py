"""The `[run]`, `[slurm]` and `[[plot]]` tables of a sweep file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Parameter, Range, as_list
from abnkit.lab.sweeps.reading import named

EXECUTORS = ("local", "slurm", "submitit-local")
_SECONDS_IN = {
    **dict.fromkeys(("", "s", "sec", "second"), 1),
    **dict.fromkeys(("m", "min", "minute"), 60),
    **dict.fromkeys(("h", "hr", "hour"), 3600),
    **dict.fromkeys(("d", "day"), 86400),
}


@dataclass(frozen=True)
class RunSettings:
    time_limit: float = 3600  # of one cell, in seconds
    jobs: int | None = None
    max_cells: int = 1000
    max_gpus: int = 8  # for one cell
    executor: str = "local"


@dataclass(frozen=True)
class Plot:
    """Lines or points of `y` against `x`, or with `colour` a map of that over `x` and `y`."""

    x: str
    y: str
    colour: str | None = None
    series: list[str] = field(default_factory=list)
    panels: list[str] = field(default_factory=list)
    where: dict[str, list[Any]] = field(default_factory=dict)
    last: bool = False  # only each cell's last row
    lines: bool | None = None  # whether points are joined, which they are only where x is a number
    bars: bool | None = None  # in place of points; if None, for sizes, times and ratios
    baseline: dict[str, list[Any]] = field(default_factory=dict)  # the rows that y is divided by
    log_x: bool = False
    log_y: bool = False
    log_colour: bool = False
    y_min: float | None = None
    y_max: float | None = None
    name: str | None = None
    title: str | None = None
    x_label: str | None = None
    y_label: str | None = None
    colour_label: str | None = None


def _of_kind(kind: type, names: str, **details: Any) -> dict[str, Parameter]:
    return {name: Parameter(name, None, kind, **details) for name in names.split()}


_RUN = {
    **_of_kind(int, "jobs max_cells max_gpus", range=Range(1)),
    **_of_kind(str, "executor", choices=EXECUTORS),
}
_SLURM = {
    **_of_kind(str, "partition account qos constraint exclude"),
    **_of_kind(int, "cpus_per_task", range=Range(1)),
    **_of_kind(float, "mem_gb", range=Range(0.1)),
}
_PLOT = {
    **_of_kind(str, "x y colour name title x_label y_label colour_label"),
    **_of_kind(str, "series panels", many=True),
    **_of_kind(bool, "last lines bars log_x log_y log_colour"),
    **_of_kind(float, "y_min y_max"),
}


def run_settings(table: object) -> dict[str, Any]:
    return {
        name: _RUN[name].convert(value) if name in _RUN else _seconds(value)
        for name, value in named(table, ["time_limit", *_RUN]).items()
    }


def _seconds(value: object) -> float:
    found = re.fullmatch(r"(\d+\.?\d*)\s*([a-z]*)", str(value).strip().lower())
    unit = found and _SECONDS_IN.get(found[2], _SECONDS_IN.get(found[2].removesuffix("s")))
    if not found or not unit or found[2] == "ms" or float(found[1]) == 0:
        raise InputError(
            f'time_limit must be a positive number of seconds, or such as "90s", "10m" or "2h", '
            f"got {value!r}"
        )
    return float(found[1]) * unit


def slurm_settings(table: object) -> dict[str, Any]:
    settings = named(table, [*_SLURM, "setup", "sbatch"])
    for name, value in settings.items():
        if name in _SLURM:
            settings[name] = _SLURM[name].convert(value)
        elif name == "setup":
            settings[name] = [Parameter(name, None).convert(line) for line in as_list(value)]
        elif not isinstance(value, Mapping):
            raise InputError(f'sbatch must be a table, as in {{ gres = "gpu:1" }}, got {value!r}')
    return settings


def plot_settings(table: object) -> Plot:
    if isinstance(table, Mapping):
        table = {re.sub("(?i)color", "colour", str(key)): value for key, value in table.items()}
    settings = named(table, [*_PLOT, "where", "baseline"])
    if isinstance(settings.get("baseline"), str):
        settings["baseline"] = {"method": settings["baseline"]}
    if missing := [name for name in "xy" if name not in settings]:
        raise InputError(f"{' and '.join(missing)} must be given")
    for name, value in settings.items():
        if name in _PLOT:
            converted = _PLOT[name].convert(value)
            settings[name] = list(converted) if _PLOT[name].many else converted
        elif isinstance(value, Mapping):
            settings[name] = {str(key): _plain_values(item) for key, item in value.items()}
        else:
            raise InputError(f"{name} must be a table, as in {{ batch = 8 }}, got {value!r}")
    if any(len(values) != 1 for values in settings.get("baseline", {}).values()):
        raise InputError("baseline takes one value for each column")
    if not re.fullmatch(r"\w[\w.-]{0,80}", settings.get("name", "plot")):
        raise InputError(f"name must be usable as a file's name, got {settings['name']!r}")
    return Plot(**settings)


def _plain_values(given: object) -> list[Any]:
    return [value if isinstance(value, int | float) else str(value) for value in as_list(given)]
