"""The origins of a forward pass's values so far, and the earlier pass that it is following."""

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from abnkit import _module_stack as module_stack
from abnkit.remat.graph import Estimate, Graph, Origin
from abnkit.remat.op_rules import Remake
from abnkit.remat.operation import Operation

_NEGLIGIBLE = 2**15  # bytes


class Guide(NamedTuple):
    """An earlier pass. While this one runs the same ops, it keeps the same values."""

    graph: Graph
    kept: frozenset[int]
    unseen: frozenset[int]
    growth: float  # how many times larger a value may be before keeping them no longer fits


class Trail:
    def __init__(self, model: nn.Module, guides: list[Guide], on_lost: Callable[[], None]) -> None:
        """`on_lost` is called if no guide is left, and has to start tracking modules."""
        self.origins: list[Origin] = []
        self.estimates: list[Estimate] = []
        self.guide, self.keeps = next(iter(guides), None), True
        self._model, self._guides, self._on_lost = model, guides, on_lost
        self._names: dict[int, str] = {}
        if self.guide is None:
            self._lose_guide()

    def add(self, fields: tuple[Any, ...], call: Operation, remake: Remake | None) -> None:
        """`fields` are those of an `Origin`."""
        index, guide = len(self.origins), self.guide
        if guide is not None and (known := guide.graph.entries[index : index + 1]) == [fields]:
            self.origins += known
            self.estimates.append(guide.graph.estimates[index])
            return
        self.origins.append(origin := Origin(*fields))
        if guide is not None and not _runs(guide, index, origin):
            guide = self.guide = next(filter(self._has_followed, self._guides), None)
            if guide is None:
                self._lose_guide()
        if guide is None:
            running = map(id, module_stack.running_modules())
            module = next((self._names[key] for key in running if key in self._names), "")
        else:
            module, room = guide.graph.estimates[index].module, guide.graph.entries[index].size
            self.keeps &= origin.size <= guide.growth * room or origin.size < _NEGLIGIBLE
        self.estimates.append(call.estimate(index, origin, remake)._replace(module=module))

    def _has_followed(self, guide: Guide) -> bool:
        return all(_runs(guide, index, origin) for index, origin in enumerate(self.origins))

    def _lose_guide(self) -> None:
        self._names = {id(module): name for name, module in self._model.named_modules()}
        self._on_lost()


def _runs(guide: Guide, index: int, origin: Origin) -> bool:
    entries = guide.graph.entries
    return index < len(entries) and entries[index].op == origin.op
