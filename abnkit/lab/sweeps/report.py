"""Defines the report that `sweep` and `read_sweep` return."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from abnkit.lab.charts.plot import Plot, plot_settings
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.parameters import one_of, parameters_of
from abnkit.lab.sweeps import export
from abnkit.lab.sweeps.folder import CellResult, Folder, Manifest
from abnkit.lab.sweeps.grid import cell_id
from abnkit.lab.sweeps.plots import chart_for, figure_for, named_plots
from abnkit.lab.sweeps.results import SweepResults


class SweepReport(SweepResults):
    def plot(self, name: str | None = None, **settings: Any) -> Figure:
        """Draws the first plot, the one called `name`, or a new one from `[[plot]]` keys.

        Given both a name and keys, the keys replace those of the named plot.
        """
        if not any(cell.rows for cell in self.cells):
            raise InputError("no cell has a result to plot")
        if settings and name is None:
            return figure_for(self, chart_for(self, plot_settings(settings)))
        if not (plots := named_plots(self)):
            raise InputError("no column is known to hold a measurement: give x and y")
        plot = plots[one_of("plot", name, plots) if name else next(iter(plots))]
        return figure_for(self, chart_for(self, plot_settings(settings, plot)))

    def save(
        self, folder: str | os.PathLike[str] | None = None, *, digits: int | None = None
    ) -> list[Path]:
        """Writes results.csv, the figures, the tables and report.html.

        `digits` is the number of decimal places, in tables whose plot does not set it.
        """
        digits = parameters_of(Plot)["digits"].convert(digits)
        return export.save(self, Path(folder).expanduser() if folder else self.folder, digits)


def report_on(folder: Folder, manifest: Manifest) -> SweepReport:
    stored, damaged = folder.load_all(manifest.defaults)
    cells = [
        replace(
            stored.pop(cell_id(config), CellResult(manifest.study, {}, "pending")), config=config
        )
        for config in manifest.cells()
    ]
    outside = [replace(cell, config=manifest.defaults | cell.config) for cell in stored.values()]
    return SweepReport(folder.path, manifest, cells, outside, damaged)


def read_sweep(folder: str | os.PathLike[str], *, everything: bool = False) -> SweepReport:
    """Reads the cells of the grid that last ran in `folder`, or with `everything` all results."""
    opened = Folder(Path(folder).expanduser())
    report = report_on(opened, opened.manifest())
    return (
        replace(report, cells=report.cells + report.outside, outside=[]) if everything else report
    )
