"""Reads a step's memory from the allocator's events, which include the libraries' workspaces."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from torch.autograd.profiler import profile, record_function

from abnkit.memory import _private as private
from abnkit.memory.step import Step
from abnkit.memory.timeline import Block, Moment, Place, build_timeline
from abnkit.memory.trees import storage_bytes, storages_in

_FORWARD = "abnkit: forward"
_FSDP_RANGES = ("FSDP::all_gather", "FSDP::post_backward_reduce")


def allocator_timeline(step: Step) -> list[Moment] | None:
    """Profiles forward and backward. It returns None on meta, or while another profiler runs."""
    if step.device.type == "meta" or private.profiler_is_running():
        return None
    with replace(step, optimizer=None).on_copies() as step:
        with quiet_kineto(), profile(profile_memory=True) as profiler:
            with record_function(_FORWARD):
                loss = step.forward()
            step.backward(loss)
        gradients = storages_in([parameter.grad for parameter in step.model.parameters()])
        addresses = [storage.data_ptr() for storage in gradients.values()]

    places = [Place("forward", "", "input")]
    blocks = [Block(storage_bytes((step.inputs, step.kwargs)), 0)]
    live: dict[int, Block] = {}
    for event in private.allocator_events(profiler):
        if event.device.type != step.device.type:
            continue
        if event.size > 0:
            phase = "forward" if _FORWARD in event.ops else "backward"
            ops = [op.removeprefix("aten::") for op in event.ops if op.startswith("aten::")]
            places.append(Place(phase, "", ops[0] if ops else "compiled"))
            blocks.append(Block(event.size, len(places) - 1))
            if any(op.startswith(_FSDP_RANGES) for op in event.ops):
                blocks[-1].role = "update"
            live[event.address] = blocks[-1]
        elif event.address in live:
            live.pop(event.address).last = len(places) - 1
    for address in live.keys() & addresses:
        live[address].role = "gradient"
    return build_timeline(places, blocks)


@contextmanager
def quiet_kineto() -> Iterator[None]:
    """Stops the profiler's library from logging each start and stop to stderr."""
    unset = "KINETO_LOG_LEVEL" not in os.environ
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        yield
    finally:
        if unset:
            del os.environ["KINETO_LOG_LEVEL"]
