"""Finds the cells of a sweep that have no result yet, and runs them."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import Parameter, Range, as_list, checked_arguments
from abnkit.lab.models.checkpoints import file_of
from abnkit.lab.sweeps.cell import SweepTask
from abnkit.lab.sweeps.description import Description, RunSettings, Source, describe
from abnkit.lab.sweeps.folder import DamagedFileError, Folder
from abnkit.lab.sweeps.grid import Config, axes_of, cell_id, checked_grid, describe_cell, one_value
from abnkit.lab.sweeps.reading import inside
from abnkit.lab.sweeps.report import SweepReport, report_on
from abnkit.lab.sweeps.supervisor import check_gpus, run_locally, visible_gpus

_READ_PATHS = {"data_dir", "weights", "images"}  # a study may write to any other path


def sweep(
    source: Source,
    out: str | os.PathLike[str] | None = None,
    *,
    dry_run: bool = False,
    override: Mapping[str, object] | None = None,
    only: Mapping[str, object] | None = None,
    limit: int | None = None,
    retry: bool = False,
    jobs: int | None = None,
    time_limit: float | str | None = None,
    executor: str | None = None,
    progress: Progress = no_progress,
) -> SweepReport:
    """Runs the cells of a sweep file, or of a dict with its keys, that have no result in `out`.

    `override` replaces values of the grid. `only` and `limit` leave the other cells pending, and
    `retry` runs failed cells again. `jobs`, `time_limit` and `executor` replace those of `[run]`.
    """
    description = describe(source, override)
    options = {"jobs": jobs, "time_limit": time_limit, "executor": executor}
    given = {name: value for name, value in options.items() if value is not None}
    run = replace(description.run, **checked_arguments(RunSettings, given))
    manifest = description.manifest
    folder = Folder(Path(out or Path("abnkit-results", description.name)).expanduser())
    folder.check_study(manifest.study)

    before = report_on(folder, manifest)
    due = [c.config for c in before.cells if c.status == "pending" or (retry and c.failed)]
    due = _selected(due, description, only or {})
    if limit is not None:
        due = due[: Parameter("limit", None, int, range=Range(0)).convert(limit)]
    if run.executor != "slurm":
        check_gpus(due)
        _check_paths(due, description)
    if dry_run:
        return replace(before, planned=due)

    if run.executor != "local":
        from abnkit.lab.sweeps import cluster
    if run.executor == "slurm" and due:
        cluster.check_slurm()
    folder.open_for(manifest)
    unfinished = []
    if due:
        for cell in before.cells:
            if (cell.failed or cell.id in before.damaged) and cell.config in due:
                folder.forget_failure(cell)
        search_path = [os.path.abspath(path) for path in sys.path]
        shared = Folder(folder.path.absolute())
        present = run.max_gpus if run.executor == "slurm" else len(visible_gpus())
        most_gpus = min(run.max_gpus, present)
        task = SweepTask(
            manifest.study, shared, description.base, search_path, run.time_limit, most_gpus
        )
        tick = _watcher(folder, due, axes_of(manifest.cells()), progress)
        if run.executor == "local":
            run_locally(task, due, run.jobs, tick)
        else:
            unfinished = cluster.run_on_cluster(
                task, due, run.jobs, tick, executor=run.executor, slurm=description.slurm
            )
        tick()
    return replace(report_on(folder, manifest), unfinished=unfinished)


def _selected(
    cells: list[Config], description: Description, only: Mapping[str, object]
) -> list[Config]:
    manifest = description.manifest
    with inside("only"):
        wanted = checked_grid(only, manifest.study, description.parameters)
        for name, values in wanted.items():
            present = [cell[name] for cell in manifest.cells()]
            if absent := [value for value in values if value not in present]:
                listed = ", ".join(dict.fromkeys(str(one_value(value)) for value in present))
                raise InputError(f"no cell has {name} = {absent[0]}. The grid has {listed}")
    return [cell for cell in cells if all(cell[name] in wanted[name] for name in wanted)]


def _check_paths(cells: Sequence[Config], description: Description) -> None:
    for name in _READ_PATHS & {n for n, p in description.parameters.items() if p.kind is Path}:
        for path in {path for cell in cells for path in as_list(cell[name]) if path is not None}:
            found = description.base / os.path.expanduser(path)
            if not (file_of(found) if name == "weights" else found).exists():
                raise InputError(f"{name}: there is nothing at {found}")


def _watcher(
    folder: Folder, cells: Sequence[Config], axes: Sequence[str], progress: Progress
) -> Callable[[], None]:
    """Returns a function that reports progress from the folder, wherever the cells run."""
    unfinished = {cell_id(cell): cell for cell in cells}
    progress(f"0/{len(cells)} cells", 0)

    def tick() -> None:
        finished = folder.finished_ids()
        for name in [name for name in unfinished if name in finished]:
            try:
                status = folder.load(name).status
            except DamagedFileError:  # another run may have removed it, to run it again
                continue
            cell = describe_cell(unfinished.pop(name), axes)
            done = len(cells) - len(unfinished)
            progress(f"{done}/{len(cells)} {status} {cell}", done / len(cells))

    return tick
