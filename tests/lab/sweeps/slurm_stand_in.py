"""Slurm's commands as shell scripts, which report whatever states a test gives to its jobs."""

import os
import re
import subprocess
from types import SimpleNamespace

from abnkit.lab.sweeps import cluster

_COMMANDS = {
    "sbatch": 'n=$(($(ls scripts | wc -l) + 1)); cp "$1" scripts/$n; echo "Submitted batch job $n"',
    "srun": 'shift 5; exec "$@"',
    "sacct": "cat accounts",
    "squeue": 'test -z "$SQUEUE_PARTITION" || exit 0; cat queue',
    "scancel": 'echo "$1" >> cancelled',
}
_LISTED = ("PENDING", "RUNNING", "SUSPENDED", "COMPLETING", "REQUEUE", "SPECIAL_EXIT", "RESV_DEL")


class Slurm:
    """Each pause of the sweep is a minute on its clock, in which `schedule` sets `states`."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.minutes = folder, 0
        self.states = {}  # by job; a pending one's may end in "|reason"
        self.schedule = lambda: None
        self.down = ()  # "accounts" or "queue"
        (folder / "scripts").mkdir(parents=True)
        for name, body in _COMMANDS.items():
            (folder / name).write_text(f'#!/bin/sh\ncd "{folder}"\n{body}\n')
            (folder / name).chmod(0o755)
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
        clock = SimpleNamespace(sleep=self._pass_a_minute, monotonic=lambda: 60 * self.minutes)
        monkeypatch.setattr(cluster, "time", clock)

    def scripts(self):
        return {path.name: path.read_text() for path in (self.folder / "scripts").iterdir()}

    def cancelled(self):
        path = self.folder / "cancelled"
        return path.read_text().split() if path.exists() else []

    def start(self, job):
        """Runs the job's script for real, as the leader of a process group."""
        array, _, index = job.partition("_")
        variables = {"SLURM_JOB_ID": array, "SLURM_PROCID": "0", "SLURM_NTASKS": "1"}
        if index:
            variables |= {"SLURM_ARRAY_JOB_ID": array, "SLURM_ARRAY_TASK_ID": index}
        script = re.sub("(?m)^srun", "exec srun", self.scripts()[array])
        return subprocess.Popen(
            ["bash", "-c", script], env=os.environ | variables, start_new_session=True
        )

    def _pass_a_minute(self, _):
        self.minutes += 1
        assert self.minutes < 100, "the sweep hangs"
        for array, script in sorted(self.scripts().items()):
            last = re.search(r"--array=0-(\d+)", script)
            for job in [f"{array}_{i}" for i in range(int(last[1]) + 1)] if last else [array]:
                self.states.setdefault(job, "PENDING")
        self.schedule()
        known = [(job, *state.partition("|")[::2]) for job, state in self.states.items() if state]
        listings = {
            "accounts": ["JobID|State|NodeList", *(f"{job}|{state}|n1" for job, state, _ in known)],
            "queue": ["|".join(facts) for facts in known if facts[1].startswith(_LISTED)],
        }
        for name, lines in listings.items():
            (self.folder / name).write_text("\n".join(lines))
            if name in self.down:
                (self.folder / name).unlink()
