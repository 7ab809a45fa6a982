"""Finds the compiler and ninja, also from an environment that is not activated."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from contextlib import suppress

from abnkit.jit.errors import BuildError


def search_path() -> str:
    """Returns PATH, followed by the folders where this Python's packages put their programs."""
    user_scripts = sysconfig.get_path("scripts", sysconfig.get_preferred_scheme("user"))
    folders = [sysconfig.get_path("scripts"), os.path.dirname(sys.executable), user_scripts]
    return os.pathsep.join(filter(None, [os.environ.get("PATH", os.defpath), *folders]))


def compiler() -> list[str]:
    """Returns the command in CXX, which may have a launcher or options, as "ccache g++" has."""
    if found := command_in("CXX", "c++"):
        return found
    raise BuildError(
        f"no C++ compiler was found (looked for {os.environ.get('CXX') or 'c++'!r}). Install one "
        "that knows C++20, such as Debian's g++, or set CXX to its path"
    )


def command_in(variable: str, default: str = "") -> list[str]:
    """Returns the variable's command with the program's full path, or [] if it is not found."""
    text = os.environ.get(variable, "").strip() or default
    readings = [[text]]  # a path may have spaces
    with suppress(ValueError):
        readings.append(shlex.split(text))
    for program, *rest in filter(None, readings):
        if found := shutil.which(program, path=search_path()):
            return [os.path.abspath(found), *rest]
    return []


def ninja() -> str:
    if found := shutil.which("ninja", path=search_path()):
        return found
    raise BuildError("ninja was not found. Run `pip install ninja`")


def version_text(*command: str) -> str:
    try:
        result = subprocess.run(
            [*command, "--version"], capture_output=True, errors="replace", timeout=60
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return f"does not run: {error}"
    return result.stdout.strip() or "unknown version"
