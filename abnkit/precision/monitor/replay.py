"""Runs a recorded call again on the model itself, and leaves no trace on it."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit.precision._private import DispatchMode, is_sharded_unit, run_op, unobserved
from abnkit.precision.monitor.calls import ModelCall, outputs_in
from abnkit.precision.monitor.readings import totals_of
from abnkit.precision.stand_ins import RandomState, StandIns, snapshot, standing_in
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trace.signatures import Signature, signature_of, tensors_in
from abnkit.sync.groups import GroupChoice, default_group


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
        returned = run_op(op, args, kwargs, signature.calls_others)
        self.note(signature, args, kwargs, returned)
        return returned

    def note(self, signature: Signature, args: Any, kwargs: Any, returned: Any) -> None:
        """Lets a subclass measure the op."""

    def undo_writes(self) -> None:
        while self._overwritten:
            tensor, values = self._overwritten.pop()
            tensor.copy_(values)


class Rerun:
    """Runs a recorded call's forward and backward, inside `replaying`."""

    def __init__(self, call: ModelCall, weights: list[Tensor]) -> None:
        self._call, self._weights, self._inputs = call, weights, StandIns()
        # The model may write over its input, which a leaf does not allow.
        copies: dict[int, Tensor] = {}
        self._batch = snapshot(
            call.batch, lambda x: copies.setdefault(id(x), self._inputs.of(x).clone())
        )
        self.outputs: list[Tensor] = []
        self.nodes: list[Any] = []

    def forward(self) -> None:
        # An outer autocast block would hold the cached casts of each replay until it ends.
        call, (args, kwargs) = self._call, self._batch
        with (
            torch.set_grad_enabled(call.trains),
            torch.autocast(
                call.device.type, call.autocast, call.autocast is not None, cache_enabled=False
            ),
        ):
            self.outputs = outputs_in(call.module(*args, **kwargs))
        self.nodes = _nodes_behind(self.outputs)

    def backward(self, loss_scale: float = 1.0) -> list[Tensor]:
        """Starts from the recorded gradients over `loss_scale`, and totals each weight's."""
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
                    sums.extend(totals_of([weight.grad]))
            weight.grad = None

        own = [x for x in (*self._weights, *self._inputs.values()) if x.requires_grad]
        if not roots or not own:
            return []
        for weight in filter(lambda x: x.requires_grad, self._weights):
            weight.register_post_accumulate_grad_hook(use_up)
        # A closure may lead to a real weight. But a reentrant checkpoint refuses `inputs`.
        leaves = {id(node.variable) for node in self.nodes if hasattr(node, "variable")}
        torch.autograd.backward(roots, gradients, inputs=own if leaves - {*map(id, own)} else None)
        return sums


@contextmanager
def isolated(device: torch.device, random_state: RandomState) -> Iterator[None]:
    """Sets aside the caller's grad mode, autocast, compiler, warnings and random generators."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.compiler.set_stance("force_eager"),
        warnings.catch_warnings(action="ignore"),  # the run has given them
        random_state.applied(device),
    ):
        yield


@contextmanager
def replaying(call: ModelCall, guard: ReplayGuard | None = None) -> Iterator[Rerun]:
    """Puts the model in the call's state. Sync layers then use this rank's statistics."""
    guard, states = guard or ReplayGuard(), call.states
    if any(map(is_sharded_unit, states.attributes)):
        raise ReplayError("FSDP would have to gather the weights from the other ranks")

    def same_memory(tensor: Tensor) -> Tensor:
        if has_values(tensor):
            guard.shared.add(tensor.untyped_storage().data_ptr())
        return tensor.data  # it has a version counter of its own, and no hook or gradient

    with isolated(call.device, call.random_state), ExitStack() as stack:
        for generator, state in states.generators:
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        stand_ins = StandIns(same_memory)
        stand_ins.update(states.buffers_by_id())
        stack.enter_context(standing_in(states.attributes, stand_ins))
        for module in states.attributes:
            if default_group() is not None:
                _leave_the_group(module)
            if isinstance(module, nn.RNNBase) and call.device.type == "cuda":
                module.dropout = 0  # cuDNN draws it from a state that cannot be put back
        rerun = Rerun(call, [x for x in stand_ins.values() if isinstance(x, nn.Parameter)])
        stack.callback(guard.undo_writes)
        stack.enter_context(guard)
        yield rerun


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
