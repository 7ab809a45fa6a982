"""Finds the moments in each step when backward starts, and when the weights change.

A step that a scaler skips fires no hook of the optimizer, trainers make scalers of their own, and
backward has no hook at all. So `GradScaler.step` and backward report to any monitor that is on.
"""

import functools
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from abnkit._torch_private import never_compiled
from abnkit.precision._private import BACKWARD_NAME

_lock, _patches = threading.Lock(), ExitStack()
_watches: list["StepWatch"] = []


class StepEnd(NamedTuple):
    scaler: GradScaler | None
    found_inf: bool | Tensor | None  # whether the scaler found a gradient that is not finite


class Listener(Protocol):
    def around_backward(self, losses: Any, is_last: bool) -> AbstractContextManager[None]: ...
    def before_update(self, end: StepEnd) -> None: ...
    def after_update(self) -> None: ...


class StepWatch:
    """Calls `before_update` once in each step, or after each evaluation of a closure."""

    def __init__(self, optimizer: Optimizer, scaler: GradScaler | None, listener: Listener) -> None:
        self._optimizer, self._scaler, self.listener = optimizer, scaler, listener
        self._stepping: GradScaler | None = None  # the one whose `step` is running
        self._is_open = False  # from the optimizer's first hook to its last
        self._handles = [
            optimizer.register_step_pre_hook(self._before_update),
            optimizer.register_step_post_hook(self._after_update),
        ]
        with _lock:
            if not _watches:
                _patch(GradScaler, "step", _reporting_step)
                _patch(torch.autograd, BACKWARD_NAME, _reporting_backward)
            _watches.append(self)

    def close(self) -> StepEnd:
        """Removes the hooks, and returns what is known of a step that was left unfinished."""
        for handle in self._handles:
            handle.remove()
        with _lock:
            _watches.remove(self)
            if not _watches:
                _patches.close()
        return StepEnd(self._scaler, False)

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
            self.listener.before_update(StepEnd(scaler, True))
        self._is_open = False
        self.listener.after_update()
        return result

    def _before_update(self, optimizer: Optimizer, args: Any, kwargs: Any) -> Any:
        self._is_open, check = True, self.listener.before_update
        if self._stepping is not None:  # a fused optimizer is called even to skip
            return check(StepEnd(self._stepping, getattr(optimizer, "found_inf", False)))
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        if not callable(closure):
            return check(StepEnd(None, None))

        def checked() -> Any:
            loss = closure()
            check(StepEnd(None, None))
            return loss

        if "closure" in kwargs:
            return args, kwargs | {"closure": checked}
        return (args[0], checked, *args[2:]), kwargs

    @never_compiled
    def _after_update(self, *_: object) -> None:
        """Ends the step once, though a subclass that calls `super().step` fires hooks twice."""
        if self._is_open and self._stepping is None:
            self._is_open = False
            self.listener.after_update()


def inner_optimizer(optimizer: Any) -> Any:
    """Returns the optimizer inside a `Stepper`, or the wrapper of Lightning or Accelerate."""
    inner = getattr(optimizer, "optimizer", None)
    return inner_optimizer(inner) if isinstance(inner, Optimizer) else optimizer


def _patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    _patches.callback(setattr, owner, name, original)
    setattr(owner, name, patched)


@never_compiled
def _reporting_backward(backward: Any, losses: Any, /, *args: Any, **kwargs: Any) -> Any:
    with ExitStack() as stack:
        for watch in tuple(_watches):
            is_last = kwargs.get("accumulate_grad", False)  # or it is `torch.autograd.grad`
            stack.enter_context(watch.listener.around_backward(losses, is_last))
        return backward(losses, *args, **kwargs)


def _reporting_step(
    step: Any, scaler: GradScaler, /, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    run = functools.partial(step, scaler, optimizer, *args, **kwargs)
    for watch in tuple(_watches):
        run = functools.partial(watch.scaled_step, scaler, optimizer, run)
    return run()
