"""Reads TOML as editors and people save it."""

import math
import re
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import charset_normalizer

from abnkit.lab.common.errors import InputError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Finds curly quotes, `True` and invisible characters. Strings and comments are matched first, so
# that nothing inside them is changed.
_PIECES = re.compile(
    r"""(?P<kept> \"\"\"[\s\S]*?\"\"\" | '''[\s\S]*?''' | "(?:\\.|[^"\\\n])*" | '[^'\n]*' | \#.*)
    | [\u201c\u201d\u201e] (?P<double> [^\u201c\u201d"\n]*) [\u201c\u201d"]
    | [\u2018\u2019] (?P<single> [^\u2018\u2019'\n]*) [\u2018\u2019']
    | \b (?P<boolean> (?i: true | false)) \b
    | (?m: ^```\w* $)  # pasted from Markdown
    | [\u00a0\u202f\u200b\ufeff\x1a]""",
    re.VERBOSE,
)


def read_toml(path: Path) -> dict[str, Any]:
    text = _PIECES.sub(_repaired, re.sub(r"\r+\n?", "\n", _read_text(path)))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        found, lines = re.search(r"at line (\d+)", str(error)), text.split("\n")
        line = lines[int(found[1]) - 1].strip()[:120] if found else ""
        shown = f" in `{line}`" if line else ""
        raise InputError(f"not valid TOML: {error}{shown}.{_advice(str(error), line)}") from None


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read it: {error.strerror}") from error
    matches = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=math.inf)
    if not matches:
        raise InputError("it is not a text file, so it cannot be TOML. Save it as UTF-8")
    # Valid Unicode is never Windows-1252, even if its characters are rare ones.
    return str(min(matches, key=lambda match: match.encoding == "cp1252"))


def _repaired(piece: re.Match[str]) -> str:
    match piece.lastgroup:
        case "kept":
            return piece[0]
        case "double":
            return f'"{piece["double"]}"'
        case "single":
            return f"'{piece['single']}'"
        case "boolean":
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


@contextmanager
def inside(place: object) -> Iterator[None]:
    """Starts the message of an `InputError` with the place where the input was wrong."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error.__cause__
