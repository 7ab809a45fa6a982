"""Spares tests the seconds that a new Python takes to import torch, for each sweep or set of ranks.

The tests of the launcher itself, in test_running.py and test_counts.py, do without this.
"""

import multiprocessing
import os
from contextlib import contextmanager
from unittest.mock import patch

from abnkit.lab.studies import ranks
from abnkit.lab.sweeps import supervisor
from tests.processes import fork_server


@contextmanager
def forked_launches():
    with (
        patch.object(ranks, "run_in_new_python", _run_in_a_fork),
        patch.object(supervisor, "run_in_new_python", _run_in_a_fork),
    ):
        yield


def _run_in_a_fork(work, variables, poll=object):
    child = fork_server().Process(target=_work, args=(work, os.environ | variables))
    child.start()
    child.join()
    poll()
    assert child.exitcode == 0


def _work(work, variables):
    os.environ.clear()
    os.environ.update(variables)
    work(stop_pipe=multiprocessing.parent_process().sentinel)
