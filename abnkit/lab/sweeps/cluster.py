"""Runs each cell as a submitit job, on Slurm or on this machine. A job stores its own result."""

import getpass
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import filelock
import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError
from submitit.slurm.slurm import SlurmInfoWatcher

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.cell import SweepTask
from abnkit.lab.sweeps.folder import CellResult
from abnkit.lab.sweeps.grid import Config, cell_id
from abnkit.lab.sweeps.supervisor import supervise

Job = submitit.Job[None]

# A job gets this much more time than its cell, to import torch and to build the kernels.
_EXTRA_MINUTES = 10
_STATUS_OF_STATE = {"OUT_OF_MEMORY": "out-of-memory", "TIMEOUT": "timeout", "FAILED": "crashed"}
_JOBS_AT_ONCE = 256  # submitit's default for one array
_LONGEST_ARRAY = 1000  # within Slurm's default MaxArraySize

UNKNOWN = "UNKNOWN"
# These states are from the manuals of sacct and squeue. A job in any other state may or may not
# run again: PREEMPTED and NODE_FAIL can lead to a requeue, and REVOKED to a sibling cluster.
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
# A job stays held like this until a person releases it. The first three are states, and the rest
# are reasons why a job is PENDING.
HELD = {
    *("REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT", "launch failed requeued held"),
    *("JobHoldMaxRequeue", "DependencyNeverSatisfied", "PartitionTimeLimit", "BadConstraints"),
}
_UNDER_WAY = {
    *("PENDING", "CONFIGURING", "POWER_UP_NODE", "RUNNING", "RESIZING", "SIGNALING", "SUSPENDED"),
    *("STOPPED", "COMPLETING", "STAGE_OUT", "REQUEUED", "REQUEUE_FED", "UPDATE_DB"),
}
# These are seconds to wait. Accounting lags behind the queue, and either may be down for a while.
PATIENCE, PATIENCE_IN_AN_OUTAGE = 30.0, 900.0
SHORTEST_PAUSE, LONGEST_PAUSE = 2.0, 60.0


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
    # Slurm applies `jobs` to each array apart, so only a single array can be submitted at once.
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
    task: SweepTask, submitted: list[tuple[Config, Job]], watcher: "SlurmWatcher | None"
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
        os._exit(0)  # Exit before submitit stores a result, because Slurm may run the job again.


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


def check_slurm() -> None:
    if shutil.which("sbatch") is None or shutil.which("srun") is None:
        raise InputError("the slurm executor needs sbatch and srun, which are not on the PATH")


class SlurmWatcher:
    """Tells when a Slurm job is over.

    submitit's own check waits for ever on a job that was pre-empted for good or that accounting
    does not know, and it takes a suspended job for a finished one.
    """

    def __init__(self) -> None:
        self._started = self._due = time.monotonic()
        self._in_doubt_since: dict[str, float] = {}

    def ended(self, jobs: Collection[str], is_running: Callable[[str], bool]) -> dict[str, str]:
        """Returns the last state of each job that is over. `is_running` checks the cell's lock."""
        if (now := time.monotonic()) < self._due or not jobs:
            return {}
        self._due = now + min(max(SHORTEST_PAUSE, (now - self._started) / 10), LONGEST_PAUSE)
        queue, accounts = _queue(), _accounts(jobs)
        outage = queue is None and shutil.which("squeue") is not None
        ended = {}
        for job in jobs:
            state = (queue or {}).get(job) or accounts.get(job, UNKNOWN)
            # Accounting can list a job as running long after the controller has lost it.
            under_way = state in _UNDER_WAY if queue is None else job in queue
            if state in _ENDED | HELD:
                ended[job] = state
            elif under_way or is_running(job):
                self._in_doubt_since.pop(job, None)
            elif now - self._in_doubt_since.setdefault(job, now) > (
                PATIENCE_IN_AN_OUTAGE if outage else PATIENCE
            ):
                ended[job] = state
        return ended


def _accounts(jobs: Collection[str]) -> dict[str, str]:
    command = ["sacct", "-o", "JobID,State,NodeList", "--parsable2"]
    for array in sorted({job.partition("_")[0] for job in jobs}):
        command += ["-j", array]
    with suppress(KeyError, IndexError):
        listed = SlurmInfoWatcher().read_info(_output(command) or "")
        # A state may have more words, as in "CANCELLED by 7".
        return {job: facts["State"].split()[0] for job, facts in listed.items()}
    return {}


def _queue() -> dict[str, str] | None:
    """Returns the user's queued jobs. Asking by id is an error once a job has left the queue."""
    text = _output(
        ["squeue", "--noheader", "--array", "--all", "--format=%i|%T|%r", "-u", getpass.getuser()]
    )
    if text is None:
        return None
    lines = (line.strip().split("|", 2) for line in text.splitlines() if line.count("|") > 1)
    return {job: reason if reason in HELD else state for job, state, reason in lines}


def _output(command: list[str]) -> str | None:
    # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
    variables = {k: v for k, v in os.environ.items() if not k.startswith("SQUEUE_")}
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            command, capture_output=True, text=True, check=True, timeout=60, env=variables
        ).stdout
    return None
