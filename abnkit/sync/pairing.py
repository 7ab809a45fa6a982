"""Checks that all ranks are in the same layer when they exchange its sums in an all-reduce.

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
    """Identifies one layer. Its replicas share this, and a copy of the layer gets a new one."""

    made: ClassVar[int] = 0

    def __init__(self) -> None:
        extend_join_hook()
        Identity.made += 1
        self.serial = Identity.made

    def __reduce__(self) -> tuple[Any, ...]:
        return Identity, ()


class History:
    """Counts a group's exchanges, which all of its ranks see in the same order."""

    def __init__(self) -> None:
        self.exchanges = 0
        self.first_use: WeakKeyDictionary[Identity, int] = WeakKeyDictionary()


class Label(NamedTuple):
    """Says which layer and pass an all-reduce belongs to."""

    backward: bool
    size: int  # the number of sums
    exchange: (
        int  # the number of the layer's first exchange, or in backward, of this call's forward
    )
    serial: int = 0  # the layer's place among the sync layers that its process has made
    made: int = 0  # how many sync layers that process has made

    def encoded(self) -> list[int]:
        fields = [field % _MODULUS for field in self]
        return [*fields, *(field * field for field in fields)]

    def fits(self, total: Sequence[float], ranks: int) -> bool:
        """Returns whether all ranks sent this label, given their sum. All get the same answer."""
        equal = [ranks * own == value for own, value in zip(self.encoded(), total, strict=True)]
        # Numbers whose mean is x, and whose mean square is x², all equal x.
        *same_call, same_serial, same_made = (
            a and b for a, b in zip(equal, equal[len(self) :], strict=False)
        )
        # Serials cannot be compared if a rank has made extra layers, as for an EMA of the model.
        return all(same_call) and (same_serial or not same_made)
