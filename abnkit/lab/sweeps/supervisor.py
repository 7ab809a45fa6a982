"""Starts a process for each cell, hands out GPUs, and records the cells that die or overrun.

Cells on a CPU are forked, which spares each the seconds that importing torch takes. That is safe
only in a process that has computed nothing, so a supervisor is never the user's own process.
"""

import multiprocessing
import os
import re
import signal
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any
from unittest.mock import patch

import filelock
import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.processes import run_in_new_python
from abnkit.lab.sweeps import catalog
from abnkit.lab.sweeps.cell import SweepTask, environment, run_cell
from abnkit.lab.sweeps.folder import CellResult
from abnkit.lab.sweeps.grid import Config, cell_id, wants_gpu

_POLL_SECONDS = 0.1
# Someone who kills a whole sweep may reach a cell first. That must not count as a crash.
_GRACE_SECONDS = 0.5


class _RunningCell:
    def __init__(
        self, task: SweepTask, config: Config, gpus: list[str], lock: filelock.BaseFileLock
    ) -> None:
        self.task, self.config, self.gpus, self.lock = task, config, gpus, lock
        forks = sys.platform == "linux" and not gpus
        context: Any = multiprocessing.get_context("fork" if forks else "spawn")
        self.messages, sender = context.Pipe(duplex=False)
        self.process = context.Process(target=run_cell, args=(task, config, sender))
        self.oom_kills, self.started = _oom_kills(), time.monotonic()
        with patch.dict(os.environ, {"CUDA_VISIBLE_DEVICES": ",".join(gpus)} if gpus else {}):
            self.process.start()
        sender.close()

    @property
    def seconds(self) -> float:
        return time.monotonic() - self.started

    def stop(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.kill()
        self.process.join()

    def failure(self, seconds: float, overran: bool) -> CellResult | str:
        """Returns a failed result, or a message if the study was not at fault."""
        code, sent = self.process.exitcode or 0, []
        with suppress(EOFError):
            while self.messages.poll():
                sent.append(self.messages.recv())
        if sent and isinstance(sent[-1], str):
            return sent[-1]
        if overran:
            status, message = "timeout", f"stopped at the time limit of {self.task.time_limit:g} s"
        elif code == -signal.SIGKILL and _oom_kills() > self.oom_kills:
            status, message = "out-of-memory", "killed by the system when memory ran out"
        elif code < 0:
            status, message = "crashed", f"killed by signal {-code} ({signal.strsignal(-code)})"
        else:
            status, message = "crashed", f"exited with status {code} and no result"
        return CellResult(
            self.task.study,
            self.config,
            status,
            message,
            round(seconds, 3),
            sent[0] if sent else environment(0),
        )


def supervise(
    task: SweepTask,
    cells: Sequence[Config],
    jobs: int = 1,
    gpus: Sequence[str] | None = None,
    stop_pipe: int | None = None,
) -> None:
    """Returns when every cell has a result, from this run or another, or `stop_pipe` closes.

    If a cell could not write its result, it raises once the others have run.
    """
    sys.path[:] = task.search_path
    waiting, free = list(cells), visible_gpus() if gpus is None else list(gpus)
    if catalog.is_built_in(task.study) and sum(not wants_gpu(cell) for cell in cells) > 1:
        # Otherwise the next lines would start CUDA, which a forked cell cannot then use.
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        catalog.load_study(task.study)
        torch.compiler.reset()  # imports dynamo, as every optimizer and the meta device do
    watched = [] if stop_pipe is None else [stop_pipe]
    running: list[_RunningCell] = []
    unwritten = []
    try:
        while waiting or running:
            _start_what_fits(task, waiting, running, free, jobs)
            if wait(watched, 0):
                return
            wait([*watched, *(cell.process.sentinel for cell in running)], _POLL_SECONDS)
            for cell in list(running):
                seconds, alive = cell.seconds, cell.process.is_alive()
                if alive and seconds <= task.time_limit:
                    continue
                cell.stop()
                if not task.folder.file_of(cell.config).exists():
                    if not alive and wait(watched, _GRACE_SECONDS):
                        return
                    if isinstance(failure := cell.failure(seconds, overran=alive), str):
                        unwritten.append(failure)
                    else:
                        task.folder.store(failure)
                cell.lock.release()
                running.remove(cell)
                free.extend(cell.gpus)
    finally:
        for cell in running:
            cell.stop()
            # The signal that stopped this run may have made the cell store a failure first.
            task.folder.remove_unless_ok(cell_id(cell.config))
    if unwritten:
        raise InputError(f"{unwritten[0]}; cells left pending: {len(unwritten)}")


def _start_what_fits(
    task: SweepTask,
    waiting: list[Config],
    running: list[_RunningCell],
    free: list[str],
    jobs: int,
) -> None:
    for config in list(waiting):
        need = task.gpus_for(config)
        if need > len(free) and not running:
            raise RuntimeError(f"a cell needs {need} GPUs, and {len(free)} are visible")
        if len(running) >= jobs or need > len(free):
            return
        lock = task.folder.lock_of(config)
        try:
            lock.acquire(blocking=False)
        except filelock.Timeout:
            continue  # another run has it; if that one dies, this one takes over
        waiting.remove(config)
        if cell_id(config) in task.folder.finished_ids():
            lock.release()
        else:
            running.append(_RunningCell(task, config, [free.pop(0) for _ in range(need)], lock))


def visible_gpus() -> list[str]:
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = listed.split(",") if listed else map(str, range(count))
    return [name.strip() for name in names][:count]


def _oom_kills() -> int:
    with suppress(OSError):
        if found := re.search(r"oom_kill (\d+)", Path("/proc/vmstat").read_text()):
            return int(found[1])
    return 0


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
