"""The tables and figures of the inversion study."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from abnkit.lab.studies.accuracy import GRADIENT_TOLERANCES, severity
from abnkit.lab.studies.charts import Chart, Panel
from abnkit.lab.studies.report import StudyReport, verdicts_by_method

_MOST_NAMED = 8
_REMARKS = (
    "An error is relative L2 against float64, for the worse of the weight and input gradients.",
    "invert-all inverts every channel. inplace is InPlaceABN, which saves the input of the "
    "channels that it cannot invert well.",
)


@dataclass(frozen=True)
class GradientAccuracy:
    layer: str | None
    ratio: float  # the largest |bias / weight| of the layer's channels
    dtype: str
    slope: float
    method: str
    weight_error: float
    input_error: float
    kept_share: float | None  # the share of channels not inverted; None for stock layers
    verdict: str

    @property
    def error(self) -> float:
        return max(self.weight_error, self.input_error, key=severity)


def ratios_report(activation: str, outcomes: Sequence[GradientAccuracy]) -> StudyReport:
    table = []
    for dtype, slope in dict.fromkeys((o.dtype, o.slope) for o in outcomes):
        group = [o for o in outcomes if (o.dtype, o.slope) == (dtype, slope)]
        kept = {o.ratio: o.kept_share for o in group if o.method == "inplace"}
        rows = verdicts_by_method(group, "dtype", "slope", "ratio")
        table += [row | {"channels kept": f"{kept[row['ratio']]:.0%}"} for row in rows]
    heading = f"Gradient error of BatchNorm and {activation} against |bias| / weight"
    return StudyReport(heading, outcomes, _chart(activation, outcomes), table, _REMARKS)


def layers_report(activation: str, outcomes: Sequence[GradientAccuracy], model: str) -> StudyReport:
    table, remarks = [], list(_REMARKS)
    for dtype, slope, method in dict.fromkeys((o.dtype, o.slope, o.method) for o in outcomes):
        group = [o for o in outcomes if (o.dtype, o.slope, o.method) == (dtype, slope, method)]
        worst = max(group, key=lambda o: severity(o.error))
        kept = [o.kept_share for o in group if o.kept_share is not None]
        wrong = [str(o.layer) for o in group if o.verdict != "right"]
        table.append(
            {"dtype": dtype, "slope": slope, "method": method}
            | {"layers right": f"{len(group) - len(wrong)} of {len(group)}"}
            | {"median error": f"{statistics.median(severity(o.error) for o in group):.1e}"}
            | {"worst error": f"{worst.error:.1e}", "worst layer": worst.layer}
            | {"channels kept, mean": f"{statistics.mean(kept):.1%}" if kept else None}
        )
        if wrong:
            named = ", ".join(wrong[:_MOST_NAMED]) + (", ..." if wrong[_MOST_NAMED:] else "")
            remarks.append(f"{method}, {dtype}, slope {slope:g}, misses the tolerance at {named}")
    heading = f"Gradient error of each norm of {model}, under {activation}"
    return StudyReport(heading, outcomes, _chart(activation, outcomes), table, remarks)


def _chart(activation: str, outcomes: Sequence[GradientAccuracy]) -> Chart:
    """Describes a column of panels for each dtype, and a row for each slope."""
    layers = list(dict.fromkeys(o.layer for o in outcomes))
    by_ratio = layers == [None]

    def panel(slope: float, dtype: str) -> Panel:
        return Panel(
            f"{dtype}, {'alpha' if activation == 'elu' else 'slope'} {slope:g}",
            [
                (o.method, o.ratio if by_ratio else layers.index(o.layer) + 1, o.error)
                for o in outcomes
                if (o.dtype, o.slope) == (dtype, slope)
            ],
            "|bias| / weight" if by_ratio else "norm layer, in the order of the calls",
            "gradient error (relative L2)",
            GRADIENT_TOLERANCES[dtype],
            x_scale="log" if by_ratio else "index",
        )

    dtypes = dict.fromkeys(o.dtype for o in outcomes)
    slopes = dict.fromkeys(o.slope for o in outcomes)
    return Chart([[panel(slope, dtype) for dtype in dtypes] for slope in slopes], "col")
