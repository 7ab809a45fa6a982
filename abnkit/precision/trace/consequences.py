"""Reports the ops whose inf or NaN reaches the loss, an output, a statistic or a gradient.

The tracer is not told which tensor is the loss. So outside the model, and in backward, a corrupted
result counts until another op reads it, and that op's results take its place.
"""

import math
from collections.abc import Iterable
from itertools import chain, count

from torch import Tensor, nn

from abnkit.precision.trace.candidates import Candidate, Candidates, Mark, Marks
from abnkit.precision.trace.op_call import OpCall
from abnkit.precision.trace.scans import can_scan, extent_of, has_values
from abnkit.precision.trace.signatures import STATISTICS, Value
from abnkit.precision.trace.storage_states import StorageStates


class Consequences:
    def __init__(self, model: nn.Module, states: StorageStates, candidates: Candidates) -> None:
        self._model, self._states, self._candidates = model, states, candidates
        self._keys = count(1)
        # These corrupted results were made inside the running model, and no op has used them yet.
        self._unused: dict[int, list[Candidate]] = {}

    def note_read(self, call: OpCall, results: list[Value]) -> None:
        """Notes that the op has used its inputs, unless it is part of a test like `isfinite`."""
        if call.signature.family == "abs" or not any(can_scan(x) for _, _, x in results):
            return
        for value in call.inputs(has_values):
            key = self._states.of(value.tensor).key
            if (key < 0) == (call.location.phase == "backward"):
                self._candidates.unread.pop(key, None)
            self._unused.pop(key, None)

    def note_result(self, call: OpCall, result: Value) -> None:
        location, state = call.location, self._states.of(result.tensor)
        marks = self._states.marks_on(result.tensor)
        if location.phase == "optimizer" or result.name in STATISTICS:
            self.confirm(result.tensor, in_weights=isinstance(result.tensor, nn.Parameter))
        elif call.signature.family == "abs" and (key := self._states.of(call.args[0]).key):
            state.key = key
        elif location.recomputing or (location.in_abnkit and all(x.is_internal for x in marks)):
            return
        elif location.phase == "forward" and location.module is not None:
            state.key = next(self._keys)
            self._unused[state.key] = list(marks)
        else:
            self._hold(result.tensor, marks, -1 if location.phase == "backward" else 1)

    def note_outputs(self, outputs: Iterable[Tensor]) -> None:
        for tensor in filter(has_values, outputs):
            # Logits that are masked with -inf do no harm if the loss can take them.
            if masks := self.confirm(tensor, spares_masks=True):
                self._hold(tensor, masks, 1)
            is_unmarked = self._unused and can_scan(tensor) and not self._states.marks_on(tensor)
            if is_unmarked and not extent_of(tensor).high < math.inf:
                self.confirm_unused()  # The values went through NumPy or an extension.
        self._unused.clear()
        self.note_state()

    def count_only(self, results: list[Tensor]) -> None:
        """Confirms the faults that reach these results, and drops those that only reach others."""
        self._candidates.unread.clear()
        for tensor in results:
            self.confirm(tensor)

    def confirm_unused(self) -> None:
        """Counts the values that no op has used yet, as when an error has ended the block."""
        for candidate in chain(*self._unused.values()):
            if not candidate.is_internal:
                self._candidates.confirm(candidate)

    def note_state(self) -> None:
        if self._states.any_marked:
            for parameter in filter(has_values, self._model.parameters()):
                self.confirm(parameter, in_weights=True)
            for buffer in filter(has_values, self._model.buffers()):
                self.confirm(buffer, spares_masks=True)

    def confirm(
        self, tensor: Tensor, in_weights: bool = False, spares_masks: bool = False
    ) -> Marks:
        """Confirms the candidates that have corrupted the tensor. Returns the masks it spared."""
        masks = {}
        for candidate, mark in self._states.marks_on(tensor).items():
            values = _corrupted(mark, tensor)
            if spares_masks and candidate.may_be_a_mask and (values == -math.inf).all():
                masks[candidate] = mark
            else:
                self._candidates.confirm(candidate, not values.isfinite().all(), in_weights)
        return masks

    def _hold(self, tensor: Tensor, marks: Marks, sign: int) -> None:
        key = self._states.of(tensor).key = sign * next(self._keys)
        flags = {x: not _corrupted(mark, tensor).isfinite().all() for x, mark in marks.items()}
        self._candidates.hold(key, flags)


def _corrupted(mark: Mark, tensor: Tensor) -> Tensor:
    values = tensor.detach()
    return values if mark.where is None else values[mark.where]
