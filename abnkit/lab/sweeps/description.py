"""Checks a whole sweep file, or a dict with its keys, before anything runs."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from abnkit.lab.charts.plot import Plot, plot_settings
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import (
    Count,
    Parameter,
    Range,
    Reader,
    as_list,
    checked_arguments,
    named,
    parameters_of,
)
from abnkit.lab.sweeps import catalog
from abnkit.lab.sweeps.folder import Manifest, refuse_newer
from abnkit.lab.sweeps.grid import Grid, checked_grid, defaults_of, size_of, with_true_batches
from abnkit.lab.sweeps.reading import inside, read_toml

FILE_VERSION = 1
Source = str | os.PathLike[str] | Mapping[str, Any]

_KEYS = ("format_version", "study", "title", "grid", "case", "run", "slurm", "plot")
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
            f'time_limit must be a positive number of seconds, or text such as "90s" or "2h", '
            f"got {value!r}"
        )
    return float(found[1]) * unit


def _read_sbatch(table: object) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f'sbatch must be a table, as in {{ gres = "gpu:1" }}, got {table!r}')
    return dict(table)


@dataclass(frozen=True)
class RunSettings:
    """Each field is a key of `[run]`."""

    time_limit: Annotated[float, Reader(_read_seconds)] = 3600  # for one cell, in seconds
    jobs: Count | None = None
    max_cells: Count = 1000
    max_gpus: Count = 8  # for one cell
    executor: Literal["local", "slurm", "submitit-local"] = "local"


@dataclass(frozen=True)
class SlurmSettings:
    """Each field is a key of `[slurm]`. Only those that a file gives are passed to submitit."""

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
class Description:
    name: str  # the default name of the results folder
    base: Path  # the folder that relative paths start from
    parameters: dict[str, Parameter]
    manifest: Manifest
    run: RunSettings
    slurm: dict[str, Any]


def describe(source: Source, override: Mapping[str, object] | None = None) -> Description:
    if isinstance(source, Mapping):
        return _described(source, None, override or {})
    path = Path(source).expanduser()
    with inside(path):
        return _described(read_toml(path), path, override or {})


def _described(
    content: Mapping[str, Any], path: Path | None, override: Mapping[str, object]
) -> Description:
    top = _top_level(content)
    base = path.absolute().parent if path else Path.cwd()
    catalog.search_for_modules_in(base)
    study = catalog.study_name(top["study"])
    parameters = _parameters(study)
    with inside("[run]"):
        run = RunSettings(**checked_arguments(RunSettings, top.get("run", {})))
    with inside("[slurm]"):
        slurm = checked_arguments(SlurmSettings, top.get("slurm", {}))
    grids = _grids(top, override, study, parameters)
    if (size := sum(map(size_of, grids))) > run.max_cells:
        raise InputError(
            f"the grid has {size:,} cells, over the limit of {run.max_cells:,}. "
            "Make it smaller, or raise max_cells under [run]"
        )
    name = path.stem if path else study.rpartition(":")[2]
    title = Parameter("title", None).convert(top.get("title", name))
    manifest = Manifest(study, title, defaults_of(parameters), grids, _plots(top))
    return Description(name, base, parameters, manifest, run, slurm)


def _top_level(content: Mapping[str, Any]) -> dict[str, Any]:
    # A newer file may have keys that this version would call misspelt.
    for key, value in content.items():
        if str(key).lower().replace("-", "_") == "format_version":
            version = Parameter("format_version", None, int, range=Range(1)).convert(value)
            refuse_newer("it", version, FILE_VERSION)
    try:
        top = named(content, _KEYS)
    except InputError as error:
        raise InputError(f"{error}. A study's parameters go under [grid]") from None
    if "study" not in top:
        raise InputError('name the study above the first table, as in: study = "memory"')
    return top


def _parameters(study: str) -> dict[str, Parameter]:
    function = catalog.load_study(study)
    try:
        return parameters_of(function)
    except (TypeError, NameError, AttributeError) as error:
        raise InputError(
            f"every parameter of {study} needs an annotation such as int, float, str, bool or "
            f"Path: {error}"
        ) from error


def _grids(
    top: Mapping[str, Any],
    override: Mapping[str, object],
    study: str,
    parameters: dict[str, Parameter],
) -> list[Grid]:
    with inside("[grid]"):
        shared = checked_grid(top.get("grid", {}), study, parameters)
    with inside("the values to set"):
        overriding = checked_grid(override, study, parameters)
    grids = []
    for number, case in enumerate(as_list(top.get("case", [])) or [{}], 1):
        with inside(f"[[case]] {number}"):
            grid = shared | checked_grid(case, study, parameters) | overriding
        if missing := [name for name, p in parameters.items() if p.required and name not in grid]:
            raise InputError(f"{' and '.join(missing)} must be given under [grid]")
        grids += with_true_batches(grid, study)
    return grids


def _plots(top: Mapping[str, Any]) -> list[Plot]:
    plots: list[Plot] = []
    for number, table in enumerate(as_list(top.get("plot", [])), 1):
        with inside(f"[[plot]] {number}"):
            plot = plot_settings(table)
            if plot.name and plot.name in (earlier.name for earlier in plots):
                raise InputError(f"another plot is named {plot.name}")
        plots.append(plot)
    return plots
