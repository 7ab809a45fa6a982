"""Reads budgets as people write them, and finds the memory that a device has free."""

import math
import os
import re
from numbers import Integral, Real
from pathlib import Path
from typing import NamedTuple

import torch

from abnkit._pickles import pickled_stably
from abnkit.remat.sizes import SIZE, parse_size

_LEAST_INTEGER = 2**20  # so that a percentage is not taken for bytes


@pickled_stably
class Budget(NamedTuple):
    kind: str  # "share", "bytes", "min" or "auto"
    amount: float = 0


def parse_budget(budget: object) -> Budget:
    """Reads a budget. Text from a command line or a file may also hold a bare number."""
    number = budget
    if isinstance(budget, str):
        if (text := budget.strip().lower()) in ("min", "auto"):
            return Budget(text)
        if found := SIZE.fullmatch(text):
            if found[1] == text:
                number = int(text) if text.isdigit() else float(text)
            elif float(found[1]) > 0:
                return Budget("bytes", parse_size(text))
    if isinstance(number, Real) and not isinstance(number, bool):
        if 0 < float(number) <= 1:
            return Budget("share", float(number))
        if isinstance(number, Integral) and int(number) >= _LEAST_INTEGER:
            return Budget("bytes", int(number))
    raise (ValueError if isinstance(budget, Real | str) else TypeError)(
        "budget must be a share of the unconverted model's peak, above 0 and at most 1; a size "
        f"such as '8GiB', or an int of at least 2**20 bytes; 'min'; or 'auto'. Got {budget!r}"
    )


def free_bytes(device: torch.device) -> float:
    """Returns the bytes that this process could still allocate on the device."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        allowed = total * torch.cuda.get_per_process_memory_fraction(device)
        usable = min(allowed, free + torch.cuda.memory_reserved(device))
        return usable - torch.cuda.memory_allocated(device)
    return _free_on_host() if device.type == "cpu" else math.inf


def _free_on_host() -> float:
    if (available := _number_in("/proc/meminfo", r"MemAvailable:\s*(\d+)")) is None:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2
    limit = _number_in("/sys/fs/cgroup/memory.max", r"(\d+)")
    used = _number_in("/sys/fs/cgroup/memory.stat", r"\banon (\d+)")
    return 1024 * available if limit is None else min(1024 * available, limit - (used or 0))


def _number_in(path: str, pattern: str) -> int | None:
    found = re.search(pattern, Path(path).read_text()) if os.path.exists(path) else None
    return int(found[1]) if found else None
