"""Starts and ends the process group of a script that torchrun launches."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.process_group import default_process_group


@contextmanager
def process_group(device_type: str | None = None) -> Iterator[torch.device]:
    """Yields this rank's device: a GPU of its own on NCCL, or the CPU on gloo."""
    if "LOCAL_RANK" not in os.environ:
        raise InputError("start this script with torchrun, as in: torchrun --nproc-per-node 2 ...")
    ranks, gpus = int(os.environ["LOCAL_WORLD_SIZE"]), torch.cuda.device_count()
    device = torch.device("cpu")
    if device_type == "cuda" or (device_type is None and gpus):
        if ranks > gpus:
            raise InputError(
                f"NCCL needs a GPU for each of this machine's {ranks} ranks, but there are "
                f"{gpus}. Start fewer ranks, or pass --device cpu"
            )
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    backend = "nccl" if device.type == "cuda" else "gloo"
    with default_process_group(backend, timeout=timedelta(minutes=10)):
        yield device
