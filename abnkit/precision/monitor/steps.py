"""Finds the moments in each step when backward starts, and when the weights change.

A step that a scaler skips fires no hook of the optimizer, trainers make scalers of their own, and
backward has no hook at all. So `GradScaler.step` and backward are wrapped while a monitor is on.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from abnkit._torch_private import never_compiled
from abnkit.precision._private import BACKWARD_NAME
from abnkit.precision.stand_ins import overridden

_lock, _patches = threading.Lock(), ExitStack()
_watches: list["StepWatch"] = []


class StepWatch:
    """Calls the monitor before and after each update, and lets its recorder run backward.

    `before_update` gets the scaler, and its flag for an overflow. Without a scaler both are None.
    """

    def __init__(self, optimizer: Optimizer, monitor: Any) -> None:
        self._optimizer, self._monitor = optimizer, monitor
        self.run_backward = monitor.recorder.run_backward
        self._stepping: GradScaler | None = None  # This scaler's `step` is running.
        self._is_open = False  # It is set from the optimizer's first hook to its last.
        self._handles = [
            optimizer.register_step_pre_hook(self._before_update),
            optimizer.register_step_post_hook(self._after_update),
        ]
        with _lock:
            if not _watches:
                _patches.enter_context(_wrapped(GradScaler, "step", "run_scaled_step"))
                _patches.enter_context(_wrapped(torch.autograd, BACKWARD_NAME, "run_backward"))
            _watches.append(self)

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
        with _lock:
            _watches.remove(self)
            if not _watches:
                _patches.close()

    def run_scaled_step(
        self, step: Any, scaler: GradScaler, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if inner_optimizer(optimizer) is not self._optimizer or not scaler.is_enabled():
            return step(scaler, optimizer, *args, **kwargs)
        self._stepping, self._is_open = scaler, False
        try:
            result = step(scaler, optimizer, *args, **kwargs)
        finally:
            self._stepping = None
        if not self._is_open:
            self._monitor.before_update(scaler, True)
        self._is_open = False
        self._monitor.after_update()
        return result

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._is_open, check = True, self._monitor.before_update
        if self._stepping is not None:  # A fused optimizer is called even for a skipped step.
            return check(self._stepping, getattr(optimizer, "found_inf", False))
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return check(None, None)

        def checked() -> Any:
            loss = closure()
            check(None, None)
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    @never_compiled
    def _after_update(self, *_: object) -> None:
        """Ends the step once, though a subclass that calls `super().step` fires hooks twice."""
        if self._is_open and self._stepping is None:
            self._is_open = False
            self._monitor.after_update()


def inner_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer inside a `Stepper`, or inside Lightning's or Accelerate's wrapper."""
    inner = getattr(optimizer, "optimizer", None)
    return inner_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _wrapped(owner: Any, name: str, method: str) -> AbstractContextManager[None]:
    """Makes a function of `owner` go through this method of every watch."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        run: Callable[..., Any] = original
        for watch in tuple(_watches):
            run = functools.partial(getattr(watch, method), run)
        return run(*args, **kwargs)

    return overridden([owner], name, wrapper)
