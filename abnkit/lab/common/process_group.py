"""A default process group whose threads stop before the process does.

A gloo thread takes the GIL to free a finished collective. If Python is shutting down by then, the
process aborts. If a DistributedDataParallel is the group's last owner, it waits for the thread
without releasing the GIL, for ever. So the group must end after the models and before Python.
"""

import gc
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist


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
