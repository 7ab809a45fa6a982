"""Describes a plot. A `Plot` has the keys of a sweep file's `[[plot]]`, and a `Chart` its rows."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Literal

from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import Range, Reader, as_list, checked_arguments
from abnkit.reports import Row


def _read_where(table: object) -> dict[str, list[Any]]:
    if not isinstance(table, Mapping):
        raise InputError(f"where and baseline take a table, as in {{ batch = 8 }}, got {table!r}")
    return {
        str(column): [v if isinstance(v, int | float) else str(v) for v in as_list(values)]
        for column, values in table.items()
    }


def _read_baseline(given: object) -> dict[str, list[Any]]:
    baseline = _read_where({"method": given} if isinstance(given, str) else given)
    if any(len(values) != 1 for values in baseline.values()):
        raise InputError("baseline takes one value for each column")
    return baseline


@dataclass(frozen=True)
class Plot:
    """Draws `y` against `x`. With `colour`, it draws a heat map of that column over both."""

    x: str
    y: str
    colour: str | None = None
    series: tuple[str, ...] = ()
    panels: tuple[str, ...] = ()
    where: Annotated[dict[str, list[Any]], Reader(_read_where)] = field(default_factory=dict)
    last: bool = False  # keeps only each cell's last row
    lines: bool | None = None  # joins the points, if x is a number
    bars: bool | None = None  # None means bars for sizes, times and ratios, and otherwise points
    baseline: Annotated[dict[str, list[Any]], Reader(_read_baseline)] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = False
    log_colour: bool = False
    y_min: float | None = None
    y_max: float | None = None
    name: str | None = None
    title: str | None = None  # None means the sweep's title, and "" no title
    x_label: str | None = None
    y_label: str | None = None
    colour_label: str | None = None
    size: Annotated[tuple[float, ...], Range(1, 50)] = ()  # width and height, in inches
    font_size: Annotated[float, Range(4, 40)] = 10
    digits: Annotated[int, Range(0, 15)] | None = None  # after the decimal point, in its table

    @property
    def measure(self) -> str:
        return self.colour or self.y

    @property
    def point(self) -> list[str]:
        """The columns that place a row. Rows that agree in all of them are drawn as their mean."""
        return [*self.panels, *self.series, self.x, *([self.y] if self.colour else [])]


@dataclass(frozen=True)
class Chart:
    """Holds a plot, the rows that it draws, and the choices that a sweep file does not offer."""

    plot: Plot
    rows: Sequence[Row]
    columns: int | None = None  # the number of panels side by side
    share_y: bool | Literal["row", "col"] = True
    # Each dtype's tolerance is drawn as a dashed line in its panels.
    tolerances: Mapping[str, float] | None = None
    hollow: bool = False  # draws open markers, so that series which coincide all show

    def values(self, column: str) -> list[Any]:
        return distinct(self.rows, column)

    @property
    def has_names(self) -> bool:
        """Whether the measured column holds text or booleans, which only a heat map can show."""
        return not all(map(is_number, self.values(self.plot.measure)))


def plot_settings(table: object, base: Plot | None = None) -> Plot:
    """Reads a `[[plot]]` table. Keys that it lacks are taken from `base`."""
    if isinstance(table, Mapping):
        table = {re.sub("(?i)color", "colour", str(key)): value for key, value in table.items()}
        table = table if base is None else {"x": base.x, "y": base.y} | table
    plot = replace(base or Plot("", ""), **checked_arguments(Plot, table))
    if not re.fullmatch(r"\w[\w.-]{0,80}", "plot" if plot.name is None else plot.name):
        raise InputError(f"name must be usable as a file's name, got {plot.name!r}")
    if len(plot.size) not in (0, 2):
        raise InputError("size must be a width and a height in inches, as in [3.25, 2.5]")
    return plot


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def distinct(rows: Iterable[Row], column: str) -> list[Any]:
    """Returns a column's values: numbers in ascending order, and others as they first appear."""
    values = list(dict.fromkeys(row.get(column) for row in rows))
    return sorted(values) if all(map(is_number, values)) else values
