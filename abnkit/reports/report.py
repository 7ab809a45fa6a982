"""Defines the base class of all reports, and prints their tables as text or HTML."""

import html
import io
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Row = dict[str, Any]  # its values are str, int, float, bool or None


class Report(ABC):
    """Prints as a table, shows in Jupyter, draws itself and turns into plain rows."""

    @abstractmethod
    def title(self) -> str: ...

    @abstractmethod
    def rows(self) -> list[Row]:
        """Returns plain values, in bytes and seconds, for a CSV file or a data frame."""

    @abstractmethod
    def plot(self) -> "Figure": ...

    def shown_rows(self) -> list[Row]:
        """Returns the rows to print, which a report may shorten or format."""
        return self.rows()

    def notes(self) -> list[str]:
        """Returns the sentences to print under the table."""
        return []

    def __str__(self) -> str:
        table = [text_table(rows)] if (rows := self.shown_rows()) else []
        return "\n".join([self.title(), *table, *self.notes()])

    def _repr_mimebundle_(self, **_: object) -> dict[str, str]:
        # Without this, a notebook would store the repr of the whole dataclass.
        return {"text/plain": str(self)}

    def _repr_html_(self) -> str:
        notes = "".join(f"<p>{html.escape(note)}</p>" for note in self.notes())
        return f"<p><b>{html.escape(self.title())}</b></p>{html_table(self.shown_rows())}{notes}"


def grouped(rows: Iterable[Row], columns: Sequence[str]) -> dict[tuple[Any, ...], list[Row]]:
    """Groups the rows by their values in `columns`, in order of first appearance."""
    groups: dict[tuple[Any, ...], list[Row]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(column) for column in columns), []).append(row)
    return groups


def format_value(value: object) -> str:
    if value is None:
        return "-"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def text_table(rows: Sequence[Row]) -> str:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    names = _column_names(rows)
    columns = [Column(name, justify="right" if i else "left") for i, name in enumerate(names)]
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*(format_value(row.get(name)) for name in names))
    text = io.StringIO()
    # The console is too wide to cut any cell. Markup is off, so that a user's names stay text.
    Console(
        file=text, width=10_000, markup=False, emoji=False, color_system=None, force_jupyter=False
    ).print(table)
    return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def html_table(rows: Sequence[Row]) -> str:
    def line(tag: str, texts: Sequence[str]) -> str:
        return "<tr>" + "".join(f"<{tag}>{html.escape(text)}</{tag}>" for text in texts) + "</tr>"

    names = _column_names(rows)
    body = "".join(line("td", [format_value(row.get(name)) for name in names]) for row in rows)
    return f"<table><thead>{line('th', names)}</thead><tbody>{body}</tbody></table>"


def _column_names(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row))
