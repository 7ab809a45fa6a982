"""Reads a function's or dataclass's signature, and turns text or TOML values into its arguments.

A parameter is a str, int, float, bool, Path or Literal, a `tuple[..., ...]` of one of those, or
any of them `| None`. `Annotated` may add a `Range` for a number, a `Reader`, and a string of help.
"""

import difflib
import functools
import inspect
import math
import os
import pkgutil
import re
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import torch

from abnkit.lab.common.errors import InputError

Choice = TypeVar("Choice")
Run = TypeVar("Run", bound=Callable[..., Any])

DTYPES = {name: getattr(torch, name) for name in ("float16", "bfloat16", "float32", "float64")}
_SYNONYMS = {
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp64", "f64", "double"), "float64"),
}
# Users may write each of these names in either way.
_OTHER_SPELLINGS = {"resolution": "size"} | {
    name: other
    for pair in (("dtype", "dtypes"), ("method", "methods"), ("policy", "policies"))
    for name, other in (pair, pair[::-1])
}
_EXPECTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a finite number",
    str: "text",
    Path: "a path",
}


@dataclass(frozen=True)
class Range:
    """Limits the values that a number may take. Both ends are allowed."""

    low: float = -math.inf
    high: float = math.inf

    def __str__(self) -> str:
        low, high = (f"{end:,}" for end in (self.low, self.high))
        return f"at least {low}" if self.high == math.inf else f"from {low} to {high}"


Count = Annotated[int, Range(1)]


@dataclass(frozen=True)
class Reader:
    """Reads a parameter that has a syntax of its own."""

    read: Callable[[Any], Any]  # must return a JSON value, and accept its own result
    is_several: Callable[[list[Any]], bool] = bool  # whether a list in a grid means several cells


@dataclass(frozen=True)
class Parameter:
    name: str
    default: Any  # inspect.Parameter.empty if it must be given
    kind: type = str  # the type of one value: str, int, float, bool or Path
    choices: tuple[Any, ...] = ()
    many: bool = False  # it takes a tuple
    optional: bool = False  # it takes None
    range: Range | None = None
    help: str = ""
    reader: Reader | None = None

    @property
    def required(self) -> bool:
        return self.default is inspect.Parameter.empty

    def convert(self, value: object) -> Any:
        """Returns the argument that `value` means. A tuple may come as one value or as `"a,b"`."""
        if self.optional and (value is None or (isinstance(value, str) and _fold(value) == "none")):
            return None
        if self.reader is not None:
            return self.reader.read(value)
        if not self.many:
            return self.convert_one(value)
        parts = [part for item in as_list(value) for part in self._split(item)]
        if not parts and self.default != ():
            raise InputError(f"{self.name} needs at least one value")
        return tuple(map(self.convert_one, parts))

    def convert_one(self, value: object) -> Any:
        if self.choices and self.kind is str:
            return one_of(self.name, value, self.choices)
        if self.name == "device":
            return checked_device(value)
        result = _read(self.kind, value)
        if result is None:
            raise InputError(f"{self.name} must be {_EXPECTED[self.kind]}, got {value!r}")
        if self.range and not self.range.low <= result <= self.range.high:
            raise InputError(f"{self.name} must be {self.range}, got {value!r}")
        return one_of(self.name, result, self.choices) if self.choices else result

    def _split(self, item: object) -> list[object]:
        if not isinstance(item, str) or self.kind is Path:
            return [item]
        if self.kind in (int, float) and re.fullmatch(r"-?\d{1,3}(,\d{3})+", item.strip()):
            raise InputError(
                f"{self.name}: {item!r} could be one number or several. Write numbers without "
                "commas in them, and put a space between two"
            )
        return [part.strip() for part in item.split(",") if part.strip()]


def as_list(value: object) -> list[Any]:
    """Returns the items of `value`, or a list of it alone if it is a single value."""
    listed = isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    return list(value) if listed else [value]  # type: ignore[call-overload]


def other_spellings(names: Iterable[str]) -> dict[str, str]:
    """Maps each alternative spelling to its name, unless the spelling is a name itself."""
    names = list(names)
    others = {_OTHER_SPELLINGS[name]: name for name in names if name in _OTHER_SPELLINGS}
    return {other: name for other, name in others.items() if other not in names}


def own_name(what: str, key: object, names: Iterable[str]) -> str:
    """Returns the parameter or column that `key` names, in either of its spellings."""
    names = list(names)
    return other_spellings(names).get(_fold(key)) or one_of(what, key, names)


def parameters_of(run: Callable[..., Any]) -> dict[str, Parameter]:
    """Returns every parameter but `progress`, in the signature's order."""
    listed = {n: p for n, p in inspect.signature(run).parameters.items() if n != "progress"}
    return parameters_in(listed, getattr(inspect.unwrap(run), "__globals__", {}))


def parameters_in(
    listed: Mapping[str, inspect.Parameter], namespace: dict[str, Any] | None = None
) -> dict[str, Parameter]:
    # Only these annotations are evaluated: the others may name types that were never imported.
    holder = types.SimpleNamespace(__annotations__={n: p.annotation for n, p in listed.items()})
    hints = typing.get_type_hints(holder, namespace or {}, include_extras=True)
    return {name: _parameter(name, p.default, hints[name]) for name, p in listed.items()}


def named(table: object, valid: Iterable[str], what: str = "key") -> dict[str, Any]:
    """Returns a table's entries, with each key replaced by the valid name that it spells."""
    if not isinstance(table, Mapping):
        raise InputError(f"expected a table of keys and values, got {table!r}")
    entries: dict[str, Any] = {}
    for key, value in table.items():
        name = own_name(what, re.sub(r"\s+", "_", str(key).strip()), valid)
        if name in entries:
            raise InputError(f"{name} is given twice")
        entries[name] = value
    return entries


def checked_arguments(run: Callable[..., Any], values: object) -> dict[str, Any]:
    """Returns the values under the parameters' own names and types. It adds no defaults."""
    parameters = parameters_of(run)
    given = named(values, parameters, "parameter")
    arguments = {name: parameters[name].convert(value) for name, value in given.items()}
    if missing := [n for n, p in parameters.items() if p.required and n not in arguments]:
        raise InputError(f"{' and '.join(missing)} must be given")
    return arguments


def checked(run: Run) -> Run:
    """Makes a study check its arguments from Python in the same way as those from flags."""

    @functools.wraps(run)
    def checked_run(**values: Any) -> Any:
        progress = {"progress": values.pop("progress")} if "progress" in values else {}
        return run(**checked_arguments(run, values), **progress)

    return typing.cast(Run, checked_run)


def one_of(
    what: str, value: object, valid: Iterable[Choice], *, exact: bool = False, otherwise: str = ""
) -> Choice:
    """Returns the valid name that `value` spells. Unless `exact`, it ignores case and `-`/`_`."""
    fold, cutoff = (str, 0.6) if exact else (_fold, 0.5)
    by_spelling = {fold(choice): choice for choice in valid}
    if fold(value) in by_spelling:
        return by_spelling[fold(value)]
    synonyms = {word: by_spelling[name] for word, name in _SYNONYMS.items() if name in by_spelling}
    known = by_spelling | synonyms
    nearest = difflib.get_close_matches(fold(value).lower(), known, n=1, cutoff=cutoff)
    hint = f" Did you mean {known[nearest[0]]!r}?" if nearest else ""
    choices = ", ".join(map(str, by_spelling.values()))
    raise InputError(f"unknown {what} {value!r}.{hint} Choose from {choices}{otherwise}")


def load_object(name: str, what: str) -> Any:
    """Imports `package.module:name`. An error message calls the object `what`."""
    module, _, attribute = name.rpartition(":")
    module = module.removesuffix(".py").removeprefix("./").replace("/", ".")
    try:
        return pkgutil.resolve_name(f"{module}:{attribute}")
    except Exception as error:
        raise InputError(f"cannot load {what}: {type(error).__name__}: {error}") from error


def checked_device(value: object) -> str:
    name = str(value).strip().lower()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name != "cpu" and ("cuda:0" if name == "cuda" else name) not in gpus:
        raise InputError(f"device {name!r} is not available; there is {', '.join(['cpu', *gpus])}")
    return name


def _parameter(name: str, default: object, hint: Any) -> Parameter:
    parameter = _described(Parameter(name, default), hint)
    if parameter.kind not in _EXPECTED and parameter.reader is None:
        raise TypeError(f"the parameter {name} has a type that cannot be read from text: {hint}")
    if name in ("dtype", "dtypes") and not parameter.choices:
        return replace(parameter, choices=tuple(DTYPES))
    if name == "seed" and parameter.range is None:
        return replace(parameter, range=Range(0, 2**32 - 1))
    return parameter


def _described(parameter: Parameter, hint: Any) -> Parameter:
    origin, inner = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        parameter = _described(parameter, inner[0])
        for extra in inner[1:]:
            if isinstance(extra, Range):
                parameter = replace(parameter, range=extra)
            elif isinstance(extra, Reader):
                parameter = replace(parameter, reader=extra)
            elif isinstance(extra, str):
                parameter = replace(parameter, help=extra)
        return parameter
    if origin in (typing.Union, types.UnionType):
        options = [option for option in inner if option not in (types.NoneType, torch.device)]
        widest = next((o for o in options if o is Path or typing.get_origin(o) is tuple), None)
        return _described(
            replace(parameter, optional=types.NoneType in inner), widest or options[0]
        )
    if origin is tuple:
        return _described(replace(parameter, many=True), inner[0])
    if origin is Literal:
        return replace(parameter, kind=type(inner[0]), choices=inner)
    return replace(parameter, kind=hint)


@functools.cache
def _validator(kind: type) -> Callable[[object], Any]:
    # This is imported late, so that `abnkit bench` runs without pydantic.
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(kind, config=ConfigDict(allow_inf_nan=False)).validate_python


def _read(kind: type, value: object) -> Any:
    """Returns `value` as a `kind`, or None if it cannot mean one."""
    if isinstance(value, str):
        value = value.strip()
        if kind is Path and not value:
            return None
        if kind is int and "e" in value.lower():  # as in 1e6
            value = _read(float, value)
    if isinstance(value, bool) and kind is not bool:
        return None
    with suppress(ValueError):
        result = _validator(kind)(value)
        return Path(os.path.expanduser(result)) if kind is Path else result
    return None


def _fold(name: object) -> str:
    spelling = str(name).strip().casefold().replace("_", "-").removeprefix("torch.")
    return _SYNONYMS.get(spelling, spelling)
