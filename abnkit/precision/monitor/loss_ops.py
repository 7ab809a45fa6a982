"""Records the ops that run outside the model's calls, so that the tracer can run them again.

These are the loss, and any code between the model's parts. They are recorded before anything is
known to be wrong, because a bad batch may never come again. Only their outside inputs are kept.
"""

import sys
import weakref
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.precision._private import BackgroundMode, run_op, tree_map
from abnkit.precision.monitor.readings import Reading
from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.op_call import Signature, signature_of, tensors_in
from abnkit.precision.trace.op_location import Source, caller_of
from abnkit.precision.trace.scans import can_scan, has_values
from abnkit.precision.trace.tracing import tracing
from abnkit.precision.trees import tensors_of

_MOST_OPS = 4096
_LARGEST_TOTAL = 1024  # A float16 result of up to this size, such as a sum, is always checked.


@dataclass(frozen=True, slots=True)
class _Slot:
    """Stands for a tensor in the recorded ops, without keeping it alive."""

    number: int
    requires_grad: bool = field(default=True, compare=False)


class LossOps(BackgroundMode):
    """Records one step's ops. It is off in the model's forward and in backward."""

    def __init__(self, trains: bool, traced_lines: set[object]) -> None:
        super().__init__()
        self.trains, self.reading, self._traced_lines = trains, Reading(), traced_lines
        # Anything may run after backward or validation, so only uses of the outputs count there.
        self.is_selective = not trains
        self.ops: list[Any] = []
        self.losses: list[tuple[Source | None, Tensor]] = []
        self.totals: list[tuple[Source | None, Tensor]] = []
        # A tensor is known by its memory, since `detach` and subclasses give it other objects.
        self._slots, self._numbers = weakref.WeakKeyDictionary[Any, dict[Any, _Slot]](), count()
        self._given: dict[_Slot, Tensor] = {}  # No recorded op made these.
        self._ends: dict[_Slot, float] = {}  # Backward starts from these, with these gradients.
        self._unscaled: dict[_Slot, Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signature, kwargs = signature_of(op), kwargs or {}
        # A subclass with its own dispatch, such as DTensor, may need the other ranks.
        if types or len(self.ops) >= _MOST_OPS or not self._is_wanted(signature, args):
            return run_op(op, args, kwargs, signature.calls_others)
        source, in_scaler = caller_of(sys._getframe(1))
        if in_scaler:  # The replay runs without the loss scale.
            result = op(*args, **kwargs)
            if signature.family == "mul" and args[0].requires_grad:
                self._unscaled[self._remember(result, self._slot_of(args[0]))] = args[0].detach()
            return result
        inputs = self._slot_of(args), {key: self._slot_of(x) for key, x in kwargs.items()}
        for _, _, written in tensors_in(signature.written, args, kwargs, has_values):
            for slot, given in self._given.items():
                if has_values(given) and given.untyped_storage() is written.untyped_storage():
                    self._given[slot] = given.clone()
        result = run_op(op, args, kwargs, signature.calls_others)
        results = tensors_of(result)
        slots = [self._remember(tensor) for tensor in results]
        self.ops.append((op, *inputs, slots, source, torch.is_grad_enabled()))
        if results and self._is_total(signature, results[0]) and source not in self._traced_lines:
            self.totals.append((source, total := results[0].detach().clone()))
            self.reading.waiting.append(total)
        return result

    def note_outputs(self, outputs: list[Tensor]) -> None:
        """Notes the outputs of a validation call, from which its loss will be computed."""
        self._given |= {self._remember(output): output.detach() for output in outputs}

    def note_model_inputs(self, tensors: list[Tensor]) -> None:
        """Notes the recorded tensors that the model reads, so that a replay checks their ops.

        Backward starts from them with a gradient of 0, which an infinite derivative turns into NaN.
        """
        self._ends |= {slot: 0.0 for x in tensors if (slot := self._known(x)) and can_scan(x)}

    def note_losses(self, tensors: Any, source: Source | None) -> None:
        for tensor in filter(can_scan, tensors):
            if slot := self._known(tensor):
                self._ends[slot] = float(tensor.numel() == 1)
                tensor = self._unscaled.get(slot, tensor)
            # A float16 loss of shape (1,) may have overflowed in an unrecorded scaling.
            if (tensor.numel() == 1 if slot else not tensor.dim()) and not tensor.is_complex():
                self.losses.append((source, loss := tensor.detach()))
                self.reading.waiting.append(loss)

    def findings(self, model: nn.Module) -> list[Finding]:
        """Traces the ops, forward and backward, on copies of their inputs.

        Validation has no backward to say what the loss is. There, it is any single number that is
        a differentiable function of the outputs and is not used further. An accuracy is not.
        """
        values = {}
        for slot, given in self._given.items():  # An op may overwrite its input, but not a leaf.
            leaf = given.as_subclass(Tensor).clone()
            values[slot] = leaf.requires_grad_(slot.requires_grad and can_scan(leaf)).clone()

        def filled(value: Any) -> Any:
            if isinstance(value, _Slot):
                return values[value] if value.requires_grad else values[value].detach()
            return value.clone_state() if isinstance(value, torch.Generator) else value

        ends = list(self._ends)
        with tracing(model) as tracer:
            for op, args, kwargs, slots, tracer.locator.recorded_line, grad_enabled in self.ops:
                with torch.set_grad_enabled(grad_enabled or not self.trains):
                    results = tensors_of(op(*tree_map(filled, args), **tree_map(filled, kwargs)))
                values |= zip(slots, results, strict=True)
                if not self.trains and results and results[0].requires_grad:
                    ends = [slot for slot in ends if slot in self._ends or slot not in args]
                    ends += slots[:1] if results[0].numel() == 1 else []
            tracer.locator.recorded_line = None
            if ends or not self.trains:  # A metric that is only logged may well be 0 / 0.
                tracer.consequences.count_only([values[slot] for slot in ends])
            if self.trains and (roots := [slot for slot in ends if values[slot].requires_grad]):
                seeds = [torch.full_like(values[slot], self._ends[slot]) for slot in roots]
                torch.autograd.backward([values[slot] for slot in roots], seeds)
        return tracer.report.findings

    def _is_wanted(self, signature: Signature, args: Any) -> bool:
        if signature.is_opaque or signature.name.startswith(("profiler", "aten.detach")):
            return False
        if not torch.is_grad_enabled() and (signature.written or self.is_selective):
            # A write to an unrecorded tensor, such as an average of the weights, is not the loss.
            return any(map(self._known, tensors_of(args[:1] if signature.written else args)))
        return not self.is_selective or any(
            self._known(x) or (self.trains and x.requires_grad) for x in tensors_of(args)
        )

    def _is_total(self, signature: Signature, result: Tensor) -> bool:
        """Tells whether to check this result. In validation, any single number may be the loss."""
        most = _LARGEST_TOTAL if result.dtype == torch.float16 else int(not self.trains)
        is_new = not (signature.is_view or signature.allocates)
        return is_new and result.is_floating_point() and can_scan(result) and result.numel() <= most

    def _known(self, x: Tensor) -> _Slot | None:
        return self._slots.get(x.untyped_storage(), {}).get(_layout(x)) if has_values(x) else None

    def _remember(self, tensor: Tensor, slot: _Slot | None = None) -> _Slot:
        slot = slot or _Slot(next(self._numbers))
        if has_values(tensor):
            self._slots.setdefault(tensor.untyped_storage(), {})[_layout(tensor)] = slot
        return slot

    def _slot_of(self, value: Any) -> Any:
        """Replaces each tensor with its slot, and keeps the value of one that is new."""
        if type(value) in (tuple, list):
            return [*map(self._slot_of, value)]
        if not isinstance(value, Tensor):
            return value
        if (slot := self._known(value)) is None:
            slot = self._remember(value, _Slot(next(self._numbers), self.trains))
            self._given[slot] = value.detach()
        return _Slot(slot.number, value.requires_grad or not self.trains)


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
