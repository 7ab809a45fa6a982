"""Calls a function on gloo ranks on this machine, which talk over the loopback interface."""

import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.processes import run_in_new_python
from abnkit.lab.common.torchrun import default_process_group

Result = TypeVar("Result")


def run_on_ranks(work: Callable[[], Result], ranks: int) -> list[Result]:
    """Returns each rank's result. `work` must pickle. If a rank fails, the others are stopped."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise InputError("this build of torch has no gloo, so it cannot start ranks")
    variables = {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    with tempfile.TemporaryDirectory(prefix="abnkit-ranks-") as name:
        folder = Path(name)
        (folder / "work").write_bytes(pickle.dumps(work))
        try:
            run_in_new_python(partial(_launch, folder, ranks), variables)
        except ChildProcessError as error:
            raise RuntimeError(str(error)) from None
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]


def same_on_all_ranks(work: Callable[[], Result], ranks: int) -> Result:
    """Returns the result of `work`, after checking that every rank has the same one."""
    results = run_on_ranks(work, ranks)
    if len(set(map(repr, results))) > 1:  # as text, where NaN equals NaN
        raise RuntimeError("the ranks ended with different weights or statistics")
    return results[0]


def _launch(folder: Path, ranks: int, stop_pipe: int) -> None:
    forks = sys.platform == "linux" and not torch.cuda.device_count()
    if forks:
        torch.compiler.reset()  # imports dynamo once, which every rank's optimizer would do
        pickle.loads((folder / "work").read_bytes())  # imports the work's own modules
    context: Any = multiprocessing.get_context("fork" if forks else "spawn")
    processes = [context.Process(target=_serve, args=(folder, r, ranks)) for r in range(ranks)]
    try:
        for rank, process in enumerate(processes):
            (folder / f"{rank}.log").touch()
            process.start()
        while running := [process.sentinel for process in processes if process.exitcode is None]:
            if _failures(processes, folder) or stop_pipe in wait([stop_pipe, *running]):
                break
        if failures := _failures(processes, folder):
            sys.exit(failures)
    finally:
        for process in multiprocessing.active_children():
            process.kill()
            process.join()


def _failures(processes: list[Any], folder: Path) -> str | None:
    failures = (
        f"rank {rank} ended with status {process.exitcode}:\n"
        + (folder / f"{rank}.log").read_text(errors="replace")[-2000:]
        for rank, process in enumerate(processes)
        if process.exitcode
    )
    return "\n".join(failures) or None


def _serve(folder: Path, rank: int, ranks: int) -> None:
    with (folder / f"{rank}.log").open("wb") as log:
        for descriptor in (1, 2):
            os.dup2(log.fileno(), descriptor)
    work = pickle.loads((folder / "work").read_bytes())
    store = dist.FileStore(str(folder / "store"), ranks)  # type: ignore[attr-defined]
    timeout = timedelta(minutes=5)
    with default_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout):
        (folder / f"{rank}.result").write_bytes(pickle.dumps(work()))
        dist.barrier()  # so that no rank closes a connection that another still reads
