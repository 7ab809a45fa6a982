"""Finds the modules that `convert` is told to leave out."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase

from torch import nn

Exclude = str | Iterable[str] | Callable[[str, nn.Module], object] | None


def excluded_modules(model: nn.Module, exclude: Exclude) -> dict[nn.Module, str]:
    """Returns the excluded modules and their children, each with one of its names."""
    if exclude is None:
        return {}
    modules = dict(model.named_modules(remove_duplicate=False))
    if isinstance(exclude, nn.Module | type) or not isinstance(exclude, Iterable | Callable):
        raise _wrong_kind(exclude)
    if callable(exclude):
        if not (names := [name for name, module in modules.items() if exclude(name, module)]):
            raise ValueError("abnkit.convert: the function in exclude is true of no module")
    else:
        patterns = [exclude] if isinstance(exclude, str) else exclude
        names = [name for pattern in patterns for name in _matching(pattern, modules)]
    return {part: path for name in names for path, part in modules[name].named_modules(prefix=name)}


def _matching(pattern: object, modules: dict[str, nn.Module]) -> list[str]:
    if not isinstance(pattern, str):
        raise _wrong_kind(pattern)
    if names := [name for name in modules if name == pattern or fnmatchcase(name, pattern)]:
        return names
    near = get_close_matches(pattern, modules, n=3)
    hint = (
        f"Did you mean {', '.join(map(repr, near))}?"
        if near
        else "Names are as in named_modules()."
    )
    raise ValueError(f"abnkit.convert: {pattern!r} in exclude matches no module. {hint}")


def _wrong_kind(given: object) -> TypeError:
    got = f"the class {given.__name__}" if isinstance(given, type) else type(given).__name__
    return TypeError(
        "abnkit.convert: exclude takes module names, glob patterns, or a function of "
        f"(name, module), got {got}"
    )
