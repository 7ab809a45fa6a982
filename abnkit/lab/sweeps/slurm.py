"""Tells when a Slurm job is over.

submitit's own answer waits for ever on a job that was pre-empted for good or that accounting does
not know, and takes a suspended one for finished.
"""

import getpass
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Collection
from contextlib import suppress

from submitit.slurm.slurm import SlurmInfoWatcher

from abnkit.lab.common.errors import InputError

UNKNOWN = "UNKNOWN"
# The states of the manuals of sacct and squeue. One that is in none of these sets is in doubt:
# PREEMPTED and NODE_FAIL may be followed by a requeue, and REVOKED by a run on a sibling cluster.
_ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "OUT_OF_MEMORY", "BOOT_FAIL", "DEADLINE"}
# These last until someone steps in. All but the first three are reasons why a job is PENDING.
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


def check_slurm() -> None:
    if shutil.which("sbatch") is None or shutil.which("srun") is None:
        raise InputError("the slurm executor needs sbatch and srun, which are not on the PATH")


class SlurmWatcher:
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
        return {job: facts["State"].split()[0] for job, facts in listed.items()}  # CANCELLED by 7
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
