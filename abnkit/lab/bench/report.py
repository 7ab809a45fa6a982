"""Turns a benchmark's timings into a table and a figure, with ratios to stock layers."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from abnkit.lab.charts.plot import Chart, Plot, distinct
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.workload.budgets import method_label
from abnkit.reports import Row, format_bytes
from abnkit.reports.report import grouped

FORMAT_VERSION = 2
_CASE_COLUMNS = ("case", "activation", "layout", "dtype")
_SHARES = {"seconds": "time_share", "peak_bytes": "peak_share"}
_TIME_LABEL = "time (share of stock)"


@dataclass(frozen=True, repr=False)
class Benchmark(StudyReport):
    left_out: Sequence[str] = ()  # the cases that could not run, each with its reason


def benchmark_report(heading: str, measurements: list[Row], left_out: list[str]) -> Benchmark:
    rows = []
    for group in grouped(measurements, [*_CASE_COLUMNS, "shape"]).values():
        stock = next((row for row in group if row["method"] == "stock"), {})
        for row in group:
            shares = {new: row[old] / stock[old] for old, new in _SHARES.items() if old in stock}
            rows.append(row | shares)
    table = list(map(_summary, grouped(rows, [*_CASE_COLUMNS, "method", "budget"]).values()))
    remarks = [
        "A share is a ratio to stock layers. Over several shapes, the table has geometric means, "
        "and the figure has means and ranges.",
        *(f"Left out: {case}." for case in left_out),
    ]
    return Benchmark(heading, rows, [_chart(rows)], table, remarks, left_out=left_out)


def _chart(rows: list[Row]) -> Chart:
    """Draws time against peak for whole steps, and otherwise a bar for each method's time."""

    def text(row: Row, *columns: str) -> str:
        return ", ".join(row[column] for column in columns if column in row)

    plot = Plot("input", "time_share", series=("method",), panels=("case",), y_label=_TIME_LABEL)
    if any("peak_share" in row for row in rows):
        layout = ["layout"] if len({row["layout"] for row in rows if "layout" in row}) > 1 else []
        drawn = [row | {"case": text(row, "case", *layout)} for row in rows]
        plot = replace(plot, x="peak_share", x_label="peak (share of stock)")
        panels = len(distinct(drawn, "case"))
        return Chart(plot, drawn, columns=math.ceil(panels / 2) if panels > 6 else None)
    if not any("time_share" in row for row in rows):
        plot = replace(plot, y="seconds", y_label="time")
    drawn = [
        row | {"case": text(row, "case", "activation"), "input": text(row, "layout", "dtype")}
        for row in rows
        if plot.y in row
    ]
    return Chart(replace(plot, bars=True), drawn, share_y=False)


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
