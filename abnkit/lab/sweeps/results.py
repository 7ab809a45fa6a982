"""Turns a sweep's stored cells into rows."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from abnkit.lab.sweeps.folder import CellResult, Manifest
from abnkit.lab.sweeps.grid import Config, axes_of, cell_id, describe_cell, one_value
from abnkit.reports import Report, Row, format_bytes

_OWN = {"cell", "cell_status", "cell_seconds", "cell_message"}


@dataclass(frozen=True, repr=False)
class SweepResults(Report):
    """Holds the cells of a sweep and their rows. `SweepReport` adds the figures and files."""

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
        """The cells, with clashing names of parameters and results made distinct."""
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
        """Returns each measured row after its cell's arguments. A cell with none gets one row."""
        return [
            {"cell": cell.id, "cell_status": cell.status}
            | {name: one_value(value) for name, value in cell.config.items()}
            | row
            | {"cell_seconds": cell.seconds, "cell_message": cell.message}
            for cell in self.tabled
            for row in cell.rows or [{}]
        ]

    def shown_rows(self) -> list[Row]:
        """Returns a row for each cell, with its measurements if no cell has several rows."""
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
        """Returns each measured row, after the arguments that vary."""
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
        notes += [f"cells/{name}.json is damaged, and was skipped." for name in self.damaged]
        if self.planned is not None:
            notes.append(f"A dry run: nothing was written. Cells to run: {len(self.planned)}.")
        return notes


def _readable(name: str, value: object) -> object:
    is_bytes = name.endswith("bytes") and isinstance(value, int | float)
    return format_bytes(value) if is_bytes else value  # type: ignore[arg-type]


def renamed_columns(cells: Sequence[CellResult]) -> tuple[dict[str, str], dict[str, str]]:
    """Returns new names for the parameters, and for the results, whose names are taken."""
    parameters = {name for cell in cells for name in cell.config}
    results = {name for cell in cells for row in cell.rows for name in row}
    own = _OWN | {f"environment_{name}" for cell in cells for name in cell.environment}
    clashing = {
        name
        for cell in cells
        for row in cell.rows
        for name in row.keys() & cell.config.keys()
        if not _repeats(row[name], cell.config[name])
    }

    def free(names: Iterable[str], prefix: str) -> dict[str, str]:
        found = {}
        for name in sorted(names):
            found[name] = prefix + name
            while found[name] in parameters | results:
                found[name] += "_"
        return found

    return free(parameters & own, "parameter_"), free(clashing | (results & own), "result_")


def with_distinct_columns(cells: Sequence[CellResult]) -> list[CellResult]:
    parameters, results = renamed_columns(cells)
    return [
        replace(
            cell,
            config={parameters.get(name, name): value for name, value in cell.config.items()},
            rows=[{results.get(name, name): v for name, v in row.items()} for row in cell.rows],
            stored_as=cell.id,
        )
        for cell in cells
    ]


def _repeats(value: object, given: object) -> bool:
    """Returns whether a row only repeats a parameter, or one item of a parameter's list."""
    return value == given or (isinstance(given, list) and value in given)
