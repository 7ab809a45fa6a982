"""The norms that have been called and have not run, and the syntax that they may wait across."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from torch import Tensor

from abnkit._torch_private import in_backward
from abnkit.rewrite._private import share_memory
from abnkit.rewrite.fusion import harmless, known
from abnkit.rewrite.fusion.norms import Site

NOT_HARMLESS = "code that is not known to be harmless runs first"


class Deferred:
    """A result that one expression or variable holds, and that no other code has seen.

    With a `site` it is still to be computed. A `fresh` tensor may be overwritten.
    """

    __slots__ = ("fresh", "site", "tensor")

    def __init__(self, site: Site | None, tensor: Any = None) -> None:
        self.site, self.tensor, self.fresh = site, tensor, site is None


class WaitingNorms:
    """A norm waits only across what neither writes a tensor nor reads its statistics.

    Routed code calls the methods from `reading` on just before it uses their first argument, and
    goes on with what they return.
    """

    def __init__(self) -> None:
        self.waiting: list[Deferred] = []
        self.careful: object = self.waiting  # while false, routed code skips some checks
        self.may_resume = False  # whether the running function may go on after an exception
        self._resumes: list[bool] = []  # outside each open `with`
        self._managers: list[object] = []
        self._listings: list[object] = []  # iterators over harmless containers

    def compute(self, site: Site, why: str, stays_unmodified: bool) -> Any:
        return site.run(why, stays_unmodified)

    def value(
        self, item: Any, why: str = "its output has another reader", last_reader: bool = False
    ) -> Any:
        if type(item) is not Deferred:
            return item
        if item.site is not None:
            # A hook on one rank must not change the order of the exchanges.
            while self.waiting[0] is not item and item.site.syncs:
                self.value(self.waiting[0], "a later norm, which synchronises, is needed")
            site, item.site = item.site, None
            self.waiting.remove(item)
            item.tensor = self.compute(site, why, last_reader)
        item.fresh = False
        return item.tensor

    def settle(self, why: str) -> None:
        while self.waiting:
            self.value(self.waiting[0], why)

    def is_data(self, value: object) -> bool:
        return harmless.is_data(value, self.is_no_statistic)

    def is_no_statistic(self, tensor: Tensor) -> bool:
        for item in self.waiting:
            for statistic in item.site.running[:3] if item.site is not None else ():
                if statistic is not None and share_memory(statistic, tensor):
                    return False
        return True

    def is_container(self, value: object) -> bool:
        if harmless.is_container(value) or any(value is listing for listing in self._listings):
            return True
        return self.is_data(value)

    def listing(self, iterator: Any) -> Any:
        self._listings = [*self._listings[-15:], iterator]
        return iterator

    def unless(self, is_harmless: bool, value: Any) -> Any:
        if not is_harmless:
            self.settle(NOT_HARMLESS)
        return value

    def reading(self, owner: Any, name: str) -> Any:
        return self.unless(not self.careful or harmless.is_plain_attribute(owner, name), owner)

    def operand(self, value: Any) -> Any:
        return self.unless(not self.careful or self.is_data(value), value)

    def container(self, value: Any) -> Any:
        """It will be tested, indexed or unpacked."""
        return self.unless(not self.careful or self.is_container(value), value)

    def unpacked(self, value: Any, depth: int) -> Any:
        if depth < 2:
            return self.container(value)
        is_plain = (
            depth == 2 and type(value) in (list, tuple) and all(map(self.is_container, value))
        )
        return self.unless(is_plain, value)

    def foreign(self, value: Any) -> Any:
        """It will be written to, or will run code of its own."""
        self.settle("a statement that may modify a tensor runs first")
        return value

    def updated(self, owner: Any) -> Any:
        """One of its items or attributes will be modified in place."""
        return self.foreign(owner)

    def loop(self, iterable: Any, depth: int) -> Any:
        if not self.is_container(iterable) or isinstance(iterable, Tensor):
            return self.foreign_steps(self.foreign(iterable))
        return (self.unpacked(item, depth) for item in iterable) if depth else iterable

    def foreign_steps(self, iterable: Any) -> Iterator[Any]:
        for item in iterable:
            yield item
            self.settle(NOT_HARMLESS)

    def manager(self, manager: Any) -> Any:
        self._managers.append(manager)
        return self.foreign(manager)

    def block(self, managers: int) -> Self:
        """Stands inside each of the model's `with` blocks, whose managers may swallow an error."""
        self._resumes.append(self.may_resume)
        self.may_resume |= any(type(m) not in known.MANAGERS for m in self._managers[-managers:])
        del self._managers[-managers:]
        return self

    def __enter__(self) -> None:
        pass

    def __exit__(self, error: type | None, *_: object) -> None:
        self.may_resume = self._resumes.pop()
        if error is None:
            self.settle("a with block ends first")
        else:
            self.settle_after(error)

    def settle_after(self, error: type) -> None:
        """Stock norms would have counted the batch by now. A recomputation ends by an error."""
        if issubclass(error, Exception) and not in_backward():
            with suppress(Exception):
                self.settle("an error came first")

    def runs_unrouted(self) -> bool:
        self.settle(NOT_HARMLESS)
        return True

    def assigns_outside(self) -> None:
        """The function has global or nonlocal variables, whose assignment is harmless."""
