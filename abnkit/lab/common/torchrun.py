"""Starts a default process group, and ends it so that its threads stop before Python does.

A gloo thread takes the GIL to free a finished collective. If Python is shutting down by then, the
process aborts. If a DistributedDataParallel is the group's last owner, it waits for the thread
without releasing the GIL, for ever. So the group must end after the models and before Python.
"""

import gc
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from abnkit.lab.common.errors import InputError


@contextmanager
def default_process_group(backend: str, **options: Any) -> Iterator[None]:
    """Runs the block in a process group. No DistributedDataParallel may outlive the block."""
    # This module's default arguments keep alive the group that exists when it is imported, and a
    # sync layer or an optimizer would import it later. `import abnkit` must not do this, because a
    # script that keeps its model past `destroy_process_group` could then hang.
    importlib.import_module("torch.distributed.nn.functional")
    dist.init_process_group(backend, **options)
    yield  # after an error the group stays, because the traceback may hold a model
    gc.collect()
    dist.destroy_process_group()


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
