"""Follows every storage of a step until it is freed, and finds the layer and op that hold it."""

import re
import sys
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from abnkit._module_stack import running_modules
from abnkit._torch_private import saved_tensor_hooks
from abnkit.memory import _private as private
from abnkit.memory.sharding import fsdp_is_calling, sharded_modules
from abnkit.memory.timeline import Block, Place, Role
from abnkit.memory.trees import storages_in, tensors_in
from abnkit.remat.scope import same_recompute

_aten = torch.ops.aten
_ABSORBED = 5  # a fused node's edge to the norm: `kAbsorbed` in kernels/engine/norm_node.h


class StorageTracker(private.TorchDispatchMode):
    """Records the results of every op while it is entered. It keeps no storage alive."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.phase = "forward"
        self.places: list[Place] = []
        self.blocks: list[Block] = []
        self.live: dict[int, Block] = {}  # by the storage's id
        self._names: dict[int, str] = {id(module): name for name, module in model.named_modules()}
        self._device = device
        self._own = storages_in([private.tensor_tables(module) for module in model.modules()])
        self._weight_shapes = {parameter.shape for parameter in model.parameters()}
        self._watches: list[weakref.ref[torch.UntypedStorage]] = []
        self._node_layers: dict[int, str] = {}
        self._native_op: str | None = None
        self._addend: Block | None = None  # the gradient that the latest op added another to
        self._is_sharded = bool(sharded_modules(model))
        self._gathered: dict[int, weakref.ref[torch.UntypedStorage]] = {}  # FSDP's live buffers

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.phase == "forward" and private.newest_node_number() not in self._node_layers:
            self._node_layers[private.newest_node_number()] = self.layer()
        if op.namespace.startswith("abnkit_") and self._native_op is None:
            result = self._look_inside(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        self._record(op, (args, kwargs), result)
        return result

    def layer(self) -> str:
        for module in running_modules():
            if id(module) in self._names:
                return self._names[id(module)]
        node = private.running_node()
        if node is None:
            return ""
        return self.layer_of(node, self._node_layers.get(private.node_number(node), ""))

    def layer_of(self, node: Node, caller: str) -> str:
        """Returns a node's layer. An activation that was fused into a norm belongs to the norm."""
        while node.name().startswith("Activated") and len(node.next_functions) > _ABSORBED:
            caller = self._node_layers.get(private.node_number(node), caller)
            if (below := node.next_functions[_ABSORBED][0]) is None:
                break
            node = below
        return caller

    def blocks_of(
        self, tensors: Iterable[Tensor | None], op: str, role: Role | None = None
    ) -> list[Block]:
        """Returns the tensors' blocks, and adds a block for any that no recorded op made."""
        storages = self._counted(list(tensors))
        self._add([s for key, s in storages.items() if key not in self.live], op, "activation")
        blocks = [self.live[key] for key in storages]
        for block in blocks:
            block.role = role or block.role
        return blocks

    def close(self) -> None:
        self._watches.clear()

    def _look_inside(self, op: Any, args: Any, kwargs: Any) -> Any:
        """Runs one of abnkit's kernels so that the temporaries inside it are recorded too."""
        self._native_op = f"abnkit.{op.overloadpacket.__name__}"
        try:
            with self:
                return private.call_kernel(op, tensors_in(args)[0].device, args, kwargs)
        finally:
            self._native_op = None

    def _counted(self, tree: Any) -> dict[int, torch.UntypedStorage]:
        return {
            key: storage
            for key, storage in storages_in(tree).items()
            if key not in self._own and storage.device.type == self._device.type
        }

    def _record(self, op: Any, arguments: Any, result: Any) -> None:
        if self._is_sharded and fsdp_is_calling():
            self._record_buffers(op, (arguments, result))
            return
        # torch.tensor passes its new tensor through lift_fresh, so that argument is new too.
        given = {} if op is _aten.lift_fresh.default else storages_in(arguments)
        for tensor in tensors_in(result):
            for key, storage in self._counted(tensor).items():
                if key in self.live:
                    self.live[key].size = max(self.live[key].size, storage.nbytes())  # resized
                elif key not in given:
                    name = self._native_op or op.overloadpacket.__name__
                    self._add([storage], name, self._role(tensor, given))
        if op is _aten.add.Tensor and self.phase == "backward" and not torch.is_grad_enabled():
            addend = self.live.get(next(iter(given)))
            self._addend = addend if addend and addend.size == self.blocks[-1].size else None

    def _record_buffers(self, op: Any, tensors: Any) -> None:
        """Records FSDP's buffers. It frees them by resizing their storages, which no op shows."""
        for key, storage in self._counted(tensors).items():
            if key not in self.live and storage.nbytes():
                self._add([storage], op.overloadpacket.__name__, "update")
                self._gathered[key] = weakref.ref(storage)
            elif key in self.live and self.live[key].role != "update":
                # It is an unsharded gradient that FSDP will reduce.
                self.live[key].role = "gradient"

    def _role(self, tensor: Tensor, given: Iterable[int]) -> Role:
        if self.phase == "optimizer":
            return "update"
        if tensor.shape not in self._weight_shapes:
            return "activation"
        # An activation may have a linear layer's shape by chance, so a matrix counts as weights
        # only if no activation went into it.
        sources = [self.live[key].role for key in given if key in self.live]
        from_weights = bool(given) and "activation" not in sources
        return "weights" if from_weights or tensor.dim() != 2 else "activation"

    def _add(self, storages: list[torch.UntypedStorage], op: str, role: Role) -> None:
        for storage in storages:
            self._addend = None
            for key, watch in list(self._gathered.items()):
                if (buffer := watch()) is not None and not buffer.nbytes():
                    self._free(key)
            self.places.append(Place(self.phase, self.layer(), op))
            block = Block(storage.nbytes(), len(self.places) - 1, role=role)
            self.blocks.append(block)
            self.live[id(storage)] = block
            self._watches.append(weakref.ref(storage, partial(self._free, id(storage))))

    def _free(self, key: int, _: object = None) -> None:
        self._gathered.pop(key, None)
        if (block := self.live.pop(key, None)) is None:
            return
        # Without a dispatch mode, autograd adds gradients in place. So the addend and the sum
        # must not count as alive together.
        block.last = len(self.places) - (2 if block is self._addend else 1)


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
    """Returns whether this frame is in a checkpoint's code.

    It looks past `Function.apply`, through which torch 2.11 saves a checkpoint's inputs.
    """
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
