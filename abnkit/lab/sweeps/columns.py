"""Keeps a sweep's three kinds of column apart: its own, the parameters, and a study's results."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from abnkit.lab.sweeps.folder import CellResult

_OWN = {"cell", "cell_status", "cell_seconds", "cell_message"}


def renamed_columns(cells: Sequence[CellResult]) -> tuple[dict[str, str], dict[str, str]]:
    """New names for the parameters, and for the results, whose own are taken."""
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
    """A row may say which of a list of values it is for."""
    return value == given or (isinstance(given, list) and value in given)
