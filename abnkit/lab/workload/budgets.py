"""Reads a method's `budget` and the size of the memory, from flags, sweep files and Python."""

from contextlib import suppress
from typing import Annotated

import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Reader
from abnkit.remat.budgets import parse_budget
from abnkit.remat.sizes import parse_size

BUDGETED = ("planned", "compile")
DEFAULT_BUDGET = 0.5
DEFAULT_BUDGETS = {"planned": 0.3, "compile": DEFAULT_BUDGET}  # for compare and bench

_UNITS = {"GiB": 2**30, "GB": 10**9, "MiB": 2**20, "MB": 10**6, "KiB": 2**10, "B": 1}


def read_budget(given: object) -> float | str:
    """Returns a share as a float, and any other budget as text in one standard spelling."""
    with suppress(TypeError, ValueError):
        if not isinstance(given, bool) and 0 <= (share := float(given)) <= 1:  # type: ignore[arg-type]
            return share
    try:
        kind, size = parse_budget(given)
    except (TypeError, ValueError):
        raise InputError(
            "a memory budget must be from 0 to 1, or for planned a size such as 8GiB, min or "
            f"auto; got {given!r}"
        ) from None
    if kind != "bytes":
        return kind
    return next(f"{size // unit}{name}" for name, unit in _UNITS.items() if size % unit == 0)


def budget_for(method: str, given: object) -> float | str:
    budget = read_budget(given)
    if method == "compile" and isinstance(budget, str):
        raise InputError(
            f"the budget of compile must be from 0 to 1, and {budget} is for the method planned"
        )
    if method == "planned" and budget == 0:
        raise InputError("the budget of planned must be above 0. For the least memory, give min")
    return budget


def memory_limit(memory: int | str | None, device: str) -> int:
    """Returns `memory` in bytes. The default is a GPU's own memory, and elsewhere 16 GiB."""
    if memory is None and torch.device(device).type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    try:
        return parse_size("16GiB" if memory is None else memory)
    except ValueError as error:
        raise InputError(str(error)) from None


def method_label(method: str, budget: float | str | None) -> str:
    return method if budget is None else f"{method} {str(budget).removesuffix('.0')}"


MethodBudget = Annotated[
    str | float,
    Reader(read_budget),
    "planned takes a share of stock's peak, a size, min or auto; compile takes 0 to 1",
]
