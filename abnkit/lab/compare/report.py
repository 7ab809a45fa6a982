"""The results of `abnkit compare`."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from abnkit.lab.common import naive_statistics, results
from abnkit.lab.compare.measurement import Measurement
from abnkit.reports import Report, Row, format_bytes

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Comparison(Report):
    description: str
    settings: dict[str, Any]
    environment: dict[str, Any]
    methods: list[Measurement]  # for each dtype, stock first
    overflow: list[naive_statistics.MeanAndVariance]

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
        notes = [f"In brackets: ratio to stock. Largest batch: in {memory}, with SGD's state."]
        if self.peak_column != "peak_bytes":
            notes.append("Peaks count workspaces. Of the largest batches, only compile's does.")
        notes += dict.fromkeys(f"{r.method} wraps {r.wrapped}." for r in self.methods if r.wrapped)
        failed = (row for row in self.methods if row.failure)
        return notes + [f"{row.label} in {row.dtype}: {row.failure}." for row in failed]

    def plot(self) -> "Figure":
        from abnkit.lab.compare.plots import comparison_figure

        title = f"{self.description}\n{self.environment['device']}"
        return comparison_figure(title, self.methods, self.peak_column)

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
