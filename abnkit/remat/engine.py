"""Loads the engine in kernels/engine, which is built when it is first needed."""

import functools
import importlib.util
import threading
import warnings
from collections.abc import Callable
from types import NoneType
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.jit import loader
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import engine_spec
from abnkit.ops import groups
from abnkit.ops.backends import backend_for
from abnkit.remat._private import pass_higher_order_ops

# The compiled module, once it is loaded. kernels/engine/module.cpp defines what it offers.
library: Any = None
failure: BuildError | None = None

# Returns the tape that records this thread's ops now, or None. Every call of a layer asks.
current_tape: Callable[[], Any] = NoneType

_loading = threading.Lock()  # replicas may need the engine at the same moment
_has_warned = False


def load() -> bool:
    """Builds or loads the engine at the first call, and returns whether there is one."""
    global library, failure, current_tape
    if library is None and failure is None:
        with _loading:
            try:
                library = library or _import()
                current_tape = library.current_tape
            except BuildError as error:
                failure = error
    return library is not None


def require() -> None:
    if not load():
        raise RuntimeError(
            f"A memory budget needs abnkit's C++ engine, which cannot be built: {failure}. "
            "Install a C++20 compiler and Python's headers, or use no budget."
        )


def load_or_warn() -> bool:
    global _has_warned
    if not load() and not _has_warned:
        _has_warned = True
        warnings.warn(
            "abnkit.convert and abnkit.recompute save no memory here, because their C++ engine "
            f"cannot be built: {failure}. Results are right.",
            stacklevel=1,
        )
    return library is not None


def _import() -> Any:
    build = engine_spec()
    spec = importlib.util.spec_from_file_location(build.name, loader.load(build))
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.configure(nn.Parameter, _kernels_for)
    pass_higher_order_ops("DeferredInit")
    _write_before_giving_storage(module.write_if_waiting)
    return module


def _write_before_giving_storage(write_if_waiting: Callable[[Tensor], None]) -> None:
    """Has `untyped_storage()` write a norm's output that is still waiting for its activation.

    No op or barrier shows that call, and Python refuses to copy or pickle a storage with no memory.
    """
    original = Tensor.untyped_storage

    @functools.wraps(original)
    def untyped_storage(self: Tensor) -> torch.UntypedStorage:
        write_if_waiting(self)
        return original(self)

    Tensor.untyped_storage = untyped_storage  # type: ignore[method-assign, assignment]


def _kernels_for(device: torch.device, grouped: bool) -> Any:
    """Names the ops that run norms on `device`. The engine asks once in each forward pass."""
    if device.type == "meta":
        return library.Kernels("abnkit", grouped, False)
    backend = backend_for(device)
    op = (groups.FAMILY.on(device) if grouped else backend.kernels).rebuild
    # The reference's ops are Python functions, which the engine reaches through `abnkit::`.
    return library.Kernels(getattr(op, "namespace", "abnkit"), grouped, backend.saves_sides)
