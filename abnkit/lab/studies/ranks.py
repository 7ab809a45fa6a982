"""Calls a function on real gloo ranks of this machine, which talk over the loopback interface.

They are fresh interpreters, because multiprocessing's would import the caller's script again.
"""

import os
import pickle
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch.distributed as dist

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.process_group import default_process_group

Result = TypeVar("Result")


def run_on_ranks(work: Callable[[], Result], ranks: int) -> list[Result]:
    """Each rank's result. `work` must pickle. If one rank fails, the others are stopped."""
    if not (dist.is_available() and dist.is_gloo_available()):
        raise InputError("this build of torch has no gloo, so it cannot start ranks")
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="abnkit-ranks-")))
        (folder / "work").write_bytes(pickle.dumps(work))
        processes = []
        for rank in range(ranks):
            log = stack.enter_context((folder / f"{rank}.log").open("wb"))
            command = [sys.executable, "-P", "-m", __name__, str(folder), str(rank), str(ranks)]
            process = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
            processes.append(stack.enter_context(process))
            stack.callback(process.kill)
        _wait(processes, folder)
        return [pickle.loads((folder / f"{rank}.result").read_bytes()) for rank in range(ranks)]


def _wait(processes: list["subprocess.Popen[bytes]"], folder: Path) -> None:
    while True:
        statuses = [process.poll() for process in processes]
        if failures := [
            f"rank {rank} ended with status {status}:\n"
            + (folder / f"{rank}.log").read_text(errors="replace")[-2000:]
            for rank, status in enumerate(statuses)
            if status
        ]:
            raise RuntimeError("\n".join(failures))
        if None not in statuses:
            return
        time.sleep(0.05)


def _serve(folder: Path, rank: int, ranks: int) -> None:
    work = pickle.loads((folder / "work").read_bytes())
    store = dist.FileStore(str(folder / "store"), ranks)  # type: ignore[attr-defined]
    timeout = timedelta(minutes=5)
    with default_process_group("gloo", store=store, rank=rank, world_size=ranks, timeout=timeout):
        (folder / f"{rank}.result").write_bytes(pickle.dumps(work()))
        dist.barrier()  # so that no rank closes a connection that another still reads


if __name__ == "__main__":
    _serve(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
