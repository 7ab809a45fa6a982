"""What the tracer knows of each storage. An entry goes when its storage does."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from abnkit.precision.trace.scans import Extent, extent_of, in_memory_order
from abnkit.precision.trace.suspects import Suspect


@dataclass(slots=True)
class Entry:
    extent: Extent | None = None  # of the whole storage, read as `dtype`
    dtype: torch.dtype | None = None
    unset: bool = False  # from torch.empty, and not yet written throughout
    suspects: frozenset[Suspect] = frozenset()  # the ops that its non-finite values came from


class Ledger:
    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[torch.UntypedStorage, Entry]
        self._entries = weakref.WeakKeyDictionary()

    def entry(self, tensor: Tensor) -> Entry:
        storage = tensor.untyped_storage()
        entry = self._entries.get(storage)
        if entry is None:
            entry = self._entries[storage] = Entry()
        return entry

    def scan(self, tensor: Tensor) -> Extent:
        """The extent of a tensor that was just written."""
        entry, extent = self.entry(tensor), extent_of(tensor)
        if _is_whole(tensor):
            entry.extent, entry.dtype, entry.unset = extent, tensor.dtype, False
            if extent.finite:
                entry.suspects = frozenset()
        else:
            entry.extent = None
        return extent

    def recall(self, tensor: Tensor) -> Extent:
        """Its extent, without a second pass if the op that wrote it was seen."""
        entry = self.entry(tensor)
        if entry.extent is not None and entry.dtype is tensor.dtype and _is_whole(tensor):
            return entry.extent
        return extent_of(tensor)


def _is_whole(tensor: Tensor) -> bool:
    return (
        tensor.nbytes == tensor.untyped_storage().nbytes()
        and in_memory_order(tensor).is_contiguous()
    )
