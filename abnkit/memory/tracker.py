"""Follows every storage from the op that makes it until it is freed, on any device."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from abnkit._module_stack import running_modules
from abnkit.memory import _private as private
from abnkit.memory.sharding import fsdp_is_calling, sharded_modules
from abnkit.memory.timeline import Block, Place, Role
from abnkit.memory.trees import storages_in, tensors_in

_aten = torch.ops.aten
_ABSORBED = 5  # a fused node's edge to the norm: `kAbsorbed` in kernels/engine/norm_node.h


class StorageTracker(private.TorchDispatchMode):
    """A dispatch mode that records the results of every op. It keeps no storage alive."""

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
                self.live[key].role = "gradient"  # an unsharded one, about to be reduced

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
