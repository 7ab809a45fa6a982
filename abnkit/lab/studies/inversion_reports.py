"""The tables and figures of the inversion study."""

import itertools
import statistics
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING, Any

from abnkit.lab.studies.accuracy import GRADIENT_TOLERANCES, severity
from abnkit.lab.studies.gradients import METHODS
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MOST_NAMED = 8


@dataclass(frozen=True)
class GradientAccuracy:
    layer: str | None
    ratio: float  # the largest |bias / weight| of the layer's channels
    dtype: str
    slope: float
    method: str
    weight_error: float
    input_error: float
    kept_share: float | None  # of the channels; None for stock layers, which invert none
    verdict: str

    @property
    def error(self) -> float:
        return max(self.weight_error, self.input_error, key=severity)


@dataclass(frozen=True)
class _InversionReport(Report):
    activation: str
    outcomes: tuple[GradientAccuracy, ...] = field(repr=False)

    def notes(self) -> list[str]:
        return [
            "An error is the larger of the weight's and the input's gradient's, relative L2 "
            "against float64.",
            "invert-all keeps no channel. inplace is InPlaceABN, which keeps the input of the "
            "channels that it cannot invert well.",
        ]

    def _groups(self) -> dict[tuple[str, float, str], list[GradientAccuracy]]:
        groups: dict[tuple[str, float, str], list[GradientAccuracy]] = {}
        for o in self.outcomes:
            groups.setdefault((o.dtype, o.slope, o.method), []).append(o)
        return groups

    def _figure(self, label: str, by_ratio: bool) -> "Figure":
        """A column for each dtype, and a row for each slope."""
        from abnkit.lab.studies import charts
        from abnkit.reports.figures import as_text

        groups = self._groups()
        dtypes = list(dict.fromkeys(o.dtype for o in self.outcomes))
        slopes = list(dict.fromkeys(o.slope for o in self.outcomes))
        figure, grid = charts.panels(
            len(slopes), len(dtypes), (3.3, 2.5), sharex=True, sharey="col"
        )
        for axes, (slope, dtype) in zip(grid.flat, itertools.product(slopes, dtypes), strict=True):
            for method in METHODS:
                series = groups[dtype, slope, method]
                style: dict[str, Any] = {"markersize": 5, "linewidth": 1 if by_ratio else 0}
                if by_ratio:
                    series = sorted(series, key=lambda o: o.ratio)
                xs = [o.ratio if by_ratio else index + 1 for index, o in enumerate(series)]
                charts.draw_series(axes, xs, [o.error for o in series], method, 0, **style)
            word = "alpha" if self.activation == "elu" else "slope"
            charts.error_scale(axes, f"{dtype}, {word} {slope:g}", GRADIENT_TOLERANCES[dtype])
            if by_ratio:
                axes.set_xscale("log")
            else:
                axes.locator_params(axis="x", integer=True)
        for axes in grid[-1]:
            axes.set_xlabel(label)
        for axes in grid[:, 0]:
            axes.set_ylabel("gradient error (relative L2)")
        charts.add_legend(figure, as_text(self.title()))
        return figure


@dataclass(frozen=True)
class RatiosReport(_InversionReport):
    def title(self) -> str:
        return f"Gradient error of BatchNorm and {self.activation} against |bias| / weight"

    def rows(self) -> list[Row]:
        return [{k: v for k, v in asdict(o).items() if k != "layer"} for o in self.outcomes]

    def shown_rows(self) -> list[Row]:
        shown: dict[tuple[str, float, float], Row] = {}
        for o in itertools.chain.from_iterable(self._groups().values()):
            first = {"dtype": o.dtype, "slope": o.slope, "ratio": o.ratio}
            row = shown.setdefault((o.dtype, o.slope, o.ratio), first)
            row[o.method] = f"{o.verdict} {o.error:.1e}".removesuffix(" nan")
            if o.method == "inplace":
                row["channels kept"] = f"{o.kept_share:.0%}"
        return list(shown.values())

    def plot(self) -> "Figure":
        return self._figure("|bias| / weight", by_ratio=True)


@dataclass(frozen=True)
class LayersReport(_InversionReport):
    description: str

    def title(self) -> str:
        return f"Gradient error of each norm of {self.description}, under {self.activation}"

    def rows(self) -> list[Row]:
        return [asdict(outcome) for outcome in self.outcomes]

    def shown_rows(self) -> list[Row]:
        rows = []
        for (dtype, slope, method), group in self._groups().items():
            worst = max(group, key=lambda o: severity(o.error))
            kept = [o.kept_share for o in group if o.kept_share is not None]
            rows.append(
                {"dtype": dtype, "slope": slope, "method": method}
                | {"layers right": f"{sum(o.verdict == 'right' for o in group)} of {len(group)}"}
                | {"median error": f"{statistics.median(severity(o.error) for o in group):.1e}"}
                | {"worst error": f"{worst.error:.1e}", "worst layer": worst.layer}
                | {"channels kept, mean": f"{statistics.mean(kept):.1%}" if kept else None}
            )
        return rows

    def notes(self) -> list[str]:
        notes = super().notes()
        for (dtype, slope, method), group in self._groups().items():
            if wrong := [str(o.layer) for o in group if o.verdict != "right"]:
                named = ", ".join(wrong[:_MOST_NAMED]) + (", ..." if wrong[_MOST_NAMED:] else "")
                notes.append(f"{method}, {dtype}, slope {slope:g}, misses the tolerance at {named}")
        return notes

    def plot(self) -> "Figure":
        return self._figure("norm layer, in the order of the calls", by_ratio=False)
