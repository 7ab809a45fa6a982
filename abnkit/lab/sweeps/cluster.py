"""Runs each cell as a submitit job, which stores its own result."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import filelock
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.cell import SweepTask
from abnkit.lab.sweeps.folder import CellResult
from abnkit.lab.sweeps.grid import Config, cell_id
from abnkit.lab.sweeps.slurm import HELD, SHORTEST_PAUSE, SlurmWatcher
from abnkit.lab.sweeps.supervisor import supervise

Job = submitit.Job[None]

# A job's own limit leaves time to import torch and build the kernels, so the cell's comes first.
_EXTRA_MINUTES = 10
_STATUS_OF_STATE = {"OUT_OF_MEMORY": "out-of-memory", "TIMEOUT": "timeout", "FAILED": "crashed"}
_JOBS_AT_ONCE = 256  # submitit's default for one array
_LONGEST_ARRAY = 1000  # within Slurm's default MaxArraySize


class EndedJob(NamedTuple):
    job_id: str
    state: str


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
) -> list[str]:
    """Runs the cells, and returns the reason for each one that is still pending."""
    if executor != "slurm" and any(map(task.gpus_for, cells)):
        raise InputError(
            "submitit-local would put every cell on the first GPU. Use the local executor, which "
            "spreads cells over the GPUs"
        )
    waiting = list(cells)
    submitted: list[tuple[Config, Job]] = []
    watcher, notes = SlurmWatcher() if executor == "slurm" else None, []
    at_once = jobs or (_JOBS_AT_ONCE if watcher else 1)
    # Slurm limits each array, so only a sweep that is one array can be handed over whole.
    if watcher and len(set(map(task.gpus_for, cells))) == 1 and len(cells) <= _LONGEST_ARRAY:
        at_once = len(cells)
    try:
        while waiting or submitted:
            room = min(at_once - len(submitted), _LONGEST_ARRAY)
            batch, waiting = waiting[:room], waiting[room:]
            for gpus in sorted(set(map(task.gpus_for, batch))):
                alike = [cell for cell in batch if task.gpus_for(cell) == gpus]
                parameters = submitit_parameters(task, slurm, gpus, jobs)
                submitted += zip(alike, _submit(task, alike, executor, parameters), strict=True)
            time.sleep(SHORTEST_PAUSE if watcher else 0.2)
            ended = _ended(task, submitted, watcher)
            for config, job in [pair for pair in submitted if pair[1].job_id in ended]:
                submitted.remove((config, job))
                if (state := ended[job.job_id]) in HELD:
                    _cancel(job)
                notes += record_if_lost(task, config, EndedJob(job.job_id, state))
            tick()
    except BaseException:
        for _, job in submitted:
            _cancel(job)
        raise
    return notes


def _ended(
    task: SweepTask, submitted: list[tuple[Config, Job]], watcher: SlurmWatcher | None
) -> dict[str, str]:
    if watcher is None:
        return {job.job_id: job.state for _, job in submitted if job.done()}
    stored, configs = task.folder.finished_ids(), {job.job_id: cell for cell, job in submitted}
    done = {
        job.job_id: "COMPLETED"
        for config, job in submitted
        if cell_id(config) in stored and job.paths.result_pickle.exists()
    }
    rest = configs.keys() - done
    return done | watcher.ended(rest, lambda job: task.folder.is_running(configs[job]))


def _cancel(job: Job) -> None:
    with suppress(OSError):
        job.cancel(check=False)


def _run_job(task: SweepTask, config: Config) -> None:
    """Runs a cell on its node, and stops at the SIGTERM with which Slurm cancels or pre-empts."""
    stop_pipe, request_stop = os.pipe()
    signal.signal(signal.SIGTERM, lambda *_: os.write(request_stop, b"."))
    # submitit would fail the job on this signal, which only warns that the job will end.
    signal.signal(signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"], signal.SIG_IGN)
    try:
        supervise(task, [config], stop_pipe=stop_pipe)
    except (InputError, OSError) as error:
        with suppress(OSError):
            print(error, file=sys.stderr, flush=True)
    if not task.folder.file_of(config).exists():
        os._exit(0)  # leaves submitit no result to store, because Slurm may run the job again


def _submit(
    task: SweepTask, cells: list[Config], executor: str, parameters: dict[str, Any]
) -> list[Job]:
    cluster = "slurm" if executor == "slurm" else "local"
    submitter = submitit.AutoExecutor(task.folder.logs / "submitit", cluster=cluster)
    submitter.update_parameters(**parameters)
    try:
        return submitter.map_array(partial(_run_job, task), cells)
    except (FailedJobError, FailedSubmissionError) as error:
        raise InputError(f"the jobs could not be submitted: {error}") from error


def record_if_lost(task: SweepTask, config: Config, job: EndedJob) -> list[str]:
    """Stores a failure for a job that ended with no result, or returns why it stays pending."""
    folder, status = task.folder, _STATUS_OF_STATE.get(job.state)
    message = f"job {job.job_id} ended as {job.state} with no result; see logs/submitit"
    with suppress(filelock.Timeout, InputError), folder.lock_of(config).acquire(blocking=False):
        if status and cell_id(config) not in folder.finished_ids():
            folder.store(CellResult(task.study, config, status, message))
    pending = cell_id(config) not in folder.finished_ids()
    return [f"Cell {cell_id(config)} is pending: {message}"] * pending
