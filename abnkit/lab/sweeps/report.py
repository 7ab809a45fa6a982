"""A sweep's results, as tables and figures."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.columns import renamed_columns, with_distinct_columns
from abnkit.lab.sweeps.folder import CellResult, Folder, Manifest
from abnkit.lab.sweeps.grid import Config, axes_of, cell_id, describe_cell, one_value
from abnkit.lab.sweeps.settings import plot_settings
from abnkit.reports import Report, Row, format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class SweepReport(Report):
    folder: Path
    manifest: Manifest
    cells: list[CellResult]  # in the grid's order, pending ones too
    outside: list[CellResult] = field(default_factory=list)  # stored, but no longer in the grid
    damaged: list[str] = field(default_factory=list)
    planned: list[Config] | None = None  # what a dry run would have run
    unfinished: list[str] = field(default_factory=list)  # why cells of this run have no result

    def __repr__(self) -> str:
        return f"<{self.title()}>"

    @cached_property
    def tabled(self) -> list[CellResult]:
        """The cells, with parameters and results under the names of their columns."""
        return with_distinct_columns(self.cells)

    @property
    def axes(self) -> list[str]:
        return axes_of(cell.config for cell in self.tabled)

    def title(self) -> str:
        counts = Counter(cell.status for cell in self.cells)
        statuses = ", ".join(f"{count} {status}" for status, count in counts.items())
        total = len(self.cells)
        return f"{self.manifest.title}: {total} cell{'s' * (total != 1)} ({statuses})"

    def rows(self) -> list[Row]:
        """Each row that a cell measured, after its arguments. A cell with none has one row too."""
        return [
            {"cell": cell.id, "cell_status": cell.status}
            | {name: one_value(value) for name, value in cell.config.items()}
            | row
            | {"cell_seconds": cell.seconds, "cell_message": cell.message}
            for cell in self.tabled
            for row in cell.rows or [{}]
        ]

    def shown_rows(self) -> list[Row]:
        """One row for each cell, with its measurements if no cell has several rows of them."""
        axes, one_row_each = self.axes, all(len(cell.rows) <= 1 for cell in self.cells)
        planned = set(map(cell_id, self.planned or []))
        taken = {*axes, *(name for cell in self.cells for row in cell.rows[:1] for name in row)}
        status, count = (f"cell_{name}" if name in taken else name for name in ("status", "rows"))
        return [
            {name: one_value(cell.config.get(name)) for name in axes}
            | {status: "would run" if cell_id(given.config) in planned else cell.status}
            | ({} if one_row_each else {count: len(cell.rows)})
            | {
                name: _readable(name, value)
                for row in cell.rows[:one_row_each]
                for name, value in row.items()
                if name not in cell.config
            }
            for cell, given in zip(self.tabled, self.cells, strict=True)
        ]

    def shown_measurements(self) -> list[Row]:
        """Each row that a cell measured, after the arguments that vary."""
        axes = self.axes
        return [
            {name: one_value(cell.config.get(name)) for name in axes}
            | {name: _readable(name, value) for name, value in row.items()}
            for cell in self.tabled
            for row in cell.rows
        ]

    def notes(self) -> list[str]:
        axes, first = self.axes, self.tabled[0].config
        fixed = [
            name for name, value in first.items() if name not in axes and value not in (None, [])
        ]
        notes = [f"In every cell: {describe_cell(first, fixed)}"] if fixed else []
        notes += [
            f"Cell {cell.id} {describe_cell(cell.config, axes)}".strip()
            + f": {cell.status}: {cell.message}"
            for cell in self.tabled
            if cell.failed
        ]
        notes += self.unfinished
        for kind, renamed in zip(
            ("parameter", "study's column"), renamed_columns(self.cells), strict=True
        ):
            notes += [f"The {kind} {old} is shown as {new}." for old, new in renamed.items()]
        if self.outside:
            notes.append(
                f"Stored results outside the present grid, and left out: {len(self.outside)}."
            )
        notes += [f"cells/{name}.json is damaged, and was passed over." for name in self.damaged]
        if self.planned is not None:
            notes.append(f"A dry run: nothing was written. Cells to run: {len(self.planned)}.")
        return notes

    def plot(self, name: str | None = None, **settings: Any) -> "Figure":
        """The first figure, the one called `name`, or a new one from the keys of a `[[plot]]`."""
        from abnkit.lab.common.parameters import one_of
        from abnkit.lab.sweeps.drawing import draw
        from abnkit.lab.sweeps.series import named_plots

        if not any(cell.rows for cell in self.cells):
            raise InputError("no cell has a result to plot")
        if settings:
            return draw(self, plot_settings(settings))
        if not (plots := named_plots(self)):
            raise InputError("no column is known to hold a measurement: give x and y")
        return draw(self, plots[one_of("plot", name, plots) if name else next(iter(plots))])

    def save(self, folder: str | os.PathLike[str] | None = None) -> list[Path]:
        """Writes results.csv, the figures, the tables and report.html."""
        from abnkit.lab.sweeps.export import save

        return save(self, Path(folder).expanduser() if folder else self.folder)


def _readable(name: str, value: object) -> object:
    is_bytes = name.endswith("bytes") and isinstance(value, int | float)
    return format_bytes(value) if is_bytes else value  # type: ignore[arg-type]


def report_on(folder: Folder, manifest: Manifest) -> SweepReport:
    stored, damaged = folder.load_all(manifest.defaults)
    cells = [
        replace(
            stored.pop(cell_id(config), CellResult(manifest.study, {}, "pending")), config=config
        )
        for config in manifest.cells()
    ]
    outside = [replace(cell, config=manifest.defaults | cell.config) for cell in stored.values()]
    return SweepReport(folder.path, manifest, cells, outside, damaged)


def read_sweep(folder: str | os.PathLike[str], *, everything: bool = False) -> SweepReport:
    """The cells of the grid that last ran in `folder`, and with `everything` all other results."""
    opened = Folder(Path(folder).expanduser())
    report = report_on(opened, opened.manifest())
    return (
        replace(report, cells=report.cells + report.outside, outside=[]) if everything else report
    )
