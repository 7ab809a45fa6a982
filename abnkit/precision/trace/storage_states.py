"""What the tracer knows of each storage. A state goes when its storage does."""

import weakref
from dataclasses import dataclass

import torch
from torch import Tensor

from abnkit.precision.trace.scans import Extent, extent_of, in_memory_order
from abnkit.precision.trace.suspects import Suspect


@dataclass(slots=True)
class StorageState:
    extent: Extent | None = None  # of the whole storage, read as `dtype`
    dtype: torch.dtype | None = None
    unset: bool = False  # from torch.empty, and not yet written throughout
    suspects: frozenset[Suspect] = frozenset()  # the ops that its non-finite values came from


class StorageStates:
    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[torch.UntypedStorage, StorageState]
        self._states = weakref.WeakKeyDictionary()

    def of(self, tensor: Tensor) -> StorageState:
        storage = tensor.untyped_storage()
        state = self._states.get(storage)
        if state is None:
            state = self._states[storage] = StorageState()
        return state

    def scan(self, tensor: Tensor) -> Extent:
        """The extent of a tensor that was just written."""
        state, extent = self.of(tensor), extent_of(tensor)
        if _is_whole(tensor):
            state.extent, state.dtype, state.unset = extent, tensor.dtype, False
            if extent.finite:
                state.suspects = frozenset()
        else:
            state.extent = None
        return extent

    def recall(self, tensor: Tensor) -> Extent:
        """Its extent, without a second pass if the op that wrote it was seen."""
        state = self.of(tensor)
        if state.extent is not None and state.dtype is tensor.dtype and _is_whole(tensor):
            return state.extent
        return extent_of(tensor)


def _is_whole(tensor: Tensor) -> bool:
    return (
        tensor.nbytes == tensor.untyped_storage().nbytes()
        and in_memory_order(tensor).is_contiguous()
    )
