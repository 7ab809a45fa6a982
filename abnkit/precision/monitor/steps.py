"""Finds the moment in each step when the gradients are complete and no weight has changed.

A step that a scaler skips fires no hook of the optimizer, and trainers make scalers of their own.
So while any monitor is on, `GradScaler.scale` and `GradScaler.step` report to it.
"""

import functools
import threading
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from abnkit._torch_private import never_compiled
from abnkit.precision.monitor.calls import MOST_CALLS
from abnkit.precision.trace.scans import can_scan
from abnkit.precision.trees import tensors_of

_lock, _patches = threading.Lock(), ExitStack()
_watches: list["StepWatch"] = []


class StepEnd(NamedTuple):
    scaler: GradScaler | None
    losses: list[Tensor]  # those that a scaler was given
    found_inf: bool | Tensor | None  # the scaler's verdict on the gradients


class StepWatch:
    """`check` gets each step before the update, and each evaluation of an optimizer's closure."""

    def __init__(
        self,
        optimizer: Optimizer,
        scaler: GradScaler | None,
        check: Callable[[StepEnd], None],
        count: Callable[[], None],
    ) -> None:
        self._optimizer, self._scaler = optimizer, scaler
        self._check, self._count = check, count
        self._losses: deque[Tensor] = deque(maxlen=MOST_CALLS)
        self._stepping: GradScaler | None = None  # the one whose `step` is running
        self._is_open = False  # from the optimizer's first hook to its last
        self._handles = [
            optimizer.register_step_pre_hook(self._before_update),
            optimizer.register_step_post_hook(self._after_update),
        ]
        with _lock:
            if not _watches:
                for name, wrap in (("scale", _reporting_scale), ("step", _reporting_step)):
                    _patches.callback(setattr, GradScaler, name, getattr(GradScaler, name))
                    setattr(GradScaler, name, wrap(getattr(GradScaler, name)))
            _watches.append(self)

    def close(self) -> StepEnd:
        """What is known of a step that was left unfinished."""
        for handle in self._handles:
            handle.remove()
        with _lock:
            _watches.remove(self)
            if not _watches:
                _patches.close()
        return self._end(self._scaler, False)

    @never_compiled
    def note_loss(self, scaler: GradScaler, outputs: Any) -> None:
        if self._scaler in (None, scaler):
            losses = (x for x in tensors_of(outputs) if can_scan(x) and x.numel() == 1)
            self._losses.extend(loss.detach().real.clone() for loss in losses)

    def scaled_step(self, scaler: GradScaler, optimizer: Any, step: Callable[[], Any]) -> Any:
        if inner_optimizer(optimizer) is not self._optimizer or not scaler.is_enabled():
            return step()
        self._scaler = self._stepping = scaler
        self._is_open = False
        try:
            result = step()
        finally:
            self._stepping = None
        if not self._is_open:
            self._check(self._end(scaler, True))
        self._is_open = False
        self._count()
        return result

    def _end(self, scaler: GradScaler | None, found_inf: bool | Tensor | None) -> StepEnd:
        losses = list(self._losses)
        self._losses.clear()
        return StepEnd(scaler, losses, found_inf)

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._is_open = True
        if self._stepping is not None:  # a fused optimizer is called even to skip
            self._check(self._end(self._stepping, getattr(optimizer, "found_inf", False)))
            return None
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            self._check(self._end(None, None))
            return None

        def checked() -> Any:
            loss = closure()
            self._check(self._end(None, None))
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    @never_compiled
    def _after_update(self, *_: object) -> None:
        """A subclass that calls its parent's `step` fires each hook twice."""
        if self._is_open and self._stepping is None:
            self._is_open = False
            self._count()


def inner_optimizer(optimizer: Any) -> Any:
    """Inside a `Stepper`, or the wrapper of Lightning or Accelerate."""
    inner = getattr(optimizer, "optimizer", None)
    return inner_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _reporting_scale(scale: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(scale)
    def reporting(self: GradScaler, outputs: Any) -> Any:
        for watch in tuple(_watches):
            watch.note_loss(self, outputs)
        return scale(self, outputs)

    return reporting


def _reporting_step(step: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(step)
    def reporting(self: GradScaler, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(step, self, optimizer, *args, **kwargs)
        for watch in tuple(_watches):
            run = functools.partial(watch.scaled_step, self, optimizer, run)
        return run()

    return reporting
