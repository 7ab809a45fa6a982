"""Walks through a converted model with no input, to learn what a call would fuse.

It runs only what a norm may wait across, and that changes nothing. Everything else gives a
placeholder: a hook, an unknown call, a property, a store. A branch on one goes the false way.
A module that cannot be walked to its end is taken part by part.
"""

import copy
import inspect
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from torch import Tensor, nn

from abnkit.rewrite.fusion import harmless, known
from abnkit.rewrite.fusion.bindings import installed_on
from abnkit.rewrite.fusion.evaluator import Evaluator
from abnkit.rewrite.fusion.group_norms import GroupSite
from abnkit.rewrite.fusion.norms import Fusion, Site
from abnkit.rewrite.fusion.placeholders import Placeholder

_MOST_STEPS = 1_000_000  # a loop may wait for something that a placeholder never does


def expected_fusions(model: nn.Module) -> dict[nn.Module, Fusion]:
    walker = _Walker(model)
    for module in model.modules():
        if installed_on(module) and module not in walker.called:
            walker.walk(module)
    return walker.outcomes


class _Walker(Evaluator):
    def __init__(self, model: nn.Module) -> None:
        super().__init__(model)
        self.careful = True
        self.outcomes: dict[nn.Module, Fusion] = {}
        self.called: set[nn.Module] = set()
        self._steps = 0
        self._copies: dict[int, tuple[object, Any]] = {}  # of the lists and dicts written to

    def walk(self, module: nn.Module) -> None:
        try:
            wanted = inspect.signature(module.forward).parameters.values()
        except (TypeError, ValueError):
            return
        required = [p for p in wanted if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
        self._steps = 0
        self.call(module, *[Placeholder()] * (len(required) or 1))
        self.settle(self.RETURNED)

    def unknown(self) -> Placeholder:
        return Placeholder()

    def unless(self, is_harmless: bool, value: Any) -> Any:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise TimeoutError
        super().unless(is_harmless or type(value) is Placeholder, value)
        if not is_harmless or isinstance(value, Tensor):
            return Placeholder()
        return self._copies.get(id(value), (None, value))[1]

    def is_data(self, value: object) -> bool:
        return harmless.is_data(value, self.is_no_statistic, also=Placeholder)

    def foreign(self, value: Any) -> Any:
        super().foreign(value)
        if type(value) in (list, dict):
            return self._own_copy(value)
        return value if type(value) in (int, float) else Placeholder()

    def updated(self, owner: Any) -> Any:
        super().foreign(owner)
        return Placeholder()

    def _own_copy(self, container: Any) -> Any:
        if id(container) not in self._copies:
            own = copy.copy(container)
            self._copies[id(container)] = self._copies[id(own)] = container, own
        return self._copies[id(container)][1]

    def loop(self, iterable: Any, depth: int) -> Any:
        return super().loop(self.container(iterable), depth)

    def foreign_steps(self, iterable: Any) -> Iterator[Any]:
        raise TypeError("it loops over something unknown")

    def manager(self, manager: Any) -> Any:
        super().manager(nullcontext() if type(manager) is Placeholder else manager)
        return Placeholder()

    def runs_unrouted(self) -> bool:
        return not super().runs_unrouted()

    def assigns_outside(self) -> None:
        raise TypeError("it assigns to a variable that outlives it")

    def call_unobserved(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.called.add(target)
        self.settings = getattr(target, "_abnkit", None)
        return super().call_unobserved(target, args, kwargs)

    def follow(self, copy: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return super().follow(copy, owner, args, kwargs)
        except Exception:  # any code may trip over a placeholder
            self.settle("not known before a run")
            return Placeholder()

    def compute(self, site: Site, why: str, stays_unmodified: bool) -> Any:
        self.outcomes[site.norm] = site.outcome(why, stays_unmodified)
        return Placeholder()

    def execute(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        is_constant = harmless.is_data((args, kwargs), lambda _: False)
        if is_constant and known.is_pure(target) and not known.is_method(target):
            return target(*args, **kwargs)
        return Placeholder()

    def execute_foreign(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if type(getattr(target, "__self__", None)) is list and target.__name__ == "append":
            self._own_copy(target.__self__).append(*args)
        return Placeholder()

    def enter_observed(self, target: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        """Its hooks are not run, and could replace its input and its output."""
        if "forward" not in vars(target) or installed_on(target):
            self.value(self.call_unobserved(target, tuple(args), kwargs), self.RETURNED)
            self.settle(self.RETURNED)
        return Placeholder()

    def check_input(self, norm: Any, x: Any) -> None:
        pass

    def addable(self, x: Any, other: Any, same_layout: bool) -> bool:
        return type(other) is Placeholder

    def can_fuse(self, x: object) -> bool:
        return True

    def is_own_call(self, site: Site) -> bool:
        return True

    def why_stock(self, site: GroupSite) -> str | None:
        return None

    def is_like_input(self, site: Site) -> bool:
        return True

    def slopes(self, site: Site, slope: Any) -> bool:
        return not site.syncs

    def casts(self, site: Site, method: str, target: Any) -> bool:
        return type(site) is GroupSite and type(target) is Placeholder
