"""The result of every benchmark: a row for each method and case, with its ratios to stock."""

import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from abnkit.lab.workload.budgets import method_label
from abnkit.reports import Report, Row, format_bytes
from abnkit.reports.report import grouped

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT_VERSION = 2
_CASE_COLUMNS = ("case", "activation", "layout", "dtype")
_SHARES = {"seconds": "time_share", "peak_bytes": "peak_share"}


@dataclass(frozen=True)
class Benchmark(Report):
    heading: str
    measurements: list[Row]
    left_out: list[str]

    def title(self) -> str:
        return self.heading

    def rows(self) -> list[Row]:
        rows = []
        for group in grouped(self.measurements, [*_CASE_COLUMNS, "shape"]).values():
            stock = next((row for row in group if row["method"] == "stock"), {})
            for row in group:
                shares = {
                    new: row[old] / stock[old] for old, new in _SHARES.items() if old in stock
                }
                rows.append(row | shares)
        return rows

    def shown_rows(self) -> list[Row]:
        """Returns a row for each method, with geometric means over a case's shapes."""
        groups = grouped(self.rows(), [*_CASE_COLUMNS, "method", "budget"])
        return [_summary(group) for group in groups.values()]

    def notes(self) -> list[str]:
        return [
            "A share is a ratio to stock layers. Over several shapes, figures are geometric means.",
            *(f"Left out: {case}." for case in self.left_out),
        ]

    def plot(self) -> "Figure":
        from abnkit.reports.figures import look_of, new_figure

        rows = self.rows()
        labels = {"time_share": "time (share of stock)", "peak_share": "peak (share of stock)"}
        if not any("time_share" in row for row in rows):
            labels = {"seconds": "time (s)"}
        labels = {name: text for name, text in labels.items() if any(name in r for r in rows)}
        cases = grouped(rows, _CASE_COLUMNS)
        methods = list(dict.fromkeys(row["method"] for row in rows))
        figure = new_figure(9, 1.8 + 0.09 * len(cases) * len(methods))
        figure.suptitle(self.title(), size="medium")
        panels = figure.subplots(1, len(labels) or 1, sharey=True, squeeze=False)[0]
        points = {}
        for axes, (column, label) in zip(panels, labels.items(), strict=False):
            for place, group in enumerate(cases.values()):
                axes.axhspan(
                    place - 0.5, place + 0.5, color="black", alpha=0.05 * (place % 2), lw=0
                )
                for row in group:
                    index = methods.index(row["method"])
                    look, height = look_of(row["method"], index), (index + 0.5) / len(methods)
                    point = row[column], place + 0.8 * (height - 0.5)
                    points[row["method"]] = axes.scatter(*point, c=look.colour, marker=look.marker)
                    text = str(row.get("budget") or "")
                    axes.annotate(text, point, (5, -3), textcoords="offset points", size=7)
            axes.set(xlabel=label, xlim=(0, None), ylim=(len(cases) - 0.5, -0.5))
            axes.set_yticks(range(len(cases)), [", ".join(filter(None, key)) for key in cases])
            axes.grid(axis="x", alpha=0.3)
        figure.legend(points.values(), points, loc="outside lower center", ncols=6, frameon=False)
        return figure


def _summary(group: list[Row]) -> Row:
    def mean(column: str) -> Any:
        return statistics.geometric_mean(row[column] for row in group)

    first = group[0]
    shown = {name: first[name] for name in _CASE_COLUMNS if name in first}
    shown["method"] = method_label(first["method"], first.get("budget"))
    shown["time, ms"] = 1e3 * mean("seconds")
    if "time_share" in first:
        speedups = [1 / row["time_share"] for row in group]
        spread = f" ({min(speedups):.2f} to {max(speedups):.2f})" if len(group) > 1 else ""
        shown["share"] = f"{mean('time_share'):.2f}"
        shown["speed-up"] = f"{1 / mean('time_share'):.2f}{spread}"
    if "peak_bytes" in first:
        shown["peak"] = f"{format_bytes(first['peak_bytes'])} ({first['peak_share']:.2f})"
        shown["first step, s"] = first["first_seconds"]
    if "busy_seconds" in first:
        shown |= {"GPU busy, ms": 1e3 * first["busy_seconds"], "launches": first["launches"]}
    if "python_calls" in first:
        shown["Python calls"] = first["python_calls"]
    return shown
