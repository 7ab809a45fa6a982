"""What an expression may be, as far as can be told without running it.

A `Value` holds every possibility: a `Known` object, the `Items` of a sequence, a mark of the
analysis's own, or None for anything else.
"""

from dataclasses import dataclass, field
from types import FunctionType, MethodType
from typing import Any, NamedTuple

Value = tuple[Any, ...]
Variables = dict[str, Value]

UNKNOWN: Value = (None,)


class Known:
    def __init__(self, value: Any) -> None:
        self.value = value


@dataclass(eq=False)
class Items:
    """A sequence. If not exact, it holds any number of any of its `values`."""

    values: list[Value]
    is_exact: bool = True

    def at(self, place: int, length: int | None) -> Value:
        fits = self.is_exact and len(self.values) == length
        return self.values[place] if fits else joined(*self.values, UNKNOWN)


class Chain(Items):
    """A Sequential that the code makes, or slices from another."""


class Arguments(NamedTuple):
    positional: list[Value]
    keywords: dict[str, Value]
    rest: Value = ()  # what any number of further ones may be

    def all(self) -> Value:
        return joined(*self.positional, *self.keywords.values(), self.rest)


def joined(*values: Value) -> Value:
    return tuple({key_of(item): item for value in values for item in value}.values())


def key_of(item: Any) -> object:
    if not isinstance(item, Known):
        return item
    if isinstance(item.value, MethodType):  # made anew by each lookup
        return id(item.value.__func__), id(item.value.__self__)
    return (type(item.value), item.value) if type(item.value) in (int, str) else id(item.value)


def merged(*states: Variables | None) -> Variables | None:
    """None where no path arrives."""
    live = [state for state in states if state is not None]
    names = {name for state in live for name in state}
    return {n: joined(*(state.get(n, ()) for state in live)) for n in names} if live else None


def only(value: Value) -> Any:
    return value[0] if len(value) == 1 else None


@dataclass
class Frame:
    function: FunctionType
    variables: Variables
    returned: Value = ()
    captured: set[str] = field(default_factory=set)  # by a nested function
    jumps: dict[type, list[Variables]] = field(default_factory=dict)
    trail: list[Variables] | None = None  # every state in which an exception may leave a block
