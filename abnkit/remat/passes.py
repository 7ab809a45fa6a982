"""Runs a forward pass within a budget: it records the pass, plans it, and has it measured."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.remat import messages
from abnkit.remat._private import is_sharded
from abnkit.remat.budgets import free_bytes
from abnkit.remat.costs import OpPricer
from abnkit.remat.cross_entropy import cross_entropy
from abnkit.remat.graph import Graph
from abnkit.remat.planner import Batch, Planner, StepPlan
from abnkit.remat.scope import new_tape

_HEADROOM = 0.9  # of free memory, for fragmentation and for what the first step's plan misses


class PlannedPass:
    """One forward pass, from `begin` to `end`.

    A backward pass that starts before `end` has the plan made at once, and whatever follows it is
    recorded as another forward pass.
    """

    def __init__(self, planner: Planner, model: nn.Module | None, batch: Batch) -> None:
        self._planner, self._model, self._batch = planner, model, batch
        self._pricer = OpPricer(model)
        self._tape: Any = None
        self._earlier: list[Any] = []  # the playbacks of the passes before this one
        self._allowed = self._allowed_now()

    def is_needless(self) -> bool:
        """Whether an "auto" step fits with ease. The margin is for sizes that depend on the data."""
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
            self._earlier.clear()
            self._pricer.close()

    def _record(self) -> None:
        device = self._batch.device
        guides = self._planner.guides(self._batch, self._allowed)
        if not guides:
            self._pricer.track_modules()
        self._tape.start_recording(
            *(device, not is_sharded(self._model), not _is_capturing(device)),
            *(self._pricer, cross_entropy, guides, self._plan, self._resume),
        )

    def _resume(self) -> None:
        self._earlier.append(self._tape.playback)
        self._allowed = self._allowed_now()
        self._record()

    def _plan(self, result: Any = None) -> None:
        tape, planner = self._tape, self._planner
        tape.seal(_outputs(result))
        if tape.is_mostly_opaque:
            messages.warn_once(planner, messages.OPAQUE)
        if tape.device != self._batch.device:
            self._batch = self._batch._replace(device=tape.device)
            self._allowed = self._allowed_now()
        if tape.playback.has_saves:
            plan = planner.plan(self._batch, tape.trace, tape.playback.readings(), self._allowed)
            tape.follow(plan.schedule, partial(_review, planner, plan, self._allowed))

    def _allowed_now(self) -> float | None:
        """Returns the bytes that the pass may take, or None if that depends on the pass itself."""
        budget, device = self._planner.budget, self._batch.device
        if budget.kind == "bytes":
            # A generator's graph may still wait for its backward, while the discriminator runs.
            return max(0, budget.amount - sum(earlier.count_bytes() for earlier in self._earlier))
        if budget.kind != "auto":
            return None
        if _is_capturing(device) and self._planner.plans:
            return self._planner.plans[0].limit
        parameters = () if self._model is None else self._model.parameters()
        gradients = sum(p.nbytes for p in parameters if p.requires_grad and p.grad is None)
        return max(0.0, _HEADROOM * free_bytes(device) - gradients)


def _review(planner: Planner, plan: StepPlan, allowed: float | None, readings: Any) -> None:
    """The engine calls this when backward ends."""
    peak, corrected = plan.solution.peak, plan
    if readings.has_backward:
        peak, corrected = readings.peak, planner.measure(plan, readings, allowed)
    limit = corrected.limit if allowed is None else allowed
    if planner.budget.kind == "min" or peak <= messages.TOLERANCE * limit:
        return
    revised = planner.revise(corrected, allowed)
    if revised.solution.peak > messages.TOLERANCE * limit:
        messages.warn_unmet(planner, revised, limit)
    else:
        messages.warn_exceeded(planner, corrected, peak, limit)


def stock_peak_of(forward: Callable[[], Any], device: torch.device) -> tuple[Any, int]:
    """Returns the result of `forward`, and the peak that it would have with its backward."""
    tape = new_tape(None)
    with OpPricer(None) as pricer:
        tape.start_recording(device, False, True, pricer, lambda *_: None, [], None, None)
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
    """Looks into any list, tuple or dict, also of a subclass, and only so deep as to end."""
    for item in items:
        if isinstance(item, Tensor):
            yield item
        elif depth and isinstance(item, list | tuple | dict):
            parts = dict.values(item) if isinstance(item, dict) else item
            yield from _tensors_among(*parts, depth=depth - 1)


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
