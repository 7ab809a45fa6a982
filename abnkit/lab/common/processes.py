"""Runs a function in a new Python process, from which it can start other processes.

`multiprocessing` alone would import the caller's script again, and forking is unsafe once torch
has computed anything. The new process has computed nothing, so it can fork, and torch is imported
once however many children it starts.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress

from abnkit.lab.common.errors import InputError


def run_in_new_python(
    work: Callable[..., object], variables: Mapping[str, str], poll: Callable[[], object] = object
) -> None:
    """Calls `work(stop_pipe=fd)` there, and `poll` here several times a second until it returns.

    `work` must pickle. Its pipe becomes readable when this process stops waiting, even by being
    killed, and `work` should then stop its children. A failure raises `ChildProcessError`.
    """
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        subprocess.Popen(
            [sys.executable, "-P", "-u", "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, "PYTHONPATH": search_path, **variables},
            start_new_session=True,  # so that Ctrl-C reaches only this process
        ) as child,
    ):
        assert child.stdin is not None
        with suppress(BrokenPipeError):
            pickle.dump(work, child.stdin)
            child.stdin.flush()
        while child.poll() is None:
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.2)
            poll()
        if child.returncode:
            output.seek(0)
            raise ChildProcessError(output.read().strip() or f"status {child.returncode}")


if __name__ == "__main__":
    try:
        pickle.load(sys.stdin.buffer)(stop_pipe=sys.stdin.fileno())
    except InputError as error:
        sys.exit(str(error))
