"""Runs cells on this machine."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.cell import SweepTask
from abnkit.lab.sweeps.grid import Config, wants_gpu
from abnkit.lab.sweeps.supervisor import visible_gpus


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
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(task.search_path)}
    if jobs > 1:
        variables.setdefault("OMP_NUM_THREADS", str(max(1, _cores() // jobs)))
    # The supervisor ends when its stdin closes, so it goes with this process however that dies.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", "abnkit.lab.sweeps.supervisor"],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=variables,
            start_new_session=True,
        ) as supervisor,
    ):
        try:
            assert supervisor.stdin is not None
            with suppress(BrokenPipeError):
                arguments = {"task": task, "cells": cells, "jobs": jobs, "gpus": gpus}
                pickle.dump(arguments, supervisor.stdin)
                supervisor.stdin.flush()
            while supervisor.poll() is None:
                with suppress(subprocess.TimeoutExpired):
                    supervisor.wait(0.2)
                tick()
        finally:
            supervisor.kill()
        if supervisor.returncode:
            output.seek(0)
            cause = output.read().strip().rpartition("\n")[2] or f"status {supervisor.returncode}"
            raise InputError(f"the sweep stopped ({cause}). The same command resumes it")


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
