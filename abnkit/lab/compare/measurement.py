"""One method's figures, as a cell of a sweep returns them."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class MethodReport(Report):
    description: str
    method: str
    columns: Row

    def title(self) -> str:
        return f"{self.description}, {self.method}"

    def rows(self) -> list[Row]:
        return [dict(self.columns)]

    def plot(self) -> "Figure":
        from abnkit.lab.compare.plots import method_figure

        return method_figure(self)
