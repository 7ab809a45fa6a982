"""Defines `recompute`, which runs a block of code on the engine, with or without a budget."""

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from types import CodeType
from typing import Any

import torch

from abnkit._torch_private import in_function_transform
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat import engine, messages
from abnkit.remat.budgets import Budget, parse_budget
from abnkit.remat.compiled import warn_in_compiled_code
from abnkit.remat.passes import PlannedPass
from abnkit.remat.planner import Batch, Planner
from abnkit.remat.scope import Taped, check_bits, is_checkpointed


def recompute(
    bits: int | None = None, budget: float | str | None = None
) -> AbstractContextManager[Any]:
    """Saves memory in the code inside, by making tensors again in backward. See docs/convert.md.

    With no budget, those are the outputs of `ABN` layers and of the cheap ops that follow them.
    Only forward needs to run inside. It holds for this thread, and changes nothing in compiled
    code or in a checkpointed segment.

    Args:
        bits: with 8, the layers also keep their inputs as 8-bit integers. Forward stays exact,
            and gradients become approximate.
        budget: bounds the peak of all that runs inside and of its backward, as `convert`'s does
            for one model. The plans are remembered for this line of code. See docs/budget.md.
    """
    check_bits(bits)
    if torch.compiler.is_compiling():
        if budget is not None:
            warn_in_compiled_code(messages.COMPILED)
        return nullcontext()
    if budget is None:
        return Taped(bits)
    parsed, caller = parse_budget(budget), sys._getframe(1)
    engine.require()
    return Budgeted(_planner_at(caller.f_code, caller.f_lineno, parsed, bits), bits)


class Budgeted(AbstractContextManager["Budgeted"]):
    """Runs a block of code within a budget. `abnkit.summary` takes it, to show the latest plan."""

    def __init__(self, planner: Planner, bits: int | None) -> None:
        self.planner, self._bits = planner, bits
        self._entered: list[PlannedPass | Taped] = []

    def __enter__(self) -> "Budgeted":
        if may_plan(self.planner):
            # The engine finds the device, which is most likely that of the last step.
            plans = self.planner.plans
            batch = plans[0].batch if plans else Batch(torch.get_default_device())
            (planned := PlannedPass(self.planner, None, batch)).begin(self._bits)
            self._entered.append(planned)
        else:
            (taped := Taped(self._bits)).__enter__()
            self._entered.append(taped)
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(entered := self._entered.pop(), PlannedPass):
            entered.end(has_failed=error is not None)
        else:
            entered.__exit__(kind, error, traceback)


def may_plan(planner: Planner) -> bool:
    """Whether this budget can plan the code that runs next. If the budget is off, it warns."""
    if not torch.is_grad_enabled():
        return False
    if plain_ops_needed():
        if in_function_transform():
            messages.warn_once(planner, messages.TRANSFORMED)
        return False
    engine.require()
    if (tape := engine.current_tape()) is not None and tape.is_planned:
        return False
    if is_checkpointed():
        messages.warn_once(planner, messages.IN_A_CHECKPOINT)
        return False
    return True


@lru_cache(maxsize=64)
def _planner_at(code: CodeType, line: int, budget: Budget, bits: int | None) -> Planner:
    return Planner(budget)
