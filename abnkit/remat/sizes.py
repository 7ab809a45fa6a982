"""Reads and writes memory sizes as people do."""

import math
import re

SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(ib|i|b)?|b)?", re.ASCII)
_UNITS = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10))


def parse_size(size: int | float | str) -> int:
    """Returns the bytes in a number, or in text such as "16 GiB". GB is 10**9, and G is 2**30."""
    count = math.nan
    if isinstance(size, str):
        if found := SIZE.fullmatch(size.strip().lower()):
            number, prefix, unit = found.groups()
            power = "kmgt".index(prefix) + 1 if prefix else 0
            count = float(number) * (1000 if unit == "b" else 1024) ** power
    elif isinstance(size, int | float) and not isinstance(size, bool):
        count = size
    if not 1 <= count < math.inf:
        raise ValueError(f"expected a memory size such as '16GiB' or '500 MB', got {size!r}")
    return int(count)


def byte_unit(largest: float) -> tuple[str, int]:
    """Returns the name and size of a unit for an axis that goes up to `largest` bytes."""
    return next((unit for unit in _UNITS if largest >= 2 * unit[1]), ("bytes", 1))


def format_bytes(count: float) -> str:
    for unit, size in _UNITS:
        if abs(count) >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count:.0f} B"
