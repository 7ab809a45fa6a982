"""Writes a sweep's report: a CSV file, figures, tables, and an HTML page that stands alone."""

import base64
import csv
import html
import io
from collections import Counter
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from abnkit.lab.common import results
from abnkit.lab.common.errors import InputError
from abnkit.lab.sweeps.plots import NothingToDrawError, chart_for, figure_for, named_plots
from abnkit.lab.sweeps.results import SweepResults
from abnkit.lab.sweeps.tables import plot_table, results_table
from abnkit.reports.figures import png_bytes
from abnkit.reports.report import html_table
from abnkit.reports.typeset import PaperTable, latex_table, markdown_table

_MOST_ROWS_ON_PAGE = 5000
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; max-width: 72rem; margin: 2rem auto; padding: 0 1rem }
img { max-width: 100% }
div { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .15rem .6rem; text-align: right; white-space: nowrap }
th { border-bottom: 1px solid }
tr:nth-child(even) { background: #8881 }
"""


def save(report: SweepResults, folder: Path, digits: int | None) -> list[Path]:
    """Writes the report. If a plot cannot be drawn, it raises after writing everything else."""
    results.prepare_folder(folder)
    files, pictures, problems = {"results.csv": _csv(report)}, {}, []
    mistaken, plots = False, {}
    if any(cell.rows for cell in report.cells):
        plots = named_plots(report)
        files |= _typeset("results", results_table(report, digits))
    for name, plot in plots.items():
        try:
            chart = chart_for(report, plot)
            figure = figure_for(report, chart)
        except InputError as error:
            problems.append(f"The plot {name} was left out: {error}")
            mistaken |= not isinstance(error, NothingToDrawError)
            continue
        files[f"{name}.png"] = png_bytes(figure)
        files[f"{name}.svg"] = pictures[name] = _vector(figure, "svg")
        files[f"{name}.pdf"] = _vector(figure, "pdf")
        files |= _typeset(name, plot_table(report, chart, digits))
    files["report.html"] = _page(report, pictures, problems).encode()
    for name, content in files.items():
        results.write_whole(folder / name, content)
    if mistaken and report.manifest.plots:
        raise InputError(f"{'. '.join(problems)}. The rest of the report is in {folder}")
    return [folder / name for name in files]


def _csv(report: SweepResults) -> bytes:
    machines = {cell.id: cell.environment for cell in report.cells}
    rows = [
        row | {f"environment_{name}": value for name, value in machines[row["cell"]].items()}
        for row in report.rows()
    ]
    # Finished cells set the order of the columns, since the others lack the measurements.
    ordered = sorted(rows, key=lambda row: row["cell_status"] != "ok")
    names = list(dict.fromkeys(name for row in ordered for name in row))
    text = io.StringIO()
    lines: list[list[Any]] = [names, *([row.get(name) for name in names] for row in rows)]
    csv.writer(text).writerows([_spreadsheet_safe(value) for value in line] for line in lines)
    return text.getvalue().encode()


def _spreadsheet_safe(value: object) -> object:
    """Quotes text that starts like a formula, which a spreadsheet would otherwise run."""
    runs = isinstance(value, str) and value.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{value}" if runs else value


def _vector(figure: Figure, kind: str) -> bytes:
    """Renders reproducible bytes with editable text, and no Type 3 font, which journals refuse."""
    buffer, date = io.BytesIO(), "Date" if kind == "svg" else "CreationDate"
    with matplotlib.rc_context(
        {"svg.hashsalt": "abnkit", "svg.fonttype": "none", "pdf.fonttype": 42}
    ):
        figure.savefig(buffer, format=kind, metadata={date: None})
    return buffer.getvalue()


def _typeset(name: str, table: PaperTable) -> dict[str, bytes]:
    return {
        f"{name}.md": markdown_table(table).encode(),
        f"{name}.tex": latex_table(table, name).encode(),
    }


def _page(report: SweepResults, pictures: dict[str, bytes], problems: list[str]) -> str:
    title = html.escape(report.manifest.title)
    texts = [f"Study: {report.manifest.study}. {report.title()}", *report.notes(), *problems]
    parts = [
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
        *(f"<p>{html.escape(text)}</p>" for text in texts),
        *(
            f'<p><img alt="Plot: {html.escape(name)}" '
            f'src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"></p>'
            for name, svg in pictures.items()
        ),
        f"<h2>Cells</h2><div>{html_table(report.shown_rows())}</div>",
    ]
    if any(len(cell.rows) > 1 for cell in report.cells):
        rows = report.shown_measurements()
        cut = f" (the first {_MOST_ROWS_ON_PAGE:,} of {len(rows):,})"
        parts.append(
            f"<h2>Measurements{cut * (len(rows) > _MOST_ROWS_ON_PAGE)}</h2>"
            f"<div>{html_table(rows[:_MOST_ROWS_ON_PAGE])}</div>"
        )
    machines = Counter(tuple(c.environment.items()) for c in report.cells if c.environment)
    table = html_table([{"cells": count, **dict(facts)} for facts, count in machines.items()])
    return "\n".join([*parts, f"<h2>Hardware and libraries</h2><div>{table}</div></html>\n"])
