"""Checks the values in a sweep's grid, and expands them into cells."""

import hashlib
import itertools
import json
import math
import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Parameter, as_list, named, one_of
from abnkit.lab.models.building import ACTIVATIONS, MODELS, find_factory, find_function
from abnkit.lab.sweeps.catalog import is_built_in
from abnkit.lab.workload.arguments import batch_and_sample, shape_text
from abnkit.lab.workload.description import STEREO, takes_batch
from abnkit.lab.workload.methods import METHODS

Config = dict[str, Any]  # one cell's arguments, as JSON holds them
Grid = dict[str, list[Any]]  # the values that each argument takes

# Built-in studies take these as text and check them only when they run.
_NAMES = {"model": MODELS, "method": METHODS, "activation": ACTIVATIONS}


def cell_id(config: Config) -> str:
    return hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:12]


def size_of(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def cells_of(grids: Iterable[Grid], defaults: Config) -> list[Config]:
    """Returns each distinct cell once. The last key of a grid changes fastest."""
    cells = (
        defaults | dict(zip(grid, values, strict=True))
        for grid in grids
        for values in itertools.product(*grid.values())
    )
    return list({cell_id(cell): cell for cell in cells}.values())


def axes_of(cells: Iterable[Config]) -> list[str]:
    """Returns the names of the arguments that differ between cells."""
    first, *others = list(cells) or [{}]
    names = dict.fromkeys(name for cell in (first, *others) for name in cell)
    return [name for name in names if any(cell.get(name) != first.get(name) for cell in others)]


def describe_cell(config: Config, axes: Iterable[str]) -> str:
    return " ".join(f"{name}={one_value(config.get(name))}" for name in axes)


def one_value(value: Any) -> Any:
    """Joins a list into text, so that it fits in one cell of a table."""
    return " ".join(map(str, value)) if isinstance(value, list) else value


def wants_gpu(config: Config) -> bool:
    return config.get("device") == "cuda"


def defaults_of(parameters: Mapping[str, Parameter]) -> Config:
    defaults = {name: _plain(p.default) for name, p in parameters.items() if not p.required}
    for name, default in defaults.items():
        if parameters[name].kind is float:  # so that a default of 1 is the same cell as 1.0
            with suppress(InputError):
                defaults[name] = _plain(parameters[name].convert(default))
    return defaults


def checked_grid(table: object, study: str, parameters: Mapping[str, Parameter]) -> Grid:
    """Checks a grid. Where a study takes a list, such as `dtypes`, each cell gets all of it.

    Under the singular, `dtype`, each value gets a cell of its own.
    """
    singulars = {singular(name): p for name, p in parameters.items() if p.many}
    keys, grid = singulars | dict(parameters), Grid()
    for key, given in named(table, dict(parameters) | keys, "parameter").items():
        parameter, values = keys[key], as_list(given)
        if (name := parameter.name) in grid:
            raise InputError(f"{name} is given twice, once in the singular")
        if parameter.reader is not None:
            values = (
                values if parameter.reader.is_several(values) or not parameter.many else [given]
            )
        elif (
            parameter.many and key == name and not any(isinstance(v, list | tuple) for v in values)
        ):
            values = [given]
        if not values:
            raise InputError(f"{key} has no values")
        plain = (_plain(_checked(value, study, parameter)) for value in values)
        grid[name] = list({json.dumps(value): value for value in plain}.values())
    return grid


def with_true_batches(grid: Grid, study: str) -> list[Grid]:
    """Sets each cell's `batch` to the one that its shape or the user's inputs really have."""
    if study not in ("memory", "speed", "inversion"):
        return [grid]
    if "shape" not in grid and "inputs" not in grid:
        return [grid]
    grids = []
    for shape, inputs in itertools.product(grid.get("shape", [[]]), grid.get("inputs", [None])):
        own = grid | {"shape": [shape], "inputs": [inputs]}
        if isinstance(shape, list) and len(shape) > 1:
            for given in grid.get("batch", []):
                batch_and_sample(shape, given, lone_is_sample=True)
            sample = shape_text(shape[1:]) if len(shape) > 2 else shape[1:]
            own |= {"batch": shape[:1], "shape": [sample]}
        elif not takes_batch(inputs) and len(own.setdefault("batch", [None])) > 1:
            raise InputError(f"batch varies, but {inputs} has no parameter named batch")
        grids.append(own)
    return grids


def singular(name: str) -> str:
    return f"{name[:-3]}y" if name.endswith("ies") else name.removesuffix("s")


def _checked(value: object, study: str, parameter: Parameter) -> Any:
    if parameter.name == "device":
        return _checked_device(value, study, parameter)
    result = parameter.convert(value)
    if isinstance(value, str) and value.startswith("~") and isinstance(result, Path):
        # The ~ stays, so that the cell has the same id under another home folder.
        return Path(value)
    if not is_built_in(study) or parameter.choices or not isinstance(result, str):
        return result
    if parameter.name == "model" and ":" in result:
        find_factory(result)
    elif parameter.name in ("inputs", "loss"):
        find_function(parameter.name, result)
    elif parameter.name == "model" and parameter.default == STEREO:
        return one_of("model", result, [STEREO, *MODELS])
    elif parameter.name in _NAMES:
        return one_of(parameter.name, result, _NAMES[parameter.name])
    return result


def _checked_device(value: object, study: str, parameter: Parameter) -> str:
    """Checks only the name, because a cluster's login node has no GPU to look for."""
    name = str(value).strip().lower()
    if name.startswith("cuda:"):
        raise InputError(
            f'a sweep hands out the GPUs itself: write device = "cuda" for {value!r}, and choose '
            "them with CUDA_VISIBLE_DEVICES"
        )
    takes_meta = study == "memory" or not is_built_in(study)
    devices = parameter.choices or ("cpu", "cuda", *(["meta"] if takes_meta else []))
    return str(one_of("device", "cuda" if name == "gpu" else value, devices))


def _plain(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, Path) else value
