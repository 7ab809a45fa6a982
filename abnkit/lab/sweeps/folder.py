"""Reads and writes a sweep's folder: `sweep.json`, a file for each cell, logs and locks."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import filelock

from abnkit.lab.charts.plot import Plot
from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.grid import Config, Grid, cell_id, cells_of
from abnkit.reports import Row

FOLDER_VERSION = 1
Stored = TypeVar("Stored", "Manifest", "CellResult", Plot)


@dataclass(frozen=True)
class Manifest:
    """Holds the parts of a sweep file that a report needs, so that the folder is enough."""

    study: str
    title: str
    defaults: Config
    grids: list[Grid]
    plots: list[Plot]

    def cells(self) -> list[Config]:
        return cells_of(self.grids, self.defaults)


@dataclass(frozen=True)
class CellResult:
    study: str
    config: Config  # every argument, including the seed and the defaults
    status: str  # ok, refused, error, out-of-memory, timeout, crashed; or pending, never stored
    message: str = ""
    seconds: float | None = None
    environment: dict[str, Any] = field(default_factory=dict)
    rows: list[Row] = field(default_factory=list)
    stored_as: str | None = None  # its file's name, which ignores parameters added later

    @property
    def id(self) -> str:
        return self.stored_as or cell_id(self.config)

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "pending")


class DamagedFileError(InputError):
    pass


def refuse_newer(what: object, version: int, known: int) -> None:
    if version > known:
        raise InputError(
            f"{what} has format version {version}, and this abnkit reads up to {known}. "
            "Upgrade abnkit"
        )


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    def log_of(self, config: Config) -> Path:
        return self.logs / f"{cell_id(config)}.log"

    def file_of(self, config: Config) -> Path:
        return self.path / "cells" / f"{cell_id(config)}.json"

    def lock_of(self, config: Config) -> filelock.BaseFileLock:
        """Returns the lock that a running cell holds. The system frees it if the holder dies."""
        return filelock.FileLock(self.logs / f"{cell_id(config)}.lock")

    def open_for(self, manifest: Manifest) -> None:
        self.check_study(manifest.study)
        for folder in (self.path / "cells", self.logs):
            results.prepare_folder(folder)
        results.write_whole(self.logs / ".gitignore", b"*\n")
        content = asdict(manifest) | {"format_version": FOLDER_VERSION}
        content["plots"] = [_given(plot) for plot in manifest.plots]
        with filelock.FileLock(self.logs / "sweep.lock"):
            self.check_study(manifest.study)  # again, for a run that began at the same moment
            results.write_json(self.path / "sweep.json", "sweep", content)

    def check_study(self, study: str) -> None:
        if (self.path / "sweep.json").exists() and (held := self.manifest().study) != study:
            raise InputError(
                f"{self.path} holds a sweep of {held}, not of {study}. Choose another folder"
            )

    def manifest(self) -> Manifest:
        path = self.path / "sweep.json"
        if not path.is_file():
            raise InputError(f"{self.path} is not a sweep's folder: it has no sweep.json")
        content = _read(path, "sweep")
        plots = [_built(Plot, plot, path) for plot in content.get("plots", [])]
        return _built(Manifest, content | {"plots": plots}, path)

    def finished_ids(self) -> set[str]:
        # Unlike asking for one file, listing the folder refreshes a network file system's cache.
        cells = self.path / "cells"
        names = os.listdir(cells) if cells.is_dir() else []
        return {n.removesuffix(".json") for n in names if n.endswith(".json") and n[0] != "."}

    def store(self, result: CellResult) -> None:
        # JSON holds inf and NaN as text, so the reader must know which columns are numbers.
        floats = {n for row in result.rows for n, value in row.items() if isinstance(value, float)}
        content = asdict(result) | {"format_version": FOLDER_VERSION}
        del content["stored_as"]
        results.write_json(
            self.file_of(result.config), "sweep-cell", content | {"float_columns": sorted(floats)}
        )

    def load(self, name: str) -> CellResult:
        path = self.path / "cells" / f"{name}.json"
        content = _read(path, "sweep-cell")
        result = _built(CellResult, content | {"stored_as": name}, path)
        for row in result.rows:
            for column in content.get("float_columns", []):
                if row.get(column) in ("inf", "-inf", "nan"):
                    row[column] = float(row[column])
        return result

    def load_all(self, defaults: Config) -> tuple[dict[str, CellResult], list[str]]:
        """Returns the results by their cells' ids, and the names of damaged files.

        A parameter that a study gained after a result was stored counts as having had its default.
        """
        loaded, damaged = {}, []
        for name in sorted(self.finished_ids()):
            try:
                result = self.load(name)
            except DamagedFileError:
                damaged.append(name)
                continue
            if (key := cell_id(defaults | result.config)) not in loaded or key == name:
                loaded[key] = result
        return loaded, damaged

    def forget_failure(self, cell: CellResult) -> None:
        """Makes a failed or damaged cell pending, unless another run is already running it."""
        with suppress(filelock.Timeout), self.lock_of(cell.config).acquire(blocking=False):
            self.remove_unless_ok(cell.id)

    def remove_unless_ok(self, name: str) -> None:
        with suppress(DamagedFileError):
            if not self.load(name).failed:
                return
        (self.path / "cells" / f"{name}.json").unlink(missing_ok=True)

    def is_running(self, config: Config) -> bool:
        with suppress(filelock.Timeout), self.lock_of(config).acquire(blocking=False):
            return False
        return True


def _given(plot: Plot) -> dict[str, Any]:
    unset = asdict(Plot("", ""))
    return {name: value for name, value in asdict(plot).items() if value != unset[name]}


def _read(path: Path, kind: str) -> dict[str, Any]:
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        found, version = content["format"], int(content["format_version"])
    except PermissionError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except (OSError, ValueError, TypeError, KeyError) as error:
        raise DamagedFileError(f"{path} is damaged, or was not written by abnkit") from error
    if found != f"abnkit.{kind}":
        raise DamagedFileError(f"{path} holds {found}, not abnkit.{kind}")
    refuse_newer(path, version, FOLDER_VERSION)
    return content


def _built(kind: type[Stored], content: dict[str, Any], path: Path) -> Stored:
    """Builds `kind` from stored keys, ignoring any that a later release has added."""
    try:
        return kind(**{f.name: content[f.name] for f in fields(kind) if f.name in content})
    except TypeError as error:
        raise DamagedFileError(f"{path} is damaged: {error}") from error
