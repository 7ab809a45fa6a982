"""Adds the flags that several commands share."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Parameter, checked_device, other_spellings


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive whole number, got {text!r}")
    return int(text)


def natural(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number, got {text!r}")
    return int(text)


def listed_names(given: Iterable[str]) -> list[str]:
    """Splits the given names at commas and spaces."""
    return [name for text in given for name in text.replace(",", " ").split() or [text]]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def add_flag(parser: Any, name: str, **form: Any) -> None:
    """Adds `--name`, and its plural or other spelling if it has one. The help shows only one."""
    shown, *hidden = [name, *other_spellings([name])][:: -1 if name.endswith("s") else 1]
    parser.add_argument(flag_of(shown), dest=name, **form)
    for other in hidden:
        unseen = {"help": argparse.SUPPRESS, "default": argparse.SUPPRESS}
        parser.add_argument(flag_of(other), dest=name, **form | unseen)


def add_parameter(parser: Any, parameter: Parameter) -> None:
    """Adds a flag whose values stay text, to be checked in the same way as a sweep file's."""
    form: dict[str, Any] = {"metavar": "PATH" if parameter.kind is Path else None}
    if parameter.many:
        form |= {"action": "extend", "nargs": "+"}
    elif parameter.kind is bool:
        form = {"action": argparse.BooleanOptionalAction}
    facts = [parameter.help, ", ".join(map(str, parameter.choices)), str(parameter.range or "")]
    if not parameter.required and parameter.default not in (None, ()):
        defaults = parameter.default if parameter.many else [parameter.default]
        facts.append(f"default: {' '.join(map(str, defaults))}")
    text = "; ".join(filter(None, facts)).replace("%", "%%")
    add_flag(parser, parameter.name, default=argparse.SUPPRESS, help=text, **form)


def _device(text: str) -> torch.device:
    try:
        return torch.device(checked_device("cuda:0" if text == "cuda" else text))
    except InputError as error:
        raise argparse.ArgumentTypeError(error) from None


def add_device_and_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", type=_device, default="cpu", help="cpu (default) or cuda[:N]")
    add_out(parser)


def add_out(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("abnkit-results"),
        metavar="DIR",
        help="where to write the results (default: %(default)s)",
    )
