"""Runs cells on this machine."""

import os
import sys
from collections.abc import Callable, Sequence
from functools import partial

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.processes import run_in_new_python
from abnkit.lab.sweeps.cell import SweepTask
from abnkit.lab.sweeps.grid import Config, wants_gpu
from abnkit.lab.sweeps.supervisor import supervise, visible_gpus


def check_gpus(cells: Sequence[Config]) -> None:
    if any(map(wants_gpu, cells)) and not visible_gpus():
        raise InputError(
            'this machine shows no GPU for the cells on cuda. Use device = "cpu", or the slurm '
            "executor"
        )


def run_locally(
    task: SweepTask, cells: Sequence[Config], jobs: int | None, tick: Callable[[], None]
) -> None:
    gpus = visible_gpus()
    jobs = min(jobs or (len(gpus) if all(map(wants_gpu, cells)) else 1), len(cells))
    variables = {}
    if jobs > 1 and "OMP_NUM_THREADS" not in os.environ:
        variables["OMP_NUM_THREADS"] = str(max(1, _cores() // jobs))
    try:
        run_in_new_python(partial(supervise, task, cells, jobs, gpus), variables, tick)
    except ChildProcessError as error:
        cause = str(error).rpartition("\n")[2]
        raise InputError(f"the sweep stopped ({cause}). The same command resumes it") from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
