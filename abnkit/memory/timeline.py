"""Adds up blocks of memory, each with its lifetime, into a timeline."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal, NamedTuple

# "weights" are parameter-sized temporaries, such as autocast's copies. They count as activations,
# but do not grow with the batch. "update" is for the optimizer's temporaries and FSDP's buffers.
Role = Literal["activation", "weights", "gradient", "update"]


class Place(NamedTuple):
    phase: str  # "forward", "backward" or "optimizer"
    layer: str
    op: str


@dataclass
class Block:
    """Describes one allocation. It lives from the step's allocation number `first` to `last`."""

    size: int
    first: int
    last: int | None = None  # None while it lives
    role: Role = "activation"


@dataclass(frozen=True)
class Moment:
    """Gives the memory in use just after one allocation."""

    phase: str
    layer: str
    op: str
    activation_bytes: int  # includes the inputs and the activations' gradients
    growing_bytes: int  # the part of those that grows with the batch
    gradient_bytes: int  # the parameters' gradients
    update_bytes: int  # the optimizer's temporaries, and FSDP's


def build_timeline(places: Sequence[Place], blocks: Iterable[Block]) -> list[Moment]:
    roles: tuple[Role, ...] = ("activation", "weights", "gradient", "update")
    changes = {role: [0] * (len(places) + 1) for role in roles}
    for block in blocks:
        changes[block.role][block.first] += block.size
        changes[block.role][-1 if block.last is None else block.last + 1] -= block.size
    totals = zip(places, *(accumulate(changes[role]) for role in roles), strict=False)
    return [
        Moment(place.phase, place.layer, place.op, growing + weights, growing, gradients, update)
        for place, growing, weights, gradients, update in totals
    ]
