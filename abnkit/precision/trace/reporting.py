"""Holds what the reports of the tracer, the monitor and the comparison have in common."""

import html
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from abnkit.precision.trace.findings import module_label
from abnkit.reports import Report

_MOST_LABELS, _MOST_NAMED = 40, 8


class TextReport(Report):
    """Shows as plain text in Jupyter too, since a finding takes several aligned lines."""

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


@contextmanager
def stacked_panels(count: int) -> Iterator[Any]:
    """Yields axes that lie one above the other, and then puts a legend beside each."""
    from abnkit.reports.figures import new_figure

    panels = new_figure(9.5, 2 + 2.3 * count).subplots(count, sharex=True, squeeze=False)[:, 0]
    yield panels
    for axes in panels:
        if axes.get_legend_handles_labels()[0]:
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize=8, frameon=False)


def label_modules(axes: Any, modules: list[str], ranked: Sequence[str | None]) -> None:
    """Names every module of a small model on the x axis, or else the first few of `ranked`."""
    from abnkit.reports.figures import as_text

    ticks = [*range(len(modules))] if len(modules) <= _MOST_LABELS else []
    for place in (modules.index(name) for name in ranked if name is not None and name in modules):
        has_room = all(abs(place - tick) >= len(modules) / _MOST_LABELS for tick in ticks)
        if has_room and len(ticks) < _MOST_NAMED:
            ticks.append(place)
    names = [as_text(module_label(modules[tick])[-36:]) for tick in ticks]
    axes.set_xticks(ticks, names, rotation=90 * (len(modules) > 4), fontsize=7)
    axes.set_xlabel("module, in the order of the forward pass")
