"""Tells whether all ranks brought the same layer to an exchange.

A collective pairs calls by their order alone, so a rank that skips a layer would have its sums
added to another layer's. Each rank therefore adds a label to its sums.
"""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple
from weakref import WeakKeyDictionary

from abnkit._pickles import pickled_stably
from abnkit.sync.uneven_inputs import extend_join_hook

_MODULUS = 1 << 18  # keeps the sum of squares exact in float64, up to 131,072 ranks


@pickled_stably
class Identity:
    """Stands for one layer. Its replicas share it, and a copy is another layer."""

    made: ClassVar[int] = 0

    def __init__(self) -> None:
        extend_join_hook()
        Identity.made += 1
        self.serial = Identity.made

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, ()


class History:
    """A group's exchanges so far, which all of its ranks have seen alike."""

    def __init__(self) -> None:
        self.exchanges = 0
        self.first_use: WeakKeyDictionary[Identity, int] = WeakKeyDictionary()


class Label(NamedTuple):
    backward: bool
    size: int  # of the sums
    exchange: int  # forward, the layer's first in this group; backward, that of the call's forward
    serial: int = 0  # the layer's place among the sync layers that its process has made
    made: int = 0

    def encoded(self) -> list[int]:
        fields = [field % _MODULUS for field in self]
        return [*fields, *(field * field for field in fields)]

    def fits(self, total: Sequence[float], ranks: int) -> bool:
        """Given the sum of all ranks' encoded labels. Every rank comes to the same answer."""
        equal = [ranks * own == value for own, value in zip(self.encoded(), total, strict=True)]
        # Numbers that have my mean and my mean square are all mine.
        *same_call, same_serial, same_made = (
            a and b for a, b in zip(equal, equal[len(self) :], strict=False)
        )
        # Serials say nothing if a rank has made layers of its own, for a teacher or an average.
        return all(same_call) and (same_serial or not same_made)
