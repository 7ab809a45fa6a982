"""Loads a library from the cache, building it first if no process has."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from abnkit.jit import cache
from abnkit.jit.builder import Tools, announce, build, recorded_failure
from abnkit.jit.cache import Entry
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec

_LONGEST_WAIT_SECONDS = 1800


def load(spec: BuildSpec) -> Path:
    """Loads the library for `spec` and returns its path, or raises BuildError."""
    try:
        entry = cache.entry_for(spec.key)
        cached = entry.library()
        if cached is not None:
            try:
                torch.ops.load_library(cached)
                return cached
            except OSError as error:
                announce(f"the cached library does not load ({error.__cause__ or error})")
        library = _build_once(spec, Entry(cache.writable_root() / spec.key), unusable=cached)
        torch.ops.load_library(library)
    except OSError as error:
        raise BuildError(
            f"{error.__cause__ or error}. Set ABNKIT_CACHE to a folder that has room, "
            "supports file locks and is not mounted noexec"
        ) from error
    return library


def rebuild(spec: BuildSpec) -> Path:
    """Builds afresh, for later processes. The cached library stays if the build fails."""
    entry = Entry(cache.writable_root() / spec.key)
    with _locked(entry):
        return build(spec, entry, Tools.for_spec(spec))


def clear_cache() -> int:
    """Removes every build, waiting for any that is running. Returns how many there were."""
    entries = cache.entries()
    for entry in entries:
        with _locked(entry), suppress(FileNotFoundError):
            entry.remove()
    return len(entries)


def _build_once(spec: BuildSpec, entry: Entry, unusable: Path | None) -> Path:
    """Lets one of several processes build. The others get its library, or its error."""
    with _locked(entry):
        library = entry.library()
        if library is not None and library != unusable:
            return library
        tools = Tools.for_spec(spec)
        if (failure := entry.failure(tools.fingerprint)).exists():
            raise recorded_failure(failure)
        return build(spec, entry, tools)


@contextmanager
def _locked(entry: Entry) -> Iterator[None]:
    """Holds the entry's lock. The operating system releases it if its holder dies."""
    import filelock  # This is imported late, since loading a cached library needs no lock.

    lock = filelock.FileLock(entry.lock)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        announce("waiting for another process to compile the kernels")
        try:
            lock.acquire(timeout=_LONGEST_WAIT_SECONDS)
        except filelock.Timeout:
            raise BuildError(
                f"another process has held {entry.lock} for {_LONGEST_WAIT_SECONDS} s. "
                "Stop it, or set ABNKIT_CACHE to another folder"
            ) from None
    try:
        yield
    finally:
        lock.release()
