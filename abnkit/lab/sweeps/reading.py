"""Reads TOML as editors and people save it, and checks the keys of its tables."""

import codecs
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import own_name

_LARGEST_FILE = 2**22
# Strings and comments come first, so that nothing inside them is mended.
_PIECES = re.compile(
    r"""(?P<kept> \"\"\"[\s\S]*?\"\"\" | '''[\s\S]*?''' | "(?:\\.|[^"\\\n])*" | '[^'\n]*' | \#.*)
    | [\u201c\u201d\u201e] (?P<double> [^\u201c\u201d"\n]*) [\u201c\u201d"]
    | [\u2018\u2019] (?P<single> [^\u2018\u2019'\n]*) [\u2018\u2019']
    | \b (?P<truth> (?i: true | false)) \b
    | (?m: ^```\w* $)  # pasted from Markdown
    | [\u00a0\u202f\u200b\ufeff\x1a]""",
    re.VERBOSE,
)


def read_toml(path: Path) -> dict[str, Any]:
    text = _PIECES.sub(_mended, re.sub(r"\r+\n?", "\n", _read_text(path)))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found, lines = re.search(r"at line (\d+)", str(error)), text.split("\n")
        line = lines[int(found[1]) - 1].strip()[:120] if found else ""
        shown = f" in `{line}`" if line else ""
        raise InputError(f"not valid TOML: {error}{shown}.{_advice(str(error), line)}") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    if len(content) > _LARGEST_FILE:
        raise InputError("it is over 4 MiB, too large for a sweep file")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")  # what Windows saves as "ANSI"


def _mended(piece: re.Match[str]) -> str:
    match piece.lastgroup:
        case "kept":
            return piece[0]
        case "double":
            return f'"{piece["double"]}"'
        case "single":
            return f"'{piece['single']}'"
        case "truth":
            return piece[0].lower()
    return " "


def _advice(error: str, line: str) -> str:
    if "\\" in line:
        return " Put a path with backslashes in single quotes"
    if "overwrite" in error or "twice" in error:
        return " Give each key and table once"
    if "Invalid value" in error or "Expected newline" in error:
        return ' Put text in "quotes", and several values in [brackets]'
    return ""


def named(table: object, valid: Iterable[str], what: str = "key") -> dict[str, Any]:
    """A table's entries under the valid names that its keys spell."""
    if not isinstance(table, Mapping):
        raise InputError(f"expected a table of keys and values, got {table!r}")
    entries: dict[str, Any] = {}
    for key, value in table.items():
        name = own_name(what, re.sub(r"\s+", "_", str(key).strip()), valid)
        if name in entries:
            raise InputError(f"{name} is given twice")
        entries[name] = value
    return entries


@contextmanager
def inside(place: object) -> Iterator[None]:
    """Says where the input was wrong."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__
