"""The report that `plan_memory` returns."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from abnkit.reports import Report, Row
from abnkit.reports.report import format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class FrontierPoint:
    peak_bytes: int
    share: float  # of the unconverted model's peak
    extra_seconds: float  # that the replays take
    extra_forwards: float  # the same, in forward passes
    replays: int


@dataclass(frozen=True)
class Frontier(Report):
    """The budgets that a model can meet, from the largest down, by the planner's estimates."""

    model: str
    device: str
    stock_peak_bytes: int
    points: tuple[FrontierPoint, ...]

    def title(self) -> str:
        stock = format_bytes(self.stock_peak_bytes)
        return f"Budgets for {self.model} on {self.device}, whose unconverted peak is {stock}"

    def rows(self) -> list[Row]:
        return [asdict(point) for point in self.points]

    def shown_rows(self) -> list[Row]:
        return [
            {
                "peak": format_bytes(point.peak_bytes),
                "share": f"{point.share:.2f}",
                "extra ms": f"{1000 * point.extra_seconds:,.1f}",
                "in forward passes": f"{point.extra_forwards:.2f}",
                "ops replayed": point.replays,
            }
            for point in self.points
        ]

    def notes(self) -> list[str]:
        device = "a data-centre GPU" if self.device == "meta" else "the device"
        return [f"Estimated from the ops' sizes and a model of {device}, not measured."]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import as_text, look_of, new_figure

        figure, stock = new_figure(), self.stock_peak_bytes / 2**20
        axes = figure.add_subplot(xlabel="peak (MiB)", ylabel="estimated extra time (ms)")
        peaks = [point.peak_bytes / 2**20 for point in self.points]
        times = [1000 * point.extra_seconds for point in self.points]
        for name, x, y in (("planned", peaks, times), ("stock", [stock], [0.0])):
            look = look_of(name)
            axes.plot(x, y, label=name, color=look.colour, marker=look.marker)
        axes.set_xlim(left=0)
        axes.set_title(as_text(f"Budgets for {self.model}"))
        conversions: Any = lambda x: x / stock, lambda x: x * stock
        shares = axes.secondary_xaxis("top", functions=conversions)
        shares.set_xlabel("share of the unconverted model's peak")
        axes.legend()
        return figure
