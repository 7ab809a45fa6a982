"""Says which layer and op hold each block for backward."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import Node

from abnkit._torch_private import saved_tensor_hooks
from abnkit.memory import _private as private
from abnkit.memory.ledger import Ledger
from abnkit.memory.timeline import Block
from abnkit.remat.scope import same_recompute


@dataclass(frozen=True)
class Holding:
    layer: str
    op: str
    size: int


class Holders:
    """A block belongs to the first op that saved it."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        # By the block's id: the layer, and the autograd node's number or None for a checkpoint.
        self._savers: dict[int, tuple[str, int | None]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        # Only the innermost hooks apply, so the caller's have to be run from here.
        outer = saved_tensor_hooks()
        pack, unpack = outer or (Tensor.detach, lambda tensor: tensor)

        def note(tensor: Tensor) -> Any:
            by_checkpoint = _is_checkpoint(sys._getframe(1))
            saver = self._ledger.layer(), None if by_checkpoint else private.newest_node_number()
            for block in self._ledger.adopt([tensor], "save"):
                self._savers.setdefault(id(block), saver)
            return pack(tensor)

        recompute = same_recompute()
        with torch.autograd.graph.saved_tensors_hooks(note, unpack), recompute():
            yield

    def holdings(self, loss: Tensor, inputs: list[Block]) -> list[Holding]:
        """After forward. Whatever is still alive is held, whether or not a hook saw it saved."""
        ledger = self._ledger
        nodes = {private.node_number(node): node for node in _graph(loss)}
        alive_anyway = {id(block) for block in (*inputs, *ledger.adopt([loss], "loss"))}
        holdings = []
        for block in ledger.live.values():
            _, layer, op = ledger.places[block.first]
            if block.role == "update":
                continue
            if id(block) in self._savers:
                layer, number = self._savers[id(block)]
                if number is None:
                    op = "checkpoint"
                elif (node := nodes.get(number)) is not None:
                    layer, op = ledger.layer_of(node, layer), _op_name(node)
            elif id(block) in alive_anyway:
                continue
            holdings.append(Holding(layer, op, block.size))
        return holdings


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
    """`NativeBatchNormBackward0` is `native_batch_norm`, as the dispatcher has it."""
    name = re.sub(r"Backward\d*$", "", node.name().rpartition("::")[2])
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=\dD)(?=[A-Z])", "_", name).lower()
