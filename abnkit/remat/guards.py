"""`recompute` for a converted model, which has to be right whatever its code does to a tensor.

Version counters miss `.data`, NumPy and raw pointers, so a `TorchFunctionMode` looks at each call
instead. It also installs the saved-tensor hooks for that call alone, since `torch.func` refuses to
start while any are installed.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abnkit import _torch_private as private
from abnkit.remat import storages
from abnkit.remat.recipes import Span
from abnkit.remat.scope import Scope, active_scope, enclosing_hooks, unpack

# After these, a tensor's memory can be written with no call that the guard sees.
_EXPOSING = {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr"}
# These make an alias with a version counter of its own.
_ALIASING = {"data", "set_", "new", "_unsafe_view"}
_ALIASING |= {"unsafe_chunk", "unsafe_split", "unsafe_split_with_sizes"}
# Mostly asked for by code that counts bytes, which must not make the layers copy anything.
_STORAGES = {"untyped_storage", "storage", "_typed_storage"}
_IN_PLACE_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor lshift rshift"
_WRITING = {"__setitem__", *(f"__i{name}__" for name in _IN_PLACE_OPERATORS.split())}
_NOT_WRITING = {"requires_grad_", "detach_", "share_memory_"}
_FOR_EVERY_ARGUMENT = {
    "exposes": storages.before_exposure,
    "aliases": storages.before_uncounted_alias,
    "gives storage": storages.before_foreign_code,
}
_NOTHING: AbstractContextManager[Any] = nullcontext()


class Guard(TorchFunctionMode):
    """Sees the model's operations, and none of abnkit's own."""


class WriteGuard(Guard):
    def __init__(self, scope: Scope) -> None:
        self.use(scope, private.saved_tensor_hooks())

    def use(self, scope: Scope, base: private.Hooks | None) -> None:
        self.scope, self.base = scope, base

    def applies(self) -> bool:
        """Hooks that the model has installed since, such as a checkpoint's, take over."""
        return private.saved_tensor_hooks() == self.base and private.saved_tensor_hooks_allowed()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **kwargs)
        effect = _effect_of(func)
        if effect == "describes":
            return func(*args, **kwargs)
        if effect in _FOR_EVERY_ARGUMENT:
            for tensor in tensors_among(*args, *kwargs.values()):
                _FOR_EVERY_ARGUMENT[effect](tensor)
        elif effect == "writes" or kwargs.get("inplace") or "out" in kwargs:
            written = kwargs["out"] if "out" in kwargs else next(iter((*args, *kwargs.values())))
            for tensor in tensors_among(written):
                storages.before_write(tensor)
        if not self.applies():
            return func(*args, **kwargs)
        private.push_hooks(self.scope, unpack)
        try:
            return func(*args, **kwargs)
        finally:
            private.pop_hooks()


def tensors_among(*items: Any, depth: int = 3) -> Iterator[Tensor]:
    for item in items:
        if issubclass(type(item), Tensor):  # a proxy may only claim to be one
            yield item
        elif depth and issubclass(type(item), list | tuple | dict):
            parts = dict.values(item) if isinstance(item, dict) else item
            yield from tensors_among(*parts, depth=depth - 1)


@lru_cache(maxsize=4096)
def _effect_of(func: Any) -> str:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_property = name in ("__get__", "__set__")
    if is_property:
        name = _property_name(func.__self__)
    # An extension's op does not count its writes, and may write to any argument.
    if name in _EXPOSING or private.is_mutating_extension(func):
        return "exposes"
    if name in _ALIASING or name in _STORAGES:
        return "aliases" if name in _ALIASING else "gives storage"
    if is_property:
        return "describes"
    in_place = name.endswith("_") and not name.endswith("__") and name not in _NOT_WRITING
    return "writes" if in_place or name in _WRITING else "reads"


def _property_name(descriptor: Any) -> str:
    return str(getattr(getattr(descriptor, "fget", descriptor), "__name__", ""))


def active_guard() -> WriteGuard | None:
    for mode in private.function_modes():
        if type(mode) is WriteGuard:
            return mode
    return None


class GuardedRecompute(AbstractContextManager[None]):
    """Once it ends, writes go unseen again, so later readers save its outputs as they are."""

    def __init__(
        self,
        bits: int | None,
        make: Callable[[int | None, private.Hooks | None, Span | None], Scope] | None = None,
    ) -> None:
        self._guard, enclosing = active_guard(), active_scope()
        if self._guard is not None and self._guard.applies():
            enclosing = self._guard.scope
        self._span = Span() if enclosing is None else None
        outer, span = enclosing_hooks(), enclosing.span if enclosing else self._span
        if make is None and enclosing is not None:
            self._scope = enclosing.inner(bits, outer)
        else:
            self._scope = (make or Scope)(bits, outer, span)

    def __enter__(self) -> None:
        if self._guard is None:
            self._own = WriteGuard(self._scope).__enter__()
        else:
            self._before = self._guard.scope, self._guard.base
            self._guard.use(self._scope, private.saved_tensor_hooks())

    def __exit__(self, *error: Any) -> None:
        if self._guard is None:
            self._own.__exit__(*error)
        else:
            self._guard.use(*self._before)
        if self._span is not None:
            self._span.close()


def unguarded() -> AbstractContextManager[Any]:
    """For abnkit's own code, with the saved-tensor hooks installed throughout."""
    if torch.compiler.is_compiling():
        return nullcontext()
    return _Unguarded() if private.count_function_modes() else _NOTHING


class _Unguarded(AbstractContextManager[None]):
    __slots__ = ("_modes", "_saves")

    def __enter__(self) -> None:
        self._modes, self._saves = [private.pop_function_mode()], False
        while private.count_function_modes():
            self._modes.insert(0, private.pop_function_mode())
        for mode in self._modes:
            if type(mode) is WriteGuard:
                if mode.applies():
                    private.push_hooks(mode.scope, unpack)
                    self._saves = True
            elif not isinstance(mode, Guard):
                private.push_function_mode(mode)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._saves:
            private.pop_hooks()
        while private.count_function_modes():
            private.pop_function_mode()
        for mode in self._modes:
            private.push_function_mode(mode)
