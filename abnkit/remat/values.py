"""The values of a recorded forward pass, and what their replays read.

A replay reads only what it owns or can vouch for: other values, copies, and large parameters
whose checksums show that they have not changed.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from abnkit._torch_private import Hooks, version
from abnkit.remat import _private as private
from abnkit.remat.recipes import Handed

Place = tuple[torch.dtype, int, Sequence[int], Sequence[int]]  # dtype, offset, shape and strides

_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def place_of(tensor: Tensor) -> Place:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()  # type: ignore[return-value]


def tensor_at(storage: UntypedStorage, place: Place) -> Tensor:
    """With no history, and a version counter of its own."""
    return torch.empty(0, dtype=place[0], device=storage.device).set_(storage, *place[1:])


def checksum(storage: UntypedStorage) -> Tensor:
    word = _WORDS[math.gcd(storage.nbytes(), 8)]
    words = tensor_at(storage, (word, 0, (storage.nbytes() // word.itemsize,), (1,)))
    # A sum that wraps is blind to an even number of changed signs.
    return torch.stack([words.sum(dtype=word), words.amax()])


class TapeValue:
    """One version of one storage. It is held, or can be replayed, or both."""

    __slots__ = ("__weakref__", "handed", "index", "place", "replay", "tensor")

    def __init__(self, index: int, place: Place, replay: "Replay | None") -> None:
        self.index, self.place, self.replay = index, place, replay
        self.tensor: Tensor | None = None  # at `place`
        self.handed: Handed | None = None

    def is_held(self) -> bool:
        return self.tensor is not None or self.handed is not None

    def drop(self) -> None:
        self.tensor = self.handed = None

    def copy(self, storage: UntypedStorage) -> None:
        self.tensor = tensor_at(storage.clone(), self.place)

    def hand_to(self, hooks: Hooks) -> None:
        """Leaves it with enclosing saved-tensor hooks, which may count it or offload it."""
        assert self.tensor is not None
        storage, dtype = self.tensor.untyped_storage(), self.place[0]
        flat = tensor_at(storage, (dtype, 0, (storage.nbytes() // dtype.itemsize,), (1,)))
        self.tensor, self.handed = None, Handed(flat, hooks)

    def at(self, place: Place) -> Tensor:
        if self.tensor is not None:
            if place == self.place:
                return self.tensor
            return tensor_at(self.tensor.untyped_storage(), place)
        assert self.handed is not None
        flat = self.handed.get()
        flat = flat.clone() if flat.storage_offset() or not flat.is_contiguous() else flat
        return tensor_at(flat.untyped_storage(), place)


class ValueView:
    """A view of a value."""

    __slots__ = ("place", "value")

    def __init__(self, value: TapeValue, place: Place) -> None:
        self.value, self.place = value, place

    def get(self) -> Tensor:
        value = self.value
        return (
            value.tensor
            if value.tensor is not None and self.place == value.place
            else value.at(self.place)
        )


class Copy:
    """A tensor from outside the recording, as it was."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    def get(self) -> Tensor:
        return self.tensor


def span_of(tensor: Tensor) -> int:
    """The number of elements from its first to its last."""
    if tensor.is_contiguous() or not tensor.numel():
        return tensor.numel()
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def copy_of(tensor: Tensor) -> Tensor:
    """With the same strides, by which an op chooses its algorithm and its result's layout."""
    if (span := span_of(tensor)) == tensor.numel():
        copy = tensor.clone()
        if copy.stride() == tensor.stride():
            return copy
    return tensor.as_strided((span,), (1,)).clone().as_strided(tensor.shape, tensor.stride())


class Loan:
    """A parameter that is too large to copy in every step."""

    __slots__ = ("__weakref__", "_checksum", "_parameter", "_tensor", "_version")

    def __init__(self, tensor: Tensor, storage: UntypedStorage) -> None:
        self._tensor = tensor_at(storage, place_of(tensor))  # `.data` may be swapped
        self._parameter: Tensor | None = tensor
        self._checksum: Tensor | None = None

    def take_copy(self) -> None:
        """Forward is about to write to it."""
        if self._parameter is not None:
            self._tensor, self._parameter = copy_of(self._tensor), None

    def seal(self) -> None:
        """Forward has ended, so writes go unseen from now on."""
        if self._parameter is not None:
            self._version = version(self._parameter)
            self._checksum = checksum(self._tensor.untyped_storage())

    def get(self) -> Tensor:
        if self._checksum is not None and self._parameter is not None:
            storage = self._tensor.untyped_storage()
            message = (
                f"A parameter of shape {tuple(self._tensor.shape)} has been modified by an inplace "
                "operation, or freed, since forward. Under abnkit.convert(budget=...) backward "
                "runs its layer again. Step the optimizer after backward, or name that layer in "
                "exclude="
            )
            if version(self._parameter) != self._version or not storage.nbytes():
                raise RuntimeError(message)
            private.assert_on_device((checksum(storage) == self._checksum).all(), message)
        return self._tensor


_ARGUMENTS = (ValueView, Copy, Loan)


class TensorList(list[Any]):
    """An argument that is a list of tensors."""

    def get(self) -> list[Any]:
        return [item.get() if type(item) in _ARGUMENTS else item for item in self]


_GETTERS = frozenset((*_ARGUMENTS, TensorList))


class Replay:
    """An op and its arguments."""

    __slots__ = ("args", "in_place", "kwargs", "op", "position", "sources")

    def __init__(
        self,
        op: Callable[..., Any],
        args: list[Any],
        kwargs: dict[str, Any],
        position: int | None,
        in_place: bool,
        sources: list[TapeValue],
    ) -> None:
        self.op, self.args, self.kwargs, self.position = op, args, kwargs, position
        self.in_place, self.sources = in_place, sources


def remake(value: TapeValue, spent: Sequence[int]) -> None:
    """It may write over a source that is `spent`, which is dropped next."""
    replay = value.replay
    assert replay is not None
    if value.handed is not None:
        return
    for source in replay.sources:
        if source.tensor is None and source.handed is None:
            make([value])
            return
    storage = _writable(replay.args[0].value, spent) if replay.in_place else None
    args = [item.get() if type(item) in _GETTERS else item for item in replay.args]
    if kwargs := replay.kwargs:
        kwargs = {key: v.get() if type(v) in _GETTERS else v for key, v in kwargs.items()}
    if storage is not None:
        args[0] = tensor_at(storage, replay.args[0].place)
        replay.op(*args, **kwargs)
        value.tensor = tensor_at(storage, value.place)
        return
    result = replay.op(*args, **kwargs)
    tensor = result if replay.position is None else result[replay.position]
    if place_of(tensor) != value.place:  # a backend's flags can change the layout
        dtype, _, shape, strides = value.place
        tensor = tensor.new_empty_strided(shape, strides, dtype=dtype).copy_(tensor)
    value.tensor = tensor


def _writable(old: TapeValue, spent: Sequence[int]) -> UntypedStorage:
    storage = old.at(old.place).untyped_storage()
    is_free = old.index in spent and old.tensor is not None and old.replay is not None
    # Autograd may still have a view of it, from an earlier step.
    return storage if is_free and private.count_tensors_on(storage) == 1 else storage.clone()


def make(targets: Iterable[TapeValue]) -> None:
    """Holds these, with no schedule: each value on the way is made once and dropped when spent."""
    missing = {value.index: value for value in targets if not value.is_held()}
    wanted, stack, uses = set(missing), list(missing.values()), Counter[int]()
    while stack:
        if (replay := stack.pop().replay) is None:
            raise RuntimeError(
                "A tensor that backward needs was overwritten by code that abnkit cannot see, such "
                "as a C++ extension. Name the module that calls it in convert's exclude="
            )
        for source in replay.sources:
            if not source.is_held() and source.index not in wanted:
                uses[source.index] += 1
            if not source.is_held() and source.index not in missing:
                missing[source.index] = source
                stack.append(source)
    for index in sorted(missing):
        replay = missing[index].replay
        assert replay is not None
        passing = [source.index for source in replay.sources if source.index in uses]
        uses.subtract(passing)
        spent = [other for other in passing if not uses[other]]
        remake(missing[index], spent)
        for other in spent:
            missing[other].drop()
