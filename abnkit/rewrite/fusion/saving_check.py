"""Says so, once, when most of a converted model's norms have stopped saving memory."""

import sys
import threading
import traceback
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from abnkit._torch_private import in_backward
from abnkit.remat.scope import may_be_run_again
from abnkit.rewrite._private import has_global_hooks

_thread = threading.local()


def note_call(record: Any, is_cut_off: bool) -> None:
    """`is_cut_off` if a hook, or code that is not followed, stood between it and what follows."""
    # A checkpointed segment holds nothing either way.
    if (calls := getattr(_thread, "calls", None)) is not None and not may_be_run_again():
        calls.append(record if is_cut_off else None)


@contextmanager
def uncounted() -> Iterator[None]:
    """For norms that were excluded on purpose."""
    calls, _thread.calls = getattr(_thread, "calls", None), []
    try:
        yield
    finally:
        _thread.calls = calls


class SavingCheck(AbstractContextManager[None]):
    """Around an outermost call."""

    def __enter__(self) -> None:
        self._is_outermost = getattr(_thread, "calls", None) is None and not in_backward()
        if self._is_outermost:
            _thread.calls = []

    def __exit__(self, error: type | None, *_: object) -> None:
        if not self._is_outermost:
            return
        calls, _thread.calls = _thread.calls, None
        cut_off = [record for record in calls if record is not None]
        is_lost = error is None and 2 * len(cut_off) > len(calls)
        if is_lost and not any(record.has_warned for record in cut_off):
            for record in cut_off:
                record.has_warned = True
            warnings.warn(_message(len(cut_off), len(calls)), stacklevel=users_level())


def _message(cut_off: int, calls: int) -> str:
    if has_global_hooks():
        cause = "a global module hook has to see every layer's output"
        cure = "Remove that hook, which a profiler or a FLOP counter may have set"
    else:
        cause = "hooks, wrappers or code that abnkit cannot follow stand around them"
        cure = "abnkit.summary(model) names each cause. Put hooks and wrappers on whole blocks"
    return (
        f"This converted model is saving little memory: {cut_off} of its {calls} norm calls were "
        f"not fused, because {cause}. Results are right. {cure}."
    )


def users_level() -> int:
    """Of the nearest caller outside abnkit and PyTorch."""
    for level, (frame, _) in enumerate(traceback.walk_stack(sys._getframe(1)), 1):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("abnkit", "torch"):
            return level
    return 1
