"""Follows each inf or NaN, to learn if it reaches the loss, an output, a statistic or a gradient.

A candidate is an op that made an inf or NaN, which may turn out to matter. Its marks say which
values of later tensors it has corrupted. The tracer is not told which tensor is the loss. So
outside the model, and in backward, a corrupted result is a fault until an op reads it.
"""

import math
import weakref
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

import torch
from torch import Tensor, nn

from abnkit.precision.trace.findings import Finding
from abnkit.precision.trace.op_call import STATISTICS, OpCall, Value
from abnkit.precision.trace.scans import Extent, can_scan, extent_of, has_values, in_memory_order

_MOST_UNREAD = 1000  # The limit is needed because a broken run repeats its faults in every step.
_numbers = count()


@dataclass(eq=False)
class Candidate:
    finding: Finding
    may_be_a_mask: bool = False
    is_internal: bool = False  # Inside abnkit's layers, the reference backend may compute 0 / 0.
    is_scaled: bool = False  # It overflowed in a gradient that a loss scaler has enlarged.
    number: int = field(default_factory=_numbers.__next__)
    matters: bool = False  # It reached the loss, an output, a statistic or a gradient.
    skips: bool = False  # It is scaled and stayed non-finite, so the scaler skips the step.
    applied: bool = False  # It reached a weight.

    @property
    def is_fault(self) -> bool:
        return self.applied or (self.matters and not self.skips)

    @property
    def settled(self) -> bool:
        """Whether its verdict is final, so that the tracer need not follow each of its values."""
        return self.applied or self.skips or (self.matters and not self.is_scaled)


class Mark(NamedTuple):
    """Says which of a tensor's values a candidate has made non-finite, or finite and wrong."""

    where: Tensor | None  # None means all of them.
    floor: float  # In float64, its infinities would have had at least this magnitude.


Marks = dict[Candidate, Mark]


@dataclass
class Candidates:
    """Keeps the first candidate of each op and source line, with its verdict."""

    unexplained: str | None = None  # This names the first op that read NaN from outside the trace.
    # These results count as faults until an op reads them, because any of them may be the loss.
    # For each candidate, the flag says whether its values are non-finite in that result.
    unread: dict[int, dict[Candidate, bool]] = field(default_factory=dict)
    _seen: dict[object, Finding] = field(default_factory=dict)
    _mattered: dict[object, Candidate] = field(default_factory=dict)

    def add(self, marks: Marks) -> Marks:
        for candidate in marks:
            if not candidate.is_internal:
                self._seen.setdefault(candidate.finding.site, candidate.finding)
        return marks

    def confirm(
        self, candidate: Candidate, non_finite: bool = True, in_weights: bool = False
    ) -> Candidate:
        """Records that the candidate's values have reached something that matters."""
        candidate.matters = True
        candidate.skips |= candidate.is_scaled and non_finite
        candidate.applied |= in_weights and (non_finite or not candidate.skips)
        key = candidate.finding.site, candidate.is_fault
        known = self._mattered.get(key)
        if known is None or known.is_fault != candidate.is_fault or candidate.number < known.number:
            self._mattered[key] = candidate
        return candidate

    def hold(self, key: int, candidates: dict[Candidate, bool]) -> None:
        self.unread[key] = candidates
        if len(self.unread) > _MOST_UNREAD:
            for candidate, non_finite in self.unread.pop(next(iter(self.unread))).items():
                self.confirm(candidate, non_finite)

    def verdicts(self) -> tuple[list[Finding], list[Finding], list[Finding]]:
        """Returns the faults, the overflows that only make a scaler skip, and the harmless rest."""
        held = [pair for candidates in self.unread.values() for pair in candidates.items()]
        mattered = {*self._mattered.values(), *(candidate for candidate, _ in held)}
        skips = {x for x in mattered if x.skips} | {x for x, bad in held if bad and x.is_scaled}
        skips = {candidate for candidate in skips if not candidate.applied}
        named = {candidate.finding.site for candidate in mattered}
        harmless = [finding for site, finding in self._seen.items() if site not in named]
        return _first_of_each_site(mattered - skips), _first_of_each_site(skips), harmless


def _first_of_each_site(candidates: Iterable[Candidate]) -> list[Finding]:
    first: dict[object, Finding] = {}
    for candidate in sorted(candidates, key=lambda candidate: candidate.number):
        first.setdefault(candidate.finding.site, candidate.finding)
    return list(first.values())


@dataclass(slots=True)
class StorageState:
    before_clamp: Extent | None = None  # If a clamp wrote the storage, this is its input's range.
    # This float8 cast wrote the storage, and the values did not fit.
    float8_fault: Candidate | None = None
    norm: str | None = None  # If an abnkit kernel wrote the storage, this names its module.
    key: int = 0  # This is the storage's key in `Candidates.unread`. It is negative in backward.


class StorageStates:
    def __init__(self) -> None:
        self._states = weakref.WeakKeyDictionary[torch.UntypedStorage, StorageState]()
        # Each `where` in these marks is flat, with a place for every element of the storage.
        self._marks = weakref.WeakKeyDictionary[torch.UntypedStorage, Marks]()

    @property
    def any_marked(self) -> bool:
        return bool(self._marks)

    def of(self, tensor: Tensor) -> StorageState:
        return self._states.setdefault(tensor.untyped_storage(), StorageState())

    def is_marked(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._marks

    def marks_on(self, tensor: Tensor) -> Marks:
        """Returns the marks that lie inside this view, in its shape."""
        marks = {}
        for candidate, (flat, floor) in self._marks.get(tensor.untyped_storage(), {}).items():
            # The storage may have been resized or retyped since, and then all of it counts.
            where = None if flat is None or len(flat) != _elements(tensor) else _part(flat, tensor)
            if where is None or where.any():
                marks[candidate] = Mark(where, floor)
        return marks

    def mark(self, tensor: Tensor, marks: Marks) -> None:
        """Sets the marks of a tensor that was just written, and not of the rest of its storage."""
        storage, whole = tensor.untyped_storage(), _is_whole(tensor)
        earlier, stored = self._marks.pop(storage, {}), {}
        earlier = {} if whole else earlier
        for candidate in earlier | marks:
            old, new = earlier.get(candidate), marks.get(candidate)
            floor = min(mark.floor for mark in (old, new) if mark)
            if candidate.settled or (whole and new and new.where is None):
                stored[candidate] = Mark(None, floor)
                continue
            if old and old.where is not None and len(old.where) == _elements(tensor):
                flat = old.where.clone()
            else:
                flat = tensor.new_full((_elements(tensor),), bool(old), dtype=torch.bool)
            _part(flat, tensor)[...] = bool(new) if not new or new.where is None else new.where
            if flat.any():
                stored[candidate] = Mark(flat, floor)
        if stored:
            self._marks[storage] = stored


def _elements(tensor: Tensor) -> int:
    return tensor.untyped_storage().nbytes() // tensor.element_size()


def _part(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_whole(tensor: Tensor) -> bool:
    return tensor.numel() == _elements(tensor) and in_memory_order(tensor).is_contiguous()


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
        """Records that the candidates which have corrupted the tensor matter.

        With `spares_masks`, it skips those that may be masks of -inf, and returns their marks.
        """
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
