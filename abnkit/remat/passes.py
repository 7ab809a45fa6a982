"""Runs a forward pass within a budget: it records the pass, plans it, and has it measured."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abnkit._torch_private import never_compiled
from abnkit.remat import messages
from abnkit.remat._private import compiler_is_loaded, is_sharded
from abnkit.remat.budgets import free_bytes
from abnkit.remat.costs import OpPricer
from abnkit.remat.cross_entropy import cross_entropy
from abnkit.remat.graph import Graph
from abnkit.remat.planner import TRIAL_STEPS, Batch, Planner, StepPlan
from abnkit.remat.scope import new_tape

_NEGLIGIBLE = 2**20
# "auto" takes this share of the free memory. The rest is for fragmentation, and for errors in the
# first step's plan.
_HEADROOM = 0.9


class PlannedPass:
    """Runs one forward pass within a budget, from `begin` to `end`.

    A backward pass that starts before `end` has the plan made at once, and whatever follows it is
    recorded as another forward pass.
    """

    def __init__(self, planner: Planner, model: nn.Module | None, batch: Batch) -> None:
        self._planner, self._model, self._batch = planner, model, batch
        self._pricer = OpPricer(model)
        self._tape: Any = None
        self._limit: float | None = None  # the latest plan's limit
        self._continues = False  # an earlier pass still waits for some of its backward
        self._allowed = self._allowed_now()

    def is_needless(self) -> bool:
        """Whether an "auto" step needs no plan. It leaves a margin for data-dependent sizes."""
        if self._planner.budget.kind != "auto" or self._allowed is None:
            return False
        plan = next(iter(self._planner.nearest(self._batch)), None)
        if plan is None or plan.batch != self._batch or plan.solution.seconds:
            return False
        return 2 * plan.solution.peak <= self._allowed

    def begin(self, bits: int | None) -> None:
        self._tape = new_tape(bits)
        self._record()
        self._tape.begin()

    def end(self, result: Any = None, has_failed: bool = False) -> None:
        try:
            self._tape.leave()
            if self._tape.is_open and has_failed:
                self._tape.seal([])
            elif self._tape.is_open:
                self._plan(result)
        finally:
            self._tape = None
            self._pricer.close()

    def _record(self) -> None:
        device = self._batch.device
        guides = self._planner.guides(self._batch, self._allowed)
        if not guides:
            self._pricer.track_modules()
        self._continues = self._tape.start_recording(
            *(device, not is_sharded(self._model), not _is_capturing()),
            *(_eager(self._pricer.estimate), _eager(cross_entropy), guides),
            *(_eager(self._plan), _eager(self._resume)),
        )

    def _resume(self) -> None:
        self._record()
        # A generator's graph may still be in memory while the discriminator runs.
        if not self._continues:
            self._allowed = self._allowed_now()
        elif self._planner.budget.kind == "share":
            self._allowed = self._allowed or self._limit

    def _plan(self, result: Any = None) -> None:
        tape, planner = self._tape, self._planner
        tape.seal(_outputs(result))
        if tape.is_mostly_opaque:
            messages.warn_once(planner, messages.OPAQUE)
        if tape.device != self._batch.device:
            self._batch = self._batch._replace(device=tape.device)
            self._allowed = self._allowed_now()
        if planner.budget.kind == "auto" and self._allowed and not self._continues:
            expected, planner.missing_gradients = (
                planner.missing_gradients,
                tape.missing_gradients(),
            )
            self._allowed = max(0, self._allowed + expected - planner.missing_gradients)
        readings = tape.readings()
        if tape.has_saves:
            plan = planner.plan(self._batch, tape.trace, readings, self._allowed)
            review = partial(_review, planner, plan, self._allowed, self._continues)
            tape.follow(plan.schedule, _eager(review))
            self._limit = plan.limit
        elif tape.has_nodes and readings.peak > _NEGLIGIBLE and not self._continues:
            messages.warn_once(planner, messages.NOTHING_SAVED)

    def _allowed_now(self) -> float | None:
        """Returns the bytes that the pass may take, or None if that depends on the pass itself."""
        budget, device = self._planner.budget, self._batch.device
        if budget.kind == "bytes":
            return budget.amount
        if budget.kind != "auto":
            return None
        if _is_capturing() and self._planner.plans:
            return self._planner.plans[0].limit
        return max(0.0, _HEADROOM * free_bytes(device) - self._planner.missing_gradients)


def _review(
    planner: Planner, plan: StepPlan, allowed: float | None, continues: bool, readings: Any
) -> None:
    """Corrects the plan by the step, and warns if that went over. The engine calls it."""
    peak, corrected = plan.solution.peak, plan
    if readings.has_backward:
        peak, corrected = readings.peak, planner.measure(plan, readings, allowed)
    limit = corrected.limit if allowed is None else allowed
    if planner.budget.kind == "min" or peak <= messages.TOLERANCE * limit:
        return
    revised = planner.revise(corrected, allowed)
    if continues and plan.measurements < TRIAL_STEPS:
        return  # the first pass of the step has seen this peak too, and may make room
    if revised.solution.peak > messages.TOLERANCE * limit:
        messages.warn_unmet(planner, revised, limit)
    else:
        messages.warn_exceeded(planner, corrected, peak, limit)


def stock_peak_of(forward: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Returns the result of `forward`, and the peak that it would have with its backward."""
    tape = new_tape(None)
    with OpPricer(None) as pricer:
        tape.start_recording(device, False, True, pricer.estimate, lambda *_: None, [], None, None)
        tape.begin()
        try:
            result = forward()
        finally:
            tape.leave()
            tape.seal([])
    return result, Graph.of_trace(tape.trace).stock_peak


def batch_of(model: nn.Module, inputs: Any) -> Batch:
    tensors = [t for t in _tensors_among(inputs) if not t.is_nested]
    first = next(model.parameters(), None)
    devices = [tensor.device for tensor in (first, *tensors) if tensor is not None]
    device = next((d for d in devices if d.type != "cpu"), torch.device("cpu"))
    autocasts = device.type != "meta" and torch.is_autocast_enabled(device.type)
    shapes = tuple((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)
    return Batch(device, (model.training, autocasts), shapes, sum(map(Tensor.numel, tensors)))


def _outputs(result: Any) -> list[Tensor]:
    """Returns what backward is expected to start from: the losses, if the model returns any."""
    tensors = [tensor for tensor in _tensors_among(result) if tensor.requires_grad]
    return [tensor for tensor in tensors if tensor.dim() == 0] or tensors


def _tensors_among(*items: Any, depth: int = 4) -> Iterator[Tensor]:
    """Yields the tensors in nested lists, tuples and dicts. `depth` stops it on a cycle."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif depth and isinstance(item, list | tuple | dict):
            parts = dict.values(item) if isinstance(item, dict) else item
            yield from _tensors_among(*parts, depth=depth - 1)


def _eager(callback: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps the compiler out of a callback, which may come while a compiled model runs."""
    return partial(_call_uncompiled, callback) if compiler_is_loaded() else callback


@never_compiled
def _call_uncompiled(callback: Callable[..., Any], *arguments: Any) -> Any:
    return callback(*arguments)


def _is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
