"""Shows the results of `abnkit compare` as a table and a figure."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from abnkit.lab.common import results
from abnkit.lab.workload.budgets import method_label
from abnkit.reports import Report, Row, byte_unit, format_bytes
from abnkit.reports.figures import as_text, look_of, new_figure


@dataclass(frozen=True)
class Measurement:
    """Holds the figures of one method in one dtype. A figure that was not measured is None."""

    method: str
    dtype: str
    budget: float | str | None = None
    held_bytes: int | None = None
    peak_bytes: int | None = None
    allocator_peak_bytes: int | None = None
    total_peak_bytes: int | None = None
    largest_batch: int | None = None
    step_seconds: float | None = None
    gradient_error: float | None = None
    failure: str | None = None
    wrapped: str | None = None  # the modules that checkpoint or compile wrapped

    @property
    def label(self) -> str:
        return method_label(self.method, self.budget)


@dataclass(frozen=True)
class Comparison(Report):
    description: str
    settings: dict[str, Any]
    environment: dict[str, Any]
    methods: list[Measurement]  # for each dtype, stock first
    overflow: list[Row]  # the mean and variance of many float16 values, by each method

    @property
    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(row.dtype for row in self.methods))

    @property
    def peak_column(self) -> str:
        """Names the peak to show. If code was compiled, only the allocator's can be compared."""
        compiled = any(row.method == "compile" and row.peak_bytes for row in self.methods)
        return "allocator_peak_bytes" if compiled else "peak_bytes"

    def ratio(self, row: Measurement, column: str) -> float | None:
        """Returns the ratio of a row's figure to that of stock layers in the same dtype."""
        stock = next(other for other in self.methods if other.dtype == row.dtype)
        value, base = getattr(row, column), getattr(stock, column)
        return value / base if value is not None and base else None

    def title(self) -> str:
        return self.description + (f", {self.dtypes[0]}" if len(self.dtypes) == 1 else "")

    def rows(self) -> list[Row]:
        return [asdict(row) for row in self.methods]

    def shown_rows(self) -> list[Row]:
        rows = [self._shown(row) for row in self.methods]
        filled = [name for name in rows[0] if any(row[name] is not None for row in rows)]
        return [{name: row[name] for name in filled} for row in rows]

    def notes(self) -> list[str]:
        memory = format_bytes(self.settings["memory_bytes"])
        notes = [f"Brackets hold ratios to stock. The largest batch is for {memory}, with SGD."]
        if self.peak_column != "peak_bytes":
            notes.append(
                "The peaks include workspaces. Only compile's largest batch allows for them."
            )
        notes += dict.fromkeys(f"{r.method} wraps {r.wrapped}." for r in self.methods if r.wrapped)
        failed = (row for row in self.methods if row.failure)
        return notes + [f"{row.label} in {row.dtype}: {row.failure}." for row in failed]

    def plot(self) -> Figure:
        """Draws a row of panels for each dtype."""
        computed = any(row.gradient_error is not None for row in self.methods)
        timed = any(row.step_seconds is not None for row in self.methods)
        figure = new_figure(11, 0.6 + 3.2 * len(self.dtypes))
        grid = figure.subplots(len(self.dtypes), 3, squeeze=False)
        unit, scale = byte_unit(max(row.peak_bytes or 0 for row in self.methods))
        peak = f"peak of activations ({unit})"
        for dtype, panels in zip(self.dtypes, grid, strict=True):
            rows = [row for row in self.methods if row.dtype == dtype and row.peak_bytes]
            _bars(panels[0], rows, "held_bytes", f"held for backward ({unit})", scale)
            panels[0].set_title(dtype, loc="left")
            if timed:
                _memory_against_time(panels[1], rows, self.peak_column, peak, scale)
            else:
                _bars(panels[1], rows, self.peak_column, peak, scale)
            if computed:
                _errors(panels[2], rows)
            else:
                _bars(panels[2], rows, "largest_batch", "largest batch (samples)", 1)
        for axes in figure.axes:
            axes.spines[["top", "right"]].set_visible(False)
        figure.suptitle(as_text(f"{self.description}\n{self.environment['device']}"), size=11)
        return figure

    def save(self, folder: Path) -> list[Path]:
        return results.save_report(self, asdict(self), folder, "compare")

    def _shown(self, row: Measurement) -> Row:
        def with_ratio(column: str) -> str | None:
            if (value := getattr(row, column)) is None:
                return None
            text = format_bytes(value) if column.endswith("bytes") else f"{value:.3g} s"
            return text if (ratio := self.ratio(row, column)) is None else f"{text} ({ratio:.2f})"

        return {
            "method": row.label,
            "dtype": row.dtype if len(self.dtypes) > 1 else None,
            "held for backward": with_ratio("held_bytes"),
            "peak": with_ratio(self.peak_column),
            "largest batch": row.largest_batch,
            "step time": with_ratio("step_seconds"),
            "gradient error": None if row.gradient_error is None else f"{row.gradient_error:.1e}",
        }


def _bars(axes: Axes, rows: Sequence[Measurement], column: str, label: str, scale: int) -> None:
    for row in rows:
        look, length = look_of(row.method), getattr(row, column) / scale
        bar = axes.barh(row.label, length, color=look.colour, hatch=look.hatch, edgecolor="white")
        axes.bar_label(bar, fmt="{:,.0f}" if length >= 100 else "{:.3g}", padding=3)
    axes.set_xlabel(label)
    axes.margins(x=0.18)
    axes.invert_yaxis()


def _memory_against_time(
    axes: Axes, rows: Sequence[Measurement], column: str, label: str, scale: int
) -> None:
    points = [(r, r.step_seconds, getattr(r, column) / scale) for r in rows if r.step_seconds]
    for index, (row, time, peak) in enumerate(points):
        look = look_of(row.method)
        again = any(other.method == row.method for other, _, _ in points[:index])
        style = {"color": look.colour, "markersize": 9, "fillstyle": "none" if again else "full"}
        axes.plot(time, peak, look.marker, label=row.label, **style)  # type: ignore[arg-type]
    axes.set(xlabel="training step (s)", ylabel=label)
    if points:
        # The axes start at zero, so that distances can be read as ratios.
        axes.set_xlim(0, 1.1 * max(time for _, time, _ in points))
        axes.set_ylim(0, 1.1 * max(peak for _, _, peak in points))
        axes.legend(fontsize=9, loc="best", handletextpad=0.1, facecolor="#f4f4f4")


def _errors(axes: Axes, rows: Sequence[Measurement]) -> None:
    for place, row in enumerate(rows):
        look, error = look_of(row.method), row.gradient_error
        if error is not None and 0 < error < math.inf:
            axes.plot(error, place, look.marker, color=look.colour, markersize=9)
            axes.annotate(f"{error:.1e}", (error, place), (8, -4), textcoords="offset points")
            axes.set_xscale("log")
        else:
            text = "not measured" if error is None else str(error)
            axes.text(0.05, place, text, va="center", transform=axes.get_yaxis_transform())
    if axes.get_xscale() == "log":
        axes.set_xlim(axes.dataLim.x0 / 5, axes.dataLim.x1 * 60)
    axes.set_yticks(range(len(rows)), [row.label for row in rows])
    axes.set(xlabel="gradient error (relative to float64)", ylim=(len(rows) - 0.4, -0.6))
