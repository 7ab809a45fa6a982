"""Keeps what the tracer knows of each storage, for as long as the storage lives."""

import weakref
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from abnkit.precision.trace.candidates import Candidate
from abnkit.precision.trace.scans import Extent, extent_of, in_memory_order


class Mark(NamedTuple):
    """The values that a candidate has made non-finite, or finite and wrong."""

    where: Tensor | None  # None for all
    floor: float  # the least magnitude that its infinities would have had in float64


Marks = dict[Candidate, Mark]


@dataclass(slots=True)
class StorageState:
    extent: Extent | None = None  # of the whole storage, read as `dtype`
    dtype: torch.dtype | None = None
    unset: bool = False  # from torch.empty, and not yet written throughout
    before_clamp: Extent | None = None  # of the input, if a clamp made it
    float8_fault: Candidate | None = None  # the cast that made it, if the values did not fit
    end: int = 0  # its key among the results that nothing has read; negative in backward


class StorageStates:
    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[torch.UntypedStorage, StorageState]
        self._states = weakref.WeakKeyDictionary()
        # Each `where` is flat, with a place for every element of the storage.
        self._marks: weakref.WeakKeyDictionary[torch.UntypedStorage, Marks]
        self._marks = weakref.WeakKeyDictionary()

    @property
    def any_marked(self) -> bool:
        return bool(self._marks)

    def of(self, tensor: Tensor) -> StorageState:
        storage = tensor.untyped_storage()
        state = self._states.get(storage)
        if state is None:
            state = self._states[storage] = StorageState()
        return state

    def scan(self, tensor: Tensor) -> Extent:
        """Measures and remembers the range of a tensor that was just written."""
        state, extent = self.of(tensor), extent_of(tensor)
        state.before_clamp = None
        if _is_whole(tensor):
            state.extent, state.dtype, state.unset = extent, tensor.dtype, False
        else:
            state.extent = None
        return extent

    def recall(self, tensor: Tensor) -> Extent:
        """Returns the tensor's range, without a second pass if the op that wrote it was seen."""
        state = self.of(tensor)
        if state.extent is not None and state.dtype is tensor.dtype and _is_whole(tensor):
            return state.extent
        return extent_of(tensor)

    def is_marked(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._marks

    def marks_on(self, tensor: Tensor) -> Marks:
        """Returns the marks that lie inside this view, in its shape."""
        marks = {}
        for candidate, (flat, floor) in self._marks.get(tensor.untyped_storage(), {}).items():
            where = _part(flat, tensor) if _fits(flat, tensor) else None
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
            if old and old.where is not None and _fits(old.where, tensor):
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


def _fits(flat: Tensor | None, tensor: Tensor) -> bool:
    """Tells whether a mask still matches a storage, which may have been resized or retyped."""
    return flat is not None and len(flat) == _elements(tensor)


def _part(flat: Tensor | None, tensor: Tensor) -> Tensor:
    assert flat is not None
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_whole(tensor: Tensor) -> bool:
    return (
        tensor.nbytes == tensor.untyped_storage().nbytes()
        and in_memory_order(tensor).is_contiguous()
    )
