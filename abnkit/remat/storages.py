"""Which storages backward relies on, and what to do before one is written.

Going by storage finds a tensor's views too. Each `before_` function takes any alias.
"""

import weakref
from collections.abc import Callable
from functools import partial
from operator import call

from torch import Tensor, UntypedStorage

from abnkit._torch_private import storage_of
from abnkit.remat.recipes import Checked, Output, Shared

# By the storage's id, with a reference to it that removes the entry. Every call looks here.
_outputs: dict[int, tuple[weakref.ref[Output], object]] = {}
_sources: dict[int, tuple[list[weakref.ref[Checked | Shared]], object]] = {}
_exposed: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()
_uncounted: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()
exposure_watchers: list[Callable[[UntypedStorage], None]] = []


def add_output(tensor: Tensor, output: Output) -> None:
    storage, found = tensor.untyped_storage(), weakref.ref(output)
    if (key := id(storage)) in _outputs:
        _drop_output(key)
    _outputs[key] = found, weakref.ref(storage, partial(_drop_output, key))
    if output.span is not None:
        output.span.outputs.append(found)


def _drop_output(key: int, *_: object) -> None:
    # A recipe that has found no reader may hold a residual that nothing else needs.
    if (entry := _outputs.pop(key, None)) and (output := entry[0]()):
        output.recipe = None


def add_source(tensor: Tensor, source: Checked | Shared) -> None:
    """A tensor that one of our layers saves, and that stock operations might not have."""
    if (storage := storage_of(tensor)) is None:
        return
    if storage in _exposed:
        source.preserve(storage)
    else:
        key = id(storage)
        others, reference = _sources.get(key) or (
            [],
            weakref.ref(storage, partial(_sources.pop, key)),
        )
        _sources[key] = [*filter(call, others), weakref.ref(source)], reference


def output_at(tensor: Tensor) -> Output | None:
    entry = _outputs.get(id(storage_of(tensor))) if _outputs else None
    return None if entry is None else entry[0]()


def is_exposed(tensor: Tensor) -> bool:
    return bool(_exposed) and storage_of(tensor) in _exposed


def before_write(tensor: Tensor) -> None:
    if not (_sources or _outputs) or (storage := storage_of(tensor)) is None:
        return
    for found in _sources.pop(id(storage), [()])[0]:
        if source := found():
            source.preserve(storage)
    if storage in _uncounted and (output := output_at(tensor)):
        output.expose(storage)


def before_uncounted_alias(tensor: Tensor) -> None:
    """For one such as `.data`, whose writes no version counter of ours shows."""
    if (storage := storage_of(tensor)) is not None:
        _uncounted.add(storage)


def before_exposure(tensor: Tensor) -> None:
    """For a way to write at any time from now on, such as NumPy or a pointer."""
    if (storage := storage_of(tensor)) is not None:
        for watcher in exposure_watchers:
            watcher(storage)
        _exposed.add(storage)
        _uncounted.add(storage)
        before_write(tensor)


def before_foreign_code(tensor: Tensor) -> None:
    """For code that may reach an extension, whose writes nothing sees. Later readers save it."""
    if output := output_at(tensor):
        output.recipe = None
