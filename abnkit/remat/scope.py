"""Begins and ends a tape that has no budget, or joins the tape that is running.

A tape is the engine's record of a forward pass, from which backward recomputes tensors.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from abnkit import _torch_private as private
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat import engine


def check_bits(bits: object) -> None:
    if bits is not None and (isinstance(bits, float) or bits != 8):
        raise ValueError(
            f"bits must be None, for exact gradients, or 8, for approximate ones, got {bits!r}"
        )


class Taped(AbstractContextManager[None]):
    """Joins the tape that is running, or else begins one."""

    def __init__(self, bits: int | None) -> None:
        self._bits = bits or 0
        # Each entry is a tape, and its earlier `bits` if it was running already.
        self._entered: list[tuple[Any, int | None]] = []

    def __enter__(self) -> None:
        tape, outer_bits = engine.current_tape(), None
        if tape is not None:
            outer_bits, tape.bits = tape.bits, self._bits
        elif not (plain_ops_needed() or is_checkpointed()) and engine.load_or_warn():
            tape = new_tape(self._bits)
            tape.begin()
        self._entered.append((tape, outer_bits))

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        tape, outer_bits = self._entered.pop()
        if outer_bits is not None:
            tape.bits = outer_bits
        elif tape is not None:
            tape.leave()
            tape.seal([])


def new_tape(bits: int | None) -> Any:
    """Makes a tape, which hands what it keeps to any saved-tensor hooks that are installed."""
    return engine.library.Tape(bits or 0, private.saved_tensor_hooks())


def same_recompute() -> Callable[[], AbstractContextManager[None]]:
    """Returns a function whose context manager repeats this thread's `recompute`, if any.

    Use it on another thread, or under other saved-tensor hooks.
    """
    tape = engine.current_tape()
    bits = None if tape is None else tape.bits
    return lambda: nullcontext() if bits is None else Taped(bits)


def is_checkpointed() -> bool:
    """Whether a non-reentrant checkpoint is running, in forward or in its recomputation.

    It runs its segment twice and must find the same tensors saved, so the engine stays out.
    """
    hooks = private.saved_tensor_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint"


def may_be_run_again() -> bool:
    """Whether this is a checkpointed segment, which needs its input again to recompute."""
    return private.in_backward() or private.in_custom_function() or is_checkpointed()
