import os
import time
from pathlib import Path

from abnkit.lab.sweeps.description import describe
from abnkit.lab.sweeps.folder import CellResult, Folder
from abnkit.lab.sweeps.report import report_on

TOY = "tests.lab.sweeps.toys:square"


def toy(plot=(), **grid):
    return {"study": TOY, "grid": grid, "plot": plot}


def cells_of(source, **options):
    return describe(source, **options).manifest.cells()


def made_up(path, source, measure):
    """The report of a sweep whose cells gave `measure(config)`: rows, or a failure's status."""
    folder, manifest = Folder(path), describe(source).manifest
    folder.open_for(manifest)
    for config in manifest.cells():
        found = measure(config)
        if isinstance(found, str):
            folder.store(CellResult(manifest.study, config, found, "it <b>failed</b>"))
        elif found is not None:
            folder.store(CellResult(manifest.study, config, "ok", "", 1.0, {"torch": "2"}, found))
    return report_on(folder, manifest)


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_ended(pid):
    try:
        os.kill(pid, 0)
        return ") Z " in Path(f"/proc/{pid}/stat").read_text()  # a container may reap no orphans
    except OSError as error:
        return isinstance(error, ProcessLookupError)
