"""Defines the report that every study returns: its rows, and a description of its figure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from abnkit.lab.charts.plot import Chart
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, repr=False)
class StudyReport(Report):
    heading: str
    results: list[Row]
    # This is a list of charts, or a function that draws the figure itself.
    charts: "Sequence[Chart] | Callable[[], Figure]"
    table: list[Row] | None = None  # If given, it is printed in place of the results.
    remarks: Sequence[str] = ()
    above: Report | None = None  # a second table, which is shown first

    def __str__(self) -> str:
        return (f"{self.above}\n\n" if self.above else "") + super().__str__()

    def _repr_html_(self) -> str:
        return (self.above._repr_html_() if self.above else "") + super()._repr_html_()

    def title(self) -> str:
        return self.heading

    def rows(self) -> list[Row]:
        return [dict(row) for row in self.results]

    def shown_rows(self) -> list[Row]:
        return self.rows() if self.table is None else self.table

    def notes(self) -> list[str]:
        return list(self.remarks)

    def plot(self) -> "Figure":
        # The benchmarks can be imported without Matplotlib.
        from abnkit.lab.charts.drawing import draw
        from abnkit.reports.figures import as_text

        return self.charts() if callable(self.charts) else draw(self.charts, as_text(self.heading))
