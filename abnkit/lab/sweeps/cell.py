"""Runs the study of one cell, inside that cell's own process."""

import errno
import inspect
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from importlib import metadata
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy
import torch

from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError, is_out_of_memory
from abnkit.lab.common.parameters import parameters_of
from abnkit.lab.sweeps.catalog import Study, is_built_in, load_study
from abnkit.lab.sweeps.folder import CellResult, Folder
from abnkit.lab.sweeps.grid import Config, wants_gpu
from abnkit.reports import Report, Row

_LONGEST_MESSAGE = 400
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@dataclass(frozen=True)
class SweepTask:
    """Holds the settings that all cells of one run share."""

    study: str
    folder: Folder
    base: Path
    search_path: list[str]
    time_limit: float
    most_gpus: int  # for one cell

    def gpus_for(self, config: Config) -> int:
        """Returns the GPUs that a cell needs. Only training and users' studies take several."""
        spreads = self.study == "training" or not is_built_in(self.study)
        ranks = config.get("ranks") if spreads else None
        return min(ranks if isinstance(ranks, int) else 1, self.most_gpus) * wants_gpu(config)


def run_cell(task: SweepTask, config: Config, supervisor: Connection) -> None:
    """Runs a cell and stores its result. It sends the supervisor its environment and any error."""
    try:
        _isolate(task.folder.log_of(config))
        task.folder.store(_result(task, config, supervisor))
    except (OSError, InputError) as error:
        supervisor.send(str(error)[:_LONGEST_MESSAGE])


def _result(task: SweepTask, config: Config, supervisor: Connection) -> CellResult:
    os.chdir(task.base)
    result, started = CellResult(task.study, config, "ok"), time.monotonic()
    try:
        study = load_study(task.study)
        result = replace(result, environment=environment(task.gpus_for(config)))
        supervisor.send(result.environment)  # so that it is recorded even if this process dies
        started = time.monotonic()
        result = replace(result, rows=_rows(_call(study, config)))
    except Exception as error:
        if any(getattr(e, "errno", None) in _NO_ROOM for e in (error, error.__cause__)):
            raise InputError(f"no room to write: {error}") from error
        traceback.print_exc()
        cause = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
        message = " ".join(cause.split())[:_LONGEST_MESSAGE]
        result = replace(result, status=_status(error), message=message)
    return replace(result, seconds=round(time.monotonic() - started, 3))


def environment(gpus: int) -> dict[str, Any]:
    facts = results.environment(torch.device("cuda" if gpus else "cpu"))
    facts |= {"numpy": metadata.version("numpy"), "cores": os.cpu_count()}
    if gpus:
        facts |= {"gpus": gpus, "cuda": torch.version.cuda, "cudnn": torch.backends.cudnn.version()}
    return facts | {"date": datetime.now(UTC).date().isoformat()}


def _isolate(log: Path) -> None:
    os.setsid()  # so that one signal ends this process and any ranks that it starts
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # a fork inherits the supervisor's handler
    with log.open("wb") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    with suppress(OSError):  # when memory runs out, Linux should end the cell and not the sweep
        Path("/proc/self/oom_score_adj").write_text("1000")
    threading.Thread(target=_end_with_supervisor, daemon=True).start()


def _end_with_supervisor() -> None:
    if supervisor := multiprocessing.parent_process():
        supervisor.join()
        os.killpg(0, signal.SIGKILL)


def _call(study: Study, config: Config) -> object:
    parameters = parameters_of(study)
    arguments = {
        name: value if name == "device" or value is None else parameters[name].convert(value)
        for name, value in config.items()
    }
    if "progress" in inspect.signature(study).parameters:
        arguments["progress"] = _log_progress
    # Without this, every forked cell would start from the supervisor's random state.
    for seed_generator in (random.seed, numpy.random.seed, torch.manual_seed):
        seed_generator(config.get("seed") or 0)
    return study(**arguments)


def _log_progress(doing: str, share: float) -> None:
    print(f"[{share:4.0%}] {doing}", file=sys.stderr, flush=True)


def _rows(returned: object) -> list[Row]:
    rows = returned.rows() if isinstance(returned, Report) else returned
    rows = [rows] if isinstance(rows, Mapping) else rows
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(
            f"a study must return a Report, a dict or a list of dicts, not {returned!r:.80}"
        )
    return [{str(name): _plain(name, value) for name, value in row.items()} for row in rows]


def _plain(name: object, value: object) -> object:
    if isinstance(value, torch.Tensor | numpy.ndarray | numpy.generic) and not any(value.shape):
        value = value.item()
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"the column {name} holds a {type(value).__name__}, not a number or text")
    return value


def _status(error: BaseException) -> str:
    if is_out_of_memory(error):
        return "out-of-memory"
    return "refused" if isinstance(error, InputError) else "error"
