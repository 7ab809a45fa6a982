"""Starts Python processes: forked ones, and new interpreters for what only those can show."""

import multiprocessing
import os
import runpy
import subprocess
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).resolve().parent.parent


def child_environment():
    """Returns variables that find this checkout, and keep all traffic on the loopback interface."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def fork_server():
    """Returns a multiprocessing context whose processes have torch and abnkit imported already."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.preloaded"])
    with mock.patch.dict(os.environ, child_environment()):
        forkserver.ensure_running()
    return context


def run_forked(script):
    """Runs a script in its folder, in a process that starts in a fraction of a second."""
    process = fork_server().Process(target=_run_script, args=(script,))
    process.start()
    try:
        process.join(900)
    finally:
        process.kill()
    assert process.exitcode == 0  # its traceback is in the captured stderr


def _run_script(script):
    os.chdir(script.parent)
    runpy.run_path(script.name, run_name="__main__")


def start(code, python=sys.executable, cwd=None, **variables):
    """Starts a new interpreter in its own process group. A variable set to None is removed."""
    environment = {**os.environ, "PYTHONPATH": ROOT, "ABNKIT_BACKEND": None, **variables}
    return subprocess.Popen(
        [python, "-c", code],
        env={name: str(value) for name, value in environment.items() if value is not None},
        cwd=cwd,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


def finish(process, status=0):
    """Waits for the process, and returns its stripped stdout and its stderr."""
    try:
        out, err = process.communicate(timeout=900)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out.strip(), err


def run(code, status=0, **arguments):
    return finish(start(code, **arguments), status)
