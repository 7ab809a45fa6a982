"""Finds the function of the study that a sweep names."""

import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import load_object, one_of
from abnkit.lab.studies import STUDIES

Study = Callable[..., Any]

_FUNCTIONS = {
    "memory": "abnkit.lab.compare.costs:measure_memory",
    "speed": "abnkit.lab.compare.costs:measure_speed",
    "training": "abnkit.lab.training:run",
}


def is_built_in(study: str) -> bool:
    return ":" not in study


def study_name(given: object) -> str:
    if inspect.isfunction(given):
        given = f"{given.__module__}:{given.__qualname__}"
    if isinstance(given, str) and not is_built_in(given):
        if given.startswith("__main__:") or "<" in given:
            raise InputError(
                f"a cell's process cannot import {given}. Define it at the top level of a module"
            )
        return given.strip()
    otherwise = ", or give package.module:function"
    return one_of("study", given, [*_FUNCTIONS, *STUDIES], otherwise=otherwise)


def search_for_modules_in(base: Path) -> None:
    """Lets a user's modules be imported from beside the sweep file and from the working folder."""
    sys.path.extend(path for path in (str(base), str(Path.cwd())) if path not in sys.path)


def load_study(study: str) -> Study:
    function: Study = (
        STUDIES[study].run
        if study in STUDIES
        else load_object(_FUNCTIONS.get(study, study), f"the study {study}")
    )
    if not callable(function):
        raise InputError(f"the study {study} is not a function")
    return function
