"""Runs each cell as a job of submitit's, which stores its own result."""

import math
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import filelock
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.cell import SweepTask
from abnkit.lab.sweeps.folder import CellResult
from abnkit.lab.sweeps.grid import Config, cell_id
from abnkit.lab.sweeps.supervisor import supervise

Job = submitit.Job[None]

# A job's own limit leaves time to import torch and build the kernels, so the cell's comes first.
_EXTRA_MINUTES = 10
_STATUS_OF_STATE = {"OUT_OF_MEMORY": "out-of-memory", "TIMEOUT": "timeout"}
_NOT_THE_CELLS_FAULT = ("CANCELLED", "NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "INTERRUPTED")


def check_slurm() -> None:
    if shutil.which("sbatch") is None or shutil.which("srun") is None:
        raise InputError("the slurm executor needs sbatch and srun, which are not on the PATH")


def submitit_parameters(
    task: SweepTask, slurm: Mapping[str, Any], gpus: int, jobs: int | None
) -> dict[str, Any]:
    names = {"sbatch": "slurm_additional_parameters", "mem_gb": "mem_gb"}
    return {
        "name": "abnkit-sweep",
        "timeout_min": math.ceil(task.time_limit / 60) + _EXTRA_MINUTES,
        "gpus_per_node": gpus or None,
        "slurm_array_parallelism": jobs,
        **{names.get(name, f"slurm_{name}"): value for name, value in slurm.items()},
    }


def run_on_cluster(
    task: SweepTask,
    cells: Sequence[Config],
    jobs: int | None,
    tick: Callable[[], None],
    *,
    executor: str,
    slurm: Mapping[str, Any],
) -> None:
    if executor != "slurm" and any(map(task.gpus_for, cells)):
        raise InputError(
            "submitit-local would put every cell on the first GPU. Use the local executor, which "
            "spreads cells over the cards"
        )
    waiting = list(cells)
    submitted: list[tuple[Config, Job]] = []
    # Slurm queues what it is given, whereas the local executor would start it all at once.
    at_once = len(cells) if executor == "slurm" else jobs or 1
    try:
        while waiting or submitted:
            room = at_once - len(submitted)
            batch, waiting = waiting[:room], waiting[room:]
            for gpus in sorted(set(map(task.gpus_for, batch))):
                alike = [cell for cell in batch if task.gpus_for(cell) == gpus]
                parameters = submitit_parameters(task, slurm, gpus, jobs)
                submitted += zip(alike, _submit(task, alike, executor, parameters), strict=True)
            time.sleep(2 if executor == "slurm" else 0.2)
            for config, job in [pair for pair in submitted if pair[1].done()]:
                submitted.remove((config, job))
                record_if_lost(task, config, job)
            tick()
    except BaseException:
        for _, job in submitted:
            job.cancel(check=False)
        raise


def _submit(
    task: SweepTask, cells: list[Config], executor: str, parameters: dict[str, Any]
) -> list[Job]:
    cluster = "slurm" if executor == "slurm" else "local"
    submitter = submitit.AutoExecutor(task.folder.logs / "submitit", cluster=cluster)
    submitter.update_parameters(**parameters)
    try:
        return submitter.map_array(partial(supervise, task), [[cell] for cell in cells])
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(f"the jobs could not be submitted: {error}") from error


def record_if_lost(task: SweepTask, config: Config, job: Job) -> None:
    """For a job that was ended before its supervisor could say why."""
    folder, state = task.folder, job.state.upper()
    if cell_id(config) in folder.finished_ids() or state.startswith(_NOT_THE_CELLS_FAULT):
        return
    with suppress(filelock.Timeout), folder.lock_of(config).acquire(blocking=False):
        if cell_id(config) not in folder.finished_ids():
            message = f"job {job.job_id} ended as {state} with no result; see logs/submitit"
            folder.store(
                CellResult(task.study, config, _STATUS_OF_STATE.get(state, "crashed"), message)
            )
