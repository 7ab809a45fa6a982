"""Runs functions on real ranks, which outlive one test because starting them is slow."""

import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from abnkit.ops import backends
from tests.processes import child_environment, fork_server

DIED = "died"


class Ranks:
    """`run(function, *arguments)` calls it on every rank, and returns the ranks' results.

    With `backend=None` the function calls `join()` itself.
    `device="cuda"` spreads the ranks over the GPUs.
    """

    def __init__(self, size, backend="gloo", device="cpu", group_timeout=60):
        self.size, self._on_gpus = size, device == "cuda"
        self._settings = (size, backend, device, group_timeout)
        self._processes, self._pipes = [], []

    def run(self, function, *arguments, timeout=120, may_die=False, native=True):
        if not self._processes:
            self._start()
        try:
            for pipe in self._pipes:
                pipe.send_bytes(pickle.dumps((function, arguments)))
            replies = self._collect(time.monotonic() + timeout, may_die)
        except BaseException:
            self.close()  # the others may be stuck in a collective
            raise
        if native:
            assert any(ran for _, ran in replies), "the native backend never ran"
        return [result for result, _ in replies]

    def _collect(self, deadline, may_die):
        replies, waiting = {}, dict(enumerate(self._pipes))
        while waiting:
            ready = wait(waiting.values(), max(0, deadline - time.monotonic()))
            assert ready, f"ranks {list(waiting)} did not finish in time"
            for rank in map(self._pipes.index, ready):
                try:
                    failure, replies[rank] = pickle.loads(waiting.pop(rank).recv_bytes())
                except (EOFError, ConnectionError):
                    failure, replies[rank] = None if may_die else "it died", (DIED, False)
                assert failure is None, f"rank {rank}: {failure}"
        return [replies[rank] for rank in range(self.size)]

    def _start(self):
        # An import that so much as counts the GPUs can make CUDA unusable after a fork.
        context = multiprocessing.get_context("spawn") if self._on_gpus else fork_server()
        self._folder = tempfile.TemporaryDirectory()
        with mock.patch.dict(os.environ, child_environment()):
            for rank in range(self.size):
                ours, theirs = context.Pipe()
                arguments = (theirs, rank, self._folder.name, *self._settings)
                process = context.Process(target=_serve, args=arguments)
                process.start()
                theirs.close()
                self._processes.append(process)
                self._pipes.append(ours)

    def close(self):
        for process, pipe in zip(self._processes, self._pipes, strict=True):
            process.kill()
            process.join()
            pipe.close()
        if self._processes:
            self._folder.cleanup()
        self._processes, self._pipes = [], []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


_here = {"device": torch.device("cpu")}


def device():
    """Returns this rank's device."""
    return _here["device"]


def join(backend="gloo"):
    dist.init_process_group(backend, **_here["group"])


@contextmanager
def native_calls():
    """Lists the native ops that run on this rank's device. The reference backend adds none."""
    real, calls = backends.backend_for(device()), []

    def counted(op):
        def run(*arguments):
            if real.name != "reference":
                calls.append(op)
            return op(*arguments)

        return run

    def node(*arguments):
        results = real.node(*arguments)
        calls.extend([] if results[0] is None else [real.kernels.forward])
        return results

    kernels = backends.Kernels(*map(counted, real.kernels))
    spy = replace(real, kernels=kernels, node=real.node and node)
    with mock.patch.dict(backends.chosen, {device(): spy}):
        yield calls


def _serve(pipe, rank, folder, size, backend, device_type, group_timeout):
    os.environ.update(child_environment())
    warnings.filterwarnings("error", category=UserWarning, module="abnkit")
    torch.set_num_threads(1)
    if device_type == "cuda":
        _here["device"] = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device())
        torch.backends.cudnn.allow_tf32 = False  # or float32 convolutions miss our tolerances
    _here["group"] = {
        "init_method": Path(folder, "rendezvous").as_uri(),
        "rank": rank,
        "world_size": size,
        "timeout": timedelta(seconds=group_timeout),
    }
    if backend is not None:
        join(backend)
    while True:
        function, arguments = pickle.loads(pipe.recv_bytes())
        torch.manual_seed(0)  # so every rank draws the same whole batch, and takes its share
        try:
            with native_calls() as calls:
                reply = None, (function(*arguments), bool(calls))
        except BaseException:
            reply = traceback.format_exc(), None
        pipe.send_bytes(pickle.dumps(reply))
