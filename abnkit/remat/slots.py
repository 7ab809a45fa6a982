"""What a recording knows of each storage that it saw made, for as long as that storage lives."""

import weakref
from collections.abc import Iterator

from torch import Tensor, UntypedStorage

from abnkit._torch_private import version
from abnkit.remat.playback import Playback, Reference
from abnkit.remat.values import Place, TapeValue, checksum, tensor_at
from abnkit.remat.version_check import VersionCheck

VOLATILE = -1  # in place of an index, for a storage that may be written unseen


class StorageSlot(weakref.ref[UntypedStorage]):
    """Addresses are reused, so a storage is known by a weak reference."""

    key: int
    index = VOLATILE  # of its present value
    place: Place
    replayable: TapeValue | None = None
    fixed: "weakref.ref[TapeValue] | None" = (
        None  # which holds the storage, so only its users own it
    )
    stand_in: TapeValue | None = None  # for backward, made from 8 bits
    references: "tuple[weakref.ref[Reference], ...]" = ()
    version = 0  # the highest that the writes seen can explain
    checksum: list[int] | None = None
    was_audited = False
    is_blank = False
    is_cached = False  # by autocast, which lets no other code have it
    checked: "tuple[weakref.ref[Tensor], VersionCheck] | None" = None

    def version_check(self, tensor: Tensor) -> VersionCheck:
        if self.checked is None or self.checked[0]() is not tensor or self.checked[1].modified():
            self.checked = weakref.ref(tensor), VersionCheck(tensor)
        return self.checked[1]

    def value(self) -> TapeValue | None:
        return self.replayable or (None if self.fixed is None else self.fixed())

    def saved(self) -> Iterator[Reference]:
        return filter(None, (found() for found in self.references))


class StorageSlots(dict[int, StorageSlot]):
    """By the storage's id."""

    def __init__(self, playback: Playback) -> None:
        self._playback = playback
        self.overwritten: set[int] = set()
        self.unseen: set[int] = set()  # the values that turned out to be written unseen

    def add(self, storage: UntypedStorage) -> StorageSlot:
        slot = self[id(storage)] = StorageSlot(storage, self._remove)
        slot.key = id(storage)
        return slot

    def _remove(self, slot: StorageSlot) -> None:
        self.pop(slot.key, None)

    def value_of(self, slot: StorageSlot, storage: UntypedStorage) -> TapeValue:
        if (value := slot.value()) is None:
            value = TapeValue(slot.index, slot.place, None)
            value.tensor = tensor_at(storage, slot.place)
            slot.fixed = self._playback.values[slot.index] = weakref.ref(value)
        return value

    def check(self, slot: StorageSlot, tensor: Tensor, storage: UntypedStorage) -> None:
        """Before a read: finds a write by an extension, which no mode sees."""
        if version(tensor) > slot.version:
            self.expose(slot, storage, is_late=True)
        # A loop over small slices must not sum the whole each time.
        elif slot.checksum and (not slot.was_audited or 16 * tensor.nbytes >= storage.nbytes()):
            slot.was_audited = True
            self.audit(slot, storage)

    def audit(self, slot: StorageSlot, storage: UntypedStorage) -> None:
        if slot.checksum and not (storage.nbytes() and checksum(storage).tolist() == slot.checksum):
            self.expose(slot, storage, is_late=True)

    def before_write(
        self, slot: StorageSlot, storage: UntypedStorage, is_late: bool = False
    ) -> None:
        """Lets go of the storage, and leaves each reader with what stock ops would have."""
        for reference in slot.saved():
            if reference.is_pinned:
                reference.check = None
            else:
                reference.value, reference.tensor = None, tensor_at(storage, reference.place)
        slot.references, slot.stand_in, slot.checksum = (), None, None
        if (value := slot.value()) is not None and value.replay is None and not is_late:
            # Later reads copy what they need, so that a loop does not copy the whole each time.
            value.copy(storage)
            slot.index, slot.fixed = VOLATILE, None
            return
        self.overwritten.add(slot.index)
        if value is not None:
            value.drop()

    def expose(self, slot: StorageSlot, storage: UntypedStorage, is_late: bool = False) -> None:
        if slot.index != VOLATILE:
            if is_late:
                self.unseen.add(slot.index)
            self.before_write(slot, storage, is_late)
        slot.index, slot.replayable, slot.fixed, slot.is_blank = VOLATILE, None, None, False
