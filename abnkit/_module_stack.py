"""Tracks which modules are running on each thread, for the profiler, tracer and planner.

While one of those is on, `Module._call_impl` keeps the stack. Global hooks would not do: they run
before a module's own forward hooks, so what those compute or raise would go to its parent.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import nn

from abnkit._torch_private import backward_id, replace_module_call


class _Thread(threading.local):
    def __init__(self) -> None:
        # Each entry is a running module, and the id of the backward pass that called it.
        self.stack: list[tuple[nn.Module, int]] = []
        # This holds the latest error's id, and the stack where it was raised.
        self.failure: tuple[int, list[tuple[nn.Module, int]]] = (0, [])


_thread, _lock, _instruments = _Thread(), threading.Lock(), 0
_original_call: Any = None
_listeners: list[Callable[[nn.Module, Any], None]] = []


@contextmanager
def tracking_modules(*on_return: Callable[[nn.Module, Any], None]) -> Iterator[None]:
    """Tracks modules inside the block. Each of `on_return` gets a finished call and its result."""
    global _instruments, _original_call
    with _lock:
        _instruments += 1
        _listeners.extend(on_return)
        if _instruments == 1:
            _original_call = replace_module_call(_tracked_call)
            vars(_tracked_call)["__wrapped__"] = _original_call
    try:
        yield
    finally:
        _thread.failure = (0, [])
        with _lock:
            _instruments -= 1
            for listener in on_return:
                _listeners.remove(listener)
            if _instruments == 0:
                replace_module_call(_original_call)


def running_modules() -> list[nn.Module]:
    """Returns the running modules, innermost first.

    In a backward pass, these are only the ones that it has called, as a checkpoint does.
    """
    now = backward_id()
    return [module for module, backward in reversed(_thread.stack) if backward == now]


def modules_that_raised(error: BaseException, in_backward: bool) -> list[nn.Module]:
    """Returns the modules that were running where `error` was raised."""
    known, stack = _thread.failure
    stack = stack if known == id(error) else []
    return [module for module, backward in reversed(stack) if (backward != -1) == in_backward]


def _tracked_call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return _original_call(module, *args, **kwargs)
    with _Running(module):
        result = _original_call(module, *args, **kwargs)
    for listener in tuple(_listeners):
        listener(module, result)
    return result


class _Running(AbstractContextManager[None]):
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __enter__(self) -> None:
        _thread.stack.append((self._module, backward_id()))
        _thread.failure = (0, [])

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and _thread.failure[0] != id(error):
            _thread.failure = id(error), list(_thread.stack)
        _thread.stack.pop()
