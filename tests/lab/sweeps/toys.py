"""Studies that take no time, and misbehave on request."""

import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal

import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Range

Fate = Literal[
    "fine", "raise", "refuse", "abort", "exit", "allocate", "hang", "tensor", "fill", "spill"
]


def square(
    *,
    size: Annotated[int, Range(1)] = 1,
    dtype: str = "float32",
    sync: bool = False,
    shifts: tuple[float, ...] = (0,),
    fate: Fate = "fine",
    label: str = "",
    diary: Path | None = None,
    gate: Path | None = None,
    seed: int = 0,
    device: str = "cpu",
):
    """Notes each start in `diary`. From size 3 on, it waits until `gate` exists."""
    if diary:
        with diary.open("a") as file:
            print(size, os.getpid(), file=file)
    while gate and size >= 3 and not gate.exists():
        time.sleep(0.02)
    match fate:
        case "raise":
            raise KeyError("missing")
        case "refuse":
            raise InputError("not with this size")
        case "abort":
            os.kill(os.getpid(), signal.SIGKILL)
        case "exit":
            os._exit(7)
        case "allocate":
            torch.empty(2**60, dtype=torch.uint8)
        case "hang":
            rank = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
            print(rank.pid, flush=True)
            rank.wait()
        case "tensor":
            return {"area": torch.ones(2)}
        case "fill" | "spill":  # as on a full disk: its result does not fit, or its own file
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))
            with tempfile.TemporaryFile() as file:
                file.write(bytes(3000 * (fate == "spill")))
    area = (torch.tensor(size, dtype=getattr(torch, dtype)) ** 2).float()
    return [
        {"shift": s, "area": area + s, "noise": torch.rand(()), "pid": os.getpid()} for s in shifts
    ]


def cards(*, ranks: int = 1, seed: int = 0, device: str = "cuda"):
    started = time.time()
    time.sleep(0.3)
    return {"cards": os.environ["CUDA_VISIBLE_DEVICES"], "from": started, "to": time.time()}


def unannotated(size=1):
    return {"size": size}


if os.environ.get("PRETEND_GPUS"):
    torch.cuda.get_device_name = lambda device: "pretend card"
