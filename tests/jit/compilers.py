"""Runs a compiler only once on the same sources, since some take minutes."""

import hashlib
import os
import subprocess
import tempfile

from abnkit.jit import cache, toolchain


def compiler_output(command, spec):
    """Returns what `command` prints, and asserts that it succeeds. It reads only `spec`'s files.

    A success is stored in abnkit's cache, where `abnkit doctor --clear-cache` removes it.
    """
    command = [*map(str, command)]
    facts = (
        spec.key,  # which covers the sources and torch's headers
        [argument.replace(str(spec.root), "") for argument in command],
        [toolchain.version_text(program) for program in (command[0], "c++")],
        [os.environ.get(f"NVCC_{name}") for name in ("CCBIN", "PREPEND_FLAGS", "APPEND_FLAGS")],
    )
    digest = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    stored = cache.writable_root() / f"abnkit_test-{digest}" / "output.txt"
    if not stored.exists():
        with tempfile.TemporaryDirectory() as folder:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        stored.parent.mkdir(exist_ok=True)
        (unfinished := stored.with_name(str(os.getpid()))).write_text(result.stdout + result.stderr)
        unfinished.replace(stored)
    return stored.read_text()
