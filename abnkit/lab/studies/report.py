"""The report that a study returns: its outcomes, and how to show them."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from matplotlib.figure import Figure

from abnkit.reports import Report, Row


@dataclass(frozen=True)
class StudyReport(Report):
    heading: str
    outcomes: Sequence[Any] = field(repr=False)  # dataclasses, each of which becomes a row
    chart: Callable[[str], Figure] = field(repr=False)  # takes the heading; see `charts.Chart`
    table: list[Row] | None = field(default=None, repr=False)  # is printed in place of the rows
    remarks: Sequence[str] = ()

    def title(self) -> str:
        return self.heading

    def rows(self) -> list[Row]:
        return [asdict(outcome) for outcome in self.outcomes]

    def shown_rows(self) -> list[Row]:
        return self.rows() if self.table is None else self.table

    def notes(self) -> list[str]:
        return list(self.remarks)

    def plot(self) -> Figure:
        return self.chart(self.heading)


def verdicts_by_method(outcomes: Sequence[Any], *columns: str) -> list[Row]:
    """Returns a row for each value of `columns`, with each method's verdict and error."""
    rows: dict[tuple[Any, ...], Row] = {}
    for outcome in outcomes:
        case = {column: getattr(outcome, column) for column in columns}
        text = f"{outcome.verdict} {outcome.error:.1e}".removesuffix(" nan").removesuffix(" inf")
        rows.setdefault(tuple(case.values()), case)[outcome.method] = text
    return list(rows.values())
