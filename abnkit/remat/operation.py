"""One call of an op, while it is being recorded."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, UntypedStorage

from abnkit.remat import costs
from abnkit.remat.graph import Estimate, Origin
from abnkit.remat.op_rules import Remake, Rule, stock_saves_output


class Operation:
    __slots__ = (
        "args",
        "followed",
        "gradients",
        "inputs",
        "made",
        "reads",
        "rule",
        "storages",
        "written",
    )

    def __init__(self, rule: Rule, args: Sequence[Any], inputs: list[Tensor]) -> None:
        self.rule, self.args, self.inputs = rule, args, inputs
        self.storages: dict[int, UntypedStorage | None] = {}  # by the input's id
        self.followed: set[int] = set()  # the ids of the inputs that are recorded values
        self.reads: tuple[int, ...] = ()
        self.gradients: tuple[int, ...] = ()
        self.written: Sequence[Tensor] = ()
        self.made: Sequence[Tensor] = ()  # what it has given new values

    def estimate(self, index: int, origin: Origin, remake: Remake | None) -> Estimate:
        """For the value at `index`, one of those that it has made."""
        filled = set(map(id, self.written)) if self.rule.fills else ()
        inputs = [
            t for t in self.inputs if self.storages[id(t)] is not None and id(t) not in filled
        ]
        outputs = sorted(self.made, key=lambda made: -made.nbytes)
        found = costs.estimate(self.rule.name, self.args, inputs, outputs)
        weights = sum(t.nbytes for t in inputs if t.requires_grad and id(t) not in self.followed)
        found = found._replace(backward_workspace=found.backward_workspace + weights)
        if remake is not None and remake.position is not None:
            others = sum(made.nbytes for made in outputs if made is not remake.tensor)
            found = found._replace(workspace=found.workspace + others)
        if remake is None or remake.activation is None:
            return found
        saves_output = stock_saves_output(remake.activation)
        saves = origin.reads[:1] if id(remake.args[0]) in self.followed else ()
        return found._replace(
            stock_saves=saves + (index,) * bool(saves_output),
            stock_extra=origin.size * (saves_output is False),
        )


def tensors_in_lists(items: Sequence[Any]) -> list[Tensor]:
    found = []
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif type(item) in (list, tuple) and item and type(item[0]) is not int:
            found += tensors_in_lists(item)
    return found
