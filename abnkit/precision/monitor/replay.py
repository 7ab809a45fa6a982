"""Runs a recorded call again on the model itself, and leaves no trace on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit.precision._private import DispatchMode, is_sharded_unit, run_op, unobserved
from abnkit.precision.monitor.calls import ModelCall, outputs_in
from abnkit.precision.stand_ins import StandIns, leaving_no_trace, snapshot
from abnkit.precision.trace.op_location import nodes_from
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trace.signatures import signature_of, tensors_in
from abnkit.sync.groups import GroupChoice, default_group


class ReplayError(RuntimeError):
    """The model does something that a replay cannot repeat."""


class Replay(DispatchMode):
    """Runs a call's forward and backward. As a mode, it refuses collectives and notes writes."""

    def __init__(self, call: ModelCall) -> None:
        super().__init__()
        self.call, self._inputs, self._stand_ins = call, StandIns(), StandIns(self._same_memory)
        self.outputs: list[Tensor] = []
        self._shared: set[object] = set()  # The stand-ins share these storages with the model.
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(op), kwargs or {}
        if signature.is_collective:
            raise ReplayError(f"the model calls {signature.name}, and a replay runs on one rank")
        if types and any(hasattr(kind, "redistribute") for kind in types):
            raise ReplayError("a DTensor may need the other ranks, and a replay runs on one")
        if signature.written and not signature.is_view:
            for _, _, tensor in tensors_in(signature.written, args, kwargs, has_values):
                if tensor.untyped_storage() in self._shared:
                    self._overwritten.append((tensor.data, tensor.clone()))
        return run_op(op, args, kwargs, signature.calls_others)

    @contextmanager
    def prepared(self) -> Iterator[None]:
        """Puts the model in the state that it had at the call, until the block ends."""
        call, modules = self.call, self.call.states.attributes()
        if any(map(is_sharded_unit, modules)):
            raise ReplayError("FSDP would have to gather the weights from the other ranks")
        self._stand_ins.update(call.states.buffers_by_id())
        with leaving_no_trace(call.device, modules, self._stand_ins, call.random_state):
            for module in modules if default_group() is not None else ():
                _leave_the_group(module)
            for module in modules if call.device.type == "cuda" else ():
                if isinstance(module, nn.RNNBase):
                    module.dropout = 0  # cuDNN draws it from a state that cannot be put back.
            # The model may overwrite its input, which autograd does not allow for a leaf.
            self._batch = snapshot(call.batch, cache(lambda x: self._inputs.of(x).clone()))
            try:
                with self:
                    yield
            finally:
                for tensor, values in reversed(self._overwritten):
                    tensor.copy_(values)

    def forward(self) -> None:
        call, (args, kwargs) = self.call, self._batch
        # With its cache on, an outer autocast block would keep the casts of every replay.
        autocast = torch.autocast(call.device.type, call.autocast, bool(call.autocast), False)
        with torch.set_grad_enabled(call.trains), autocast:
            self.outputs = outputs_in(call.module(*args, **kwargs))
        self.nodes = nodes_from([output.grad_fn for output in self.outputs])

    def backward(self, loss_scale: float | None = None) -> bool:
        """Runs backward from the recorded gradients. It frees each weight's gradient at once.

        With `loss_scale`, it divides by that first, and tells whether the results are finite.
        """
        roots, gradients, finite = [], [], []
        for place, gradient in self.call.gradients.items():
            if place >= len(self.outputs) or self.outputs[place].shape != gradient.shape:
                raise ReplayError("the model's outputs have other shapes than they had in the run")
            if self.outputs[place].requires_grad:
                roots.append(self.outputs[place])
                with unobserved():
                    wide = gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                    gradients.append((wide / (loss_scale or 1)).to(roots[-1].dtype))

        def discard_gradient(weight: Tensor) -> None:
            if loss_scale and can_scan(weight.grad):
                with unobserved():
                    finite.append(weight.grad.isfinite().all())
            weight.grad = None

        weights = [x for x in self._stand_ins.values() if isinstance(x, nn.Parameter)]
        own = [x for x in (*weights, *self._inputs.values()) if x.requires_grad]
        for leaf in own:
            leaf.register_post_accumulate_grad_hook(discard_gradient)
        # A closure may lead to a real weight. But a reentrant checkpoint refuses `inputs`.
        others = {node.variable for node in self.nodes if hasattr(node, "variable")} - {*own}
        if roots and own:
            torch.autograd.backward(roots, gradients, inputs=own if others else None)
        return all(finite)

    def _same_memory(self, tensor: Tensor) -> Tensor:
        if has_values(tensor):
            self._shared.add(tensor.untyped_storage())
        return tensor.data  # It has a version counter of its own, and no hook or gradient.


def _leave_the_group(module: nn.Module) -> None:
    """Makes a synchronised norm use the statistics of this rank alone."""
    own, outsider = vars(module), dist.GroupMember.NON_GROUP_MEMBER
    choices = [name for name, value in own.items() if type(value) is GroupChoice]
    own |= dict.fromkeys(choices, GroupChoice(outsider) if choices else None)
    if "process_group" in own and (choices or isinstance(module, nn.SyncBatchNorm)):
        own["process_group"] = outsider
