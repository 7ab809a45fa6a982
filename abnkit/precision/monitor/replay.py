"""Runs a recorded call again on the model itself, and leaves no trace on it."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit.precision._private import (
    DispatchMode,
    callers_autocast,
    is_sharded_unit,
    tensor_tables,
    unobserved,
)
from abnkit.precision.monitor.calls import ModelCall, ModuleStates, outputs_in, own_copies
from abnkit.precision.random_state import keeping_random_state
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trace.signatures import Signature, signature_of, tensors_in
from abnkit.precision.trees import map_tensors, tensors_of
from abnkit.sync.groups import GroupChoice, default_group

_CONTAINERS = (dict, list, set)


class ReplayError(RuntimeError):
    """The model does something that a replay must not."""


class ReplayGuard(DispatchMode):
    """Refuses collectives, and notes what to put back of the tensors that the replay shares."""

    def __init__(self) -> None:
        super().__init__()
        self.shared: set[int] = set()  # addresses of storages
        self._overwritten: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(op), kwargs or {}
        if signature is None:
            return op(*args, **kwargs)
        if signature.is_collective:
            raise ReplayError(f"the model calls {signature.name}, and a replay runs on one rank")
        if any(hasattr(kind, "redistribute") for kind in types):
            raise ReplayError("a DTensor may need the other ranks, and a replay runs on one")
        if signature.written and not signature.is_view:
            for _, _, tensor in tensors_in(signature.written, args, kwargs, has_values):
                if tensor.untyped_storage().data_ptr() in self.shared:
                    self._overwritten.append((tensor.data, tensor.clone()))
        if signature.calls_others:
            with callers_autocast(op):
                returned = op(*args, **kwargs)
        else:
            returned = op(*args, **kwargs)
        self.note(signature, args, kwargs, returned)
        return returned

    def note(self, signature: Signature, args: Any, kwargs: Any, returned: Any) -> None:
        """For a subclass that measures."""

    def undo_writes(self) -> None:
        while self._overwritten:
            tensor, values = self._overwritten.pop()
            tensor.copy_(values)


class Rerun:
    """A call's two passes, inside `replaying`."""

    def __init__(self, call: ModelCall, weights: list[Tensor]) -> None:
        self._call, self._weights = call, weights
        self._batch = own_copies(call.batch)
        self.outputs: list[Tensor] = []
        self.nodes: list[Any] = []

    def forward(self) -> None:
        call = self._call
        with unobserved():  # the model may write over its input, which a leaf does not allow
            copies = {id(x): x.clone() for x in tensors_of(self._batch) if x.requires_grad}
        args, kwargs = map_tensors(self._batch, lambda x: copies.get(id(x), x))
        with torch.autocast(call.device.type, call.autocast, call.autocast is not None):
            self.outputs = outputs_in(call.module(*args, **kwargs))
        self.nodes = _nodes_behind(self.outputs)

    def backward(self, loss_scale: float = 1.0) -> list[Tensor]:
        """From the recorded gradients over `loss_scale`. Returns the sum of each weight's."""
        roots, gradients, sums = [], [], []
        for place, gradient in self._call.gradients.items():
            if place >= len(self.outputs) or self.outputs[place].shape != gradient.shape:
                raise ReplayError("the model's outputs are not of the shapes that it gave before")
            if self.outputs[place].requires_grad:
                roots.append(self.outputs[place])
                with unobserved():
                    gradients.append(
                        gradient.to(torch.promote_types(gradient.dtype, torch.float32))
                    )
                    gradients[-1] = (gradients[-1] / loss_scale).to(roots[-1].dtype)

        def use_up(weight: Tensor) -> None:
            with unobserved():
                if can_scan(weight.grad):
                    sums.append(wide_sum(weight.grad))
            weight.grad = None

        own = [x for x in (*self._weights, *tensors_of(self._batch)) if x.requires_grad]
        if not roots or not own:
            return []
        for weight in filter(lambda x: x.requires_grad, self._weights):
            weight.register_post_accumulate_grad_hook(use_up)
        # A closure may lead to a real weight. But a reentrant checkpoint refuses `inputs`.
        leaves = {id(node.variable) for node in self.nodes if hasattr(node, "variable")}
        torch.autograd.backward(roots, gradients, inputs=own if leaves - {*map(id, own)} else None)
        return sums


def wide_sum(tensor: Tensor) -> Tensor:
    """Finite if all its values are, short of float32's own limit."""
    real = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    return real.sum(dtype=torch.promote_types(real.dtype, torch.float32))


@contextmanager
def replaying(call: ModelCall, guard: ReplayGuard | None = None) -> Iterator[Rerun]:
    """Compiled code runs eagerly, and sync layers use this rank's statistics."""
    guard = guard or ReplayGuard()
    if any(map(is_sharded_unit, call.states.attributes)):
        raise ReplayError("FSDP would have to gather the weights from the other ranks")
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(call.device.type, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        stack.enter_context(warnings.catch_warnings(action="ignore"))  # the run has given them
        stack.enter_context(keeping_random_state(call.device))
        for generator, state in call.states.generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        call.random_state.restore(call.device)
        rerun = Rerun(call, stack.enter_context(_as_recorded(call.states, guard.shared)))
        stack.callback(guard.undo_writes)
        stack.enter_context(guard)
        yield rerun


@contextmanager
def _as_recorded(states: ModuleStates, shared: set[int]) -> Iterator[list[Tensor]]:
    """The weights that it yields are new leaves over the same memory, with no hook or gradient."""
    stand_ins = states.copies.by_id()
    weights: list[Tensor] = []

    def stand_in(value: Any) -> Any:
        if not isinstance(value, Tensor) or nn.parameter.is_lazy(value):
            return value
        if id(value) not in stand_ins:
            new = value.data  # with a version counter of its own
            if isinstance(value, nn.Parameter):
                weights.append(new := nn.Parameter(new, value.requires_grad))
            if has_values(new):
                shared.add(new.untyped_storage().data_ptr())
            stand_ins[id(value)] = new
        return stand_ins[id(value)]

    present = {module: vars(module).copy() for module in states.attributes}
    try:
        for module, attributes in states.attributes.items():
            own = vars(module)
            own.clear()
            own.update(attributes)
            for name, value in attributes.items():
                if isinstance(value, _CONTAINERS):
                    own[name] = value.copy() if type(value) in _CONTAINERS else copy.copy(value)
                elif isinstance(value, Tensor):
                    own[name] = stand_in(value)
            parameters, buffers = tensor_tables(module)
            buffers.update(states.buffers.get(module, {}))
            for table in (parameters, buffers):
                table.update({name: stand_in(value) for name, value in table.items()})
            if default_group() is not None:
                _leave_the_group(module)
        yield weights
    finally:
        for module, attributes in present.items():
            vars(module).clear()
            vars(module).update(attributes)


def _leave_the_group(module: nn.Module) -> None:
    own, outsider = vars(module), dist.GroupMember.NON_GROUP_MEMBER
    choices = [name for name, value in own.items() if type(value) is GroupChoice]
    own |= dict.fromkeys(choices, GroupChoice(outsider) if choices else None)
    if "process_group" in own and (choices or isinstance(module, nn.SyncBatchNorm)):
        own["process_group"] = outsider


def _nodes_behind(outputs: list[Tensor]) -> list[Any]:
    nodes: list[Any] = [*{output.grad_fn for output in outputs} - {None}]
    seen = {None, *nodes}
    for node in nodes:  # it grows
        for earlier, _ in node.next_functions:
            if earlier not in seen:
                seen.add(earlier)
                nodes.append(earlier)
    return nodes
