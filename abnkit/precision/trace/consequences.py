"""Reports the ops whose inf or NaN reaches the loss, an output, a statistic or a gradient.

The tracer is not told which tensor is the loss. So outside the model, and in backward, a corrupted
result counts until another op reads it, and that op's results take its place.
"""

import math
from collections.abc import Iterable
from itertools import count

from torch import Tensor, nn

from abnkit.precision.trace.candidates import Candidate, Candidates
from abnkit.precision.trace.op_call import OpCall
from abnkit.precision.trace.scans import can_scan, extent_of, has_values
from abnkit.precision.trace.signatures import STATISTICS, Value, tensors_in
from abnkit.precision.trace.storage_states import Mark, Marks, StorageStates


class Consequences:
    def __init__(self, model: nn.Module, states: StorageStates, candidates: Candidates) -> None:
        self._model, self._states, self._candidates = model, states, candidates
        self._numbers = count(1)
        self._unread: dict[int, list[Candidate]] = {}  # inside the model, during this call

    def note_read(self, call: OpCall, results: list[Value]) -> None:
        """Notes that the op has used its inputs, unless it is part of a test like `isfinite`."""
        if call.signature.family == "abs" or not any(can_scan(x) for _, _, x in results):
            return
        for value in tensors_in(call.signature.read, call.args, call.kwargs, has_values):
            end = self._states.of(value.tensor).end
            if (end < 0) == (call.location.phase == "backward"):
                self._candidates.release(end)
            self._unread.pop(end, None)

    def note_result(self, call: OpCall, result: Value) -> None:
        location, state = call.location, self._states.of(result.tensor)
        marks = self._states.marks_on(result.tensor)
        if location.phase == "optimizer" or result.name in STATISTICS:
            self.confirm(result.tensor, in_weights=isinstance(result.tensor, nn.Parameter))
        elif call.signature.family == "abs" and (end := self._states.of(call.args[0]).end):
            state.end = end
        elif all(candidate.is_internal for candidate in marks) and location.in_abnkit:
            return
        elif location.phase == "forward" and (location.module is not None or location.recomputing):
            if not location.recomputing:
                state.end = next(self._numbers)
                self._unread[state.end] = list(marks)
        else:
            self._hold(result.tensor, marks, -1 if location.phase == "backward" else 1)

    def note_outputs(self, outputs: Iterable[Tensor]) -> None:
        unread = self._unread
        for tensor in filter(has_values, outputs):
            marks = self._states.marks_on(tensor)
            # Logits that are masked with -inf do no harm if the loss takes them.
            masks = {s: mark for s, mark in marks.items() if _is_a_mask(s, mark, tensor)}
            self._confirm(tensor, {s: mark for s, mark in marks.items() if s not in masks})
            if masks:
                self._hold(tensor, masks, 1)
            if unread and not marks and can_scan(tensor) and not extent_of(tensor).high < math.inf:
                self._confirm_unread()  # they went through NumPy or an extension
        self._unread.clear()
        self.note_state()

    def count_only(self, results: list[Tensor]) -> None:
        """Confirms the faults that reach these results, and drops those that only reach others."""
        self._candidates.release_all()
        for tensor in results:
            self.confirm(tensor)

    def note_interruption(self) -> None:
        """Counts the values that were still unused when an error ended the block."""
        self._confirm_unread()

    def _confirm_unread(self) -> None:
        for candidates in self._unread.values():
            for candidate in candidates:
                if not candidate.is_internal:
                    self._candidates.confirm(candidate)

    def note_state(self) -> None:
        if not self._states.any_marked:
            return
        for parameter in filter(has_values, self._model.parameters()):
            self.confirm(parameter, in_weights=True)
        for buffer in filter(has_values, self._model.buffers()):
            marks = self._states.marks_on(buffer)
            self._confirm(buffer, {s: m for s, m in marks.items() if not _is_a_mask(s, m, buffer)})

    def confirm(self, tensor: Tensor, in_weights: bool = False) -> None:
        self._confirm(tensor, self._states.marks_on(tensor), in_weights)

    def _confirm(self, tensor: Tensor, marks: Marks, in_weights: bool = False) -> None:
        for candidate, mark in marks.items():
            self._candidates.confirm(candidate, _is_non_finite(mark, tensor), in_weights)

    def _hold(self, tensor: Tensor, marks: Marks, sign: int) -> None:
        end = self._states.of(tensor).end = sign * next(self._numbers)
        self._candidates.hold(end, {s: _is_non_finite(mark, tensor) for s, mark in marks.items()})


def _corrupted(mark: Mark, tensor: Tensor) -> Tensor:
    values = tensor.detach()
    return values if mark.where is None else values[mark.where]


def _is_non_finite(mark: Mark, tensor: Tensor) -> bool:
    return not _corrupted(mark, tensor).isfinite().all()


def _is_a_mask(candidate: Candidate, mark: Mark, tensor: Tensor) -> bool:
    return candidate.may_be_a_mask and bool((_corrupted(mark, tensor) == -math.inf).all())
