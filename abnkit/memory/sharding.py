"""Helps to measure a model under FSDP2, whose parameters cannot be swapped for copies."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from torch import nn

from abnkit.memory._private import FSDP_BUFFER_MODULES


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")  # importing it takes a second
    return [m for m in model.modules() if isinstance(m, fsdp.FSDPModule)] if fsdp else []


@contextmanager
def without_shard_gradients(model: nn.Module) -> Iterator[list[nn.Parameter]]:
    """Yields the sharded parameters with no gradients, and restores those afterwards."""
    if not (modules := sharded_modules(model)):
        yield []
        return
    for module in modules:
        module.reshard()
    gradients = {p: p.grad for p in model.parameters() if hasattr(p, "to_local")}
    try:
        for shard in gradients:
            shard.grad = None
        yield list(gradients)
    except BaseException:
        if modules[0] is model and (reset := getattr(model, "reset_iter_state", None)):
            reset()
        raise
    finally:
        for module in modules:
            module.reshard()
        for shard, gradient in gradients.items():
            shard.grad = gradient


def fsdp_is_calling() -> bool:
    """Returns whether FSDP is gathering parameters or reducing their gradients."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_globals.get("__name__") not in FSDP_BUFFER_MODULES:
        frame = frame.f_back
    return frame is not None
