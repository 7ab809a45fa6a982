"""Reads a workload's shape and model arguments, from a flag, a sweep file or Python."""

import ast
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Parameter, Range, Reader, as_list

_TIMES = re.compile("[xX\u00d7]")
_SIDES = Parameter("shape", (), int, many=True, range=Range(1))
_WORDS = {"true": True, "false": False, "none": None, "null": None}


def read_shape(given: object) -> tuple[int, ...] | str:
    """Returns a list of numbers as a tuple, and one sample's shape as text such as "3x32x32"."""
    items = as_list(given)
    with suppress(InputError):
        if len(items) == 1 and isinstance(items[0], str) and _TIMES.search(items[0]):
            return shape_text(map(_SIDES.convert_one, _TIMES.split(items[0])))
        parts = [p for i in items for p in (re.split(r"[\s,]+", i) if isinstance(i, str) else [i])]
        return tuple(_SIDES.convert_one(part) for part in parts if part != "")
    raise InputError(
        "shape must be one sample's, like 3x32x32, or the batch's, like 8 3 32 32, with every "
        f"number at least 1; got {' '.join(map(str, items))!r}"
    )


def shape_text(sides: Iterable[int]) -> str:
    return "x".join(map(str, sides))


def batch_and_sample(
    shape: object, batch: int | None, *, lone_is_sample: bool
) -> tuple[int | None, tuple[int, ...] | None]:
    """Returns the number of samples and the shape of one, each None if it was not given."""
    sides = read_shape(shape)
    if isinstance(sides, str):
        return batch, tuple(map(int, sides.split("x")))
    if not sides or (len(sides) == 1 and lone_is_sample):
        return batch, sides or None
    if batch not in (None, sides[0]):
        raise InputError(
            f"batch is {batch}, but the shape {' '.join(map(str, sides))} starts with a batch of "
            f"{sides[0]}. Write one sample's shape with x, as in 3x32x32"
        )
    return sides[0], sides[1:]


def read_model_args(given: object) -> tuple[str, ...]:
    """Returns sorted "key=literal" texts, so that equal values make the same cell of a sweep."""
    written = []
    for key, value in sorted(model_keywords(given).items()):
        bare = (
            isinstance(value, str) and re.fullmatch(r"[\w./:-]+", value) and _value(value) == value
        )
        text = value if bare else repr(value)
        if _value(text) != value:
            raise InputError(f"model_args: {key} must be a number, text or a list, got {value!r}")
        written.append(f"{key}={text}")
    return tuple(written)


def model_keywords(given: object) -> dict[str, Any]:
    """Reads a table, or "key=value" texts whose values are Python literals or else text."""
    keywords: dict[str, Any] = {}
    for item in as_list(given):
        for key, value in item.items() if isinstance(item, Mapping) else _assignments(str(item)):
            if key in keywords:
                raise InputError(f"model_args: {key} is given twice")
            keywords[key] = value
    return keywords


def _assignments(text: str) -> list[tuple[str, Any]]:
    # A new one starts at a name and its equals sign, unless that is inside quotes.
    pieces = re.findall(r"""(?:"[^"]*"|'[^']*'|(?![\s,]+\w+\s*=).)+""", text.strip(), re.DOTALL)
    found = [re.fullmatch(r"\s*([^\W\d]\w*)\s*=\s*(.+)", piece, re.DOTALL) for piece in pieces]
    if not all(found):
        raise InputError(f"model_args takes key=value, as in width=32, got {text!r}")
    return [(match[1], _value(match[2])) for match in found if match]


def _value(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return _WORDS.get(text.lower(), text)


def _several_tables(values: list[Any]) -> bool:
    return any(isinstance(value, Mapping | list | tuple) for value in values)


def _several_shapes(values: list[Any]) -> bool:
    return any(isinstance(v, list | tuple) or _TIMES.search(str(v)) for v in values)


ModelArgs = Annotated[
    tuple[str, ...],
    Reader(read_model_args, _several_tables),
    "the factory's keyword arguments, as key=value",
]
Inputs = Annotated[
    str | None,
    "package.module:function that returns a tensor, a list of images, a tuple of arguments or a "
    "dict of keywords; it is given batch and resolution if it takes them",
]
Loss = Annotated[str | None, "package.module:function from the model's output to the loss"]
Weights = Annotated[Path | None, "a checkpoint to load"]
BlockNames = Annotated[
    tuple[str, ...], "names, patterns or classes of the modules that checkpoint and compile wrap"
]
Shape = Annotated[
    tuple[int, ...] | str,
    Reader(read_shape, _several_shapes),
    "the shape of random input: one sample as 3x32x32, or the batch as 8 3 32 32",
]
