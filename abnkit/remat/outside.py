"""Weights, buffers and inputs, as a replay will read them."""

import weakref
from functools import cached_property

from torch import Tensor, UntypedStorage, nn

from abnkit._torch_private import is_parameter
from abnkit.remat import storages
from abnkit.remat._private import is_sharded
from abnkit.remat.values import Copy, Loan, Place, copy_of, place_of, span_of

SMALL = 2**15  # bytes that are always copied


class Outside:
    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self.taken: dict[int, tuple[UntypedStorage, dict[Place, Copy | Loan]]] = {}
        self._loans: list[weakref.ref[Loan]] = []
        self.copied = 0  # bytes

    @cached_property
    def _may_borrow(self) -> bool:
        return not is_sharded(self._model)

    def take(
        self, tensor: Tensor, storage: UntypedStorage, is_volatile: bool, saving: int
    ) -> Copy | Loan | None:
        """None where a copy would cost about the `saving`, in bytes, of dropping the result."""
        place, found = place_of(tensor), self.taken.get(id(storage))
        if found is not None and (taken := found[1].get(place)) is not None:
            return taken
        size = tensor.nbytes if tensor.is_contiguous() else span_of(tensor) * tensor.element_size()
        is_volatile = is_volatile or storages.is_exposed(tensor)
        is_weight = size > max(SMALL, saving // 32) and is_parameter(tensor)
        if is_weight and not (is_volatile or tensor.is_inference()) and self._may_borrow:
            taken = Loan(tensor, storage)
            self._loans.append(weakref.ref(taken))
        elif size <= max(SMALL, saving // 4 if is_weight else saving):
            taken = Copy(copy_of(tensor))
            self.copied += size
        else:
            return None
        if not is_volatile:
            self.taken.setdefault(id(storage), (storage, {}))[1][place] = taken
        return taken

    def before_write(self, storage: UntypedStorage) -> None:
        if (found := self.taken.pop(id(storage), None)) is not None:
            for taken in found[1].values():
                if isinstance(taken, Loan):
                    taken.take_copy()

    def seal(self) -> None:
        """Vouches for the loans that some replay still needs."""
        self.taken.clear()
        for found in self._loans:
            if (loan := found()) is not None:
                loan.seal()
