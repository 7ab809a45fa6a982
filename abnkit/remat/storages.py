"""Which storages backward relies on, and what to do before one is written.

Going by storage finds a tensor's views too. Each `before_` function takes any alias.
"""

import weakref

from torch import Tensor, UntypedStorage

from abnkit._torch_private import storage_of
from abnkit.remat.recipes import Checked, Output, Shared

_outputs: "weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Output]]"
_sources: "weakref.WeakKeyDictionary[UntypedStorage, list[weakref.ref[Checked | Shared]]]"
_outputs, _sources = weakref.WeakKeyDictionary(), weakref.WeakKeyDictionary()
_exposed: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()
_uncounted: "weakref.WeakSet[UntypedStorage]" = weakref.WeakSet()


def add_output(tensor: Tensor, output: Output) -> None:
    _outputs[tensor.untyped_storage()] = weakref.ref(output)


def add_source(tensor: Tensor, source: Checked | Shared) -> None:
    """A tensor that one of our layers saves, and that stock operations might not have."""
    if (storage := storage_of(tensor)) is None:
        return
    if storage in _exposed:
        source.preserve(storage)
    else:
        alive = [other for other in _sources.get(storage, ()) if other()]
        _sources[storage] = [*alive, weakref.ref(source)]


def output_at(tensor: Tensor) -> Output | None:
    storage = storage_of(tensor)
    found = None if storage is None else _outputs.get(storage)
    return None if found is None else found()


def is_exposed(tensor: Tensor) -> bool:
    return storage_of(tensor) in _exposed


def before_write(tensor: Tensor) -> None:
    if (storage := storage_of(tensor)) is None:
        return
    for found in _sources.pop(storage, ()):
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
        _exposed.add(storage)
        _uncounted.add(storage)
        before_write(tensor)


def before_foreign_code(tensor: Tensor) -> None:
    """For code that may reach an extension, whose writes nothing sees. Later readers save it."""
    if output := output_at(tensor):
        output.recipe = None
