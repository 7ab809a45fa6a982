"""Fails a rank whose gloo threads outlive its group. As a script, it runs another under that rule.

Such threads abort or hang the process, but too rarely to test for.
"""

import atexit
import gc
import os
import runpy
import sys
import time
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist


def gloo_threads():
    names = []
    for task in Path("/proc/self/task").iterdir():
        with suppress(FileNotFoundError, ProcessLookupError):  # it has just ended
            names.append((task / "comm").read_text().strip())
    return [name for name in names if "gloo" in name]


def forbid_stray_gloo_threads():
    gc.disable()  # so that no lucky collection frees the group
    destroy = dist.destroy_process_group

    def destroy_and_check():
        destroy()
        _check("after destroy_process_group")

    dist.destroy_process_group = destroy_and_check
    atexit.register(_check, "at exit")


def _check(when):
    deadline = time.monotonic() + 10
    while gloo_threads() and time.monotonic() < deadline:  # a joined thread lingers in /proc
        time.sleep(0.01)
    if threads := gloo_threads():
        print(f"still running {when}: {threads}", file=sys.stderr, flush=True)
        os._exit(1)


if __name__ == "__main__":
    forbid_stray_gloo_threads()
    del sys.argv[0]
    its_globals = runpy.run_path(sys.argv[0], run_name="__main__")  # last until exit, as usual
