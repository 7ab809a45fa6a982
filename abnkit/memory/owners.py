"""Finds the layer and the op that hold each block of memory for backward."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from abnkit._torch_private import saved_tensor_hooks
from abnkit.memory import _private as private
from abnkit.memory.timeline import Block
from abnkit.memory.tracker import StorageTracker
from abnkit.remat.scope import same_recompute


class HeldBlock(NamedTuple):
    layer: str
    op: str
    size: int


class BlockOwners:
    """Assigns each block to the first op that saves it."""

    def __init__(self, tracker: StorageTracker) -> None:
        self._tracker = tracker
        # Maps a block's id to its layer and its autograd node's number, or None for a checkpoint.
        self._savers: dict[int, tuple[str, int | None]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Only the innermost hooks apply, so the caller's have to be run from here.
        outer = saved_tensor_hooks()
        pack, unpack = outer or (Tensor.detach, lambda tensor: tensor)

        def note(tensor: Tensor) -> Any:
            by_checkpoint = _is_checkpoint(sys._getframe(1))
            saver = self._tracker.layer(), None if by_checkpoint else private.newest_node_number()
            for block in self._tracker.blocks_of([tensor], "save"):
                self._savers.setdefault(id(block), saver)
            return pack(tensor)

        recompute = same_recompute()
        with torch.autograd.graph.saved_tensors_hooks(note, unpack), recompute():
            yield

    def held(self, loss: Tensor, inputs: list[Block]) -> list[HeldBlock]:
        """Lists the blocks that are alive after forward, whether or not a hook saw them saved."""
        tracker = self._tracker
        nodes = {private.node_number(node): node for node in _graph(loss)}
        alive_anyway = {id(block) for block in (*inputs, *tracker.blocks_of([loss], "loss"))}
        held = []
        for block in tracker.live.values():
            _, layer, op = tracker.places[block.first]
            if block.role == "update":
                continue
            if id(block) in self._savers:
                layer, number = self._savers[id(block)]
                if number is None:
                    op = "checkpoint"
                elif (node := nodes.get(number)) is not None:
                    layer, op = tracker.layer_of(node, layer), _op_name(node)
            elif id(block) in alive_anyway:
                continue
            held.append(HeldBlock(layer, op, block.size))
        return held


def _is_checkpoint(caller: FrameType) -> bool:
    """Looks past `Function.apply`, through which torch 2.11 saves a checkpoint's inputs."""
    if caller.f_globals.get("__name__") == "torch.autograd.function":
        caller = caller.f_back or caller
    return caller.f_globals.get("__name__") == "torch.utils.checkpoint"


def _graph(loss: Tensor) -> set[Node]:
    nodes: set[Node] = set()
    waiting = [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += (source for source, _ in node.next_functions)
    return nodes


def _op_name(node: Node) -> str:
    """Turns a name such as `NativeBatchNormBackward0` into `native_batch_norm`."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", "_", name).lower()
