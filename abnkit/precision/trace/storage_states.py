"""Keeps what the tracer knows of each storage, for as long as the storage lives."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from abnkit.precision.trace.candidates import Candidate, Mark, Marks
from abnkit.precision.trace.scans import Extent, extent_of, in_memory_order


@dataclass(slots=True)
class StorageState:
    extent: Extent | None = None  # This is the range of the whole storage, read as `dtype`.
    dtype: torch.dtype | None = None
    unset: bool = False  # It comes from torch.empty, and parts of it are not yet written.
    before_clamp: Extent | None = None  # If a clamp made it, this was the range of the input.
    float8_fault: Candidate | None = None  # This cast made it, and the values did not fit.
    norm: str | None = None  # If one of abnkit's kernels made it, that ran in this module.
    key: int = 0  # This identifies it among the unread results, and is negative in backward.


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

    def scan(self, tensor: Tensor) -> Extent:
        """Measures and remembers the range of a tensor that was just written."""
        state, extent = self.of(tensor), extent_of(tensor)
        state.extent = state.before_clamp = None
        if _is_whole(tensor):
            state.extent, state.dtype, state.unset = extent, tensor.dtype, False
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
            where = _part(flat, tensor) if flat is not None and _fits(flat, tensor) else None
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


def _fits(flat: Tensor, tensor: Tensor) -> bool:
    """Tells whether a mask still matches a storage, which may have been resized or retyped."""
    return len(flat) == _elements(tensor)


def _part(flat: Tensor, tensor: Tensor) -> Tensor:
    return flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _is_whole(tensor: Tensor) -> bool:
    return tensor.numel() == _elements(tensor) and in_memory_order(tensor).is_contiguous()
