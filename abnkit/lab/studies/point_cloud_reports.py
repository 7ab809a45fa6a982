"""What the point-cloud study found."""

import itertools
import statistics
from dataclasses import asdict, dataclass, field
from typing import TYPE_CHECKING

from abnkit.lab.data.voxels import LARGEST_INTENSITY, SHAPES
from abnkit.lab.studies.accuracy import OUTPUT_TOLERANCES
from abnkit.lab.studies.voxel_training import Training
from abnkit.reports import Report, Row

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_LAST_STEPS = 10  # the final loss is their mean


@dataclass(frozen=True)
class VoxelMean:
    dtype: str
    count: int
    method: str
    found_mean: float
    error: float
    verdict: str


@dataclass(frozen=True)
class MeansReport(Report):
    means: tuple[VoxelMean, ...]

    def title(self) -> str:
        return f"The mean of one voxel's intensities, from 0 to {LARGEST_INTENSITY}"

    def rows(self) -> list[Row]:
        return [asdict(mean) for mean in self.means]

    def shown_rows(self) -> list[Row]:
        return [
            {"dtype": dtype, "points": count}
            | {
                m.method: f"{m.verdict} {m.error:.1e}" if m.error < float("inf") else m.verdict
                for m in group
            }
            for (dtype, count), group in itertools.groupby(self.means, lambda m: (m.dtype, m.count))
        ]

    def notes(self) -> list[str]:
        return [
            "Figures are relative errors against float64.",
            "index_add divides one index_add by another. scatter_reduce is torch's own mean.",
        ]

    def dtypes(self) -> list[str]:
        return list(dict.fromkeys(mean.dtype for mean in self.means))

    def plot(self) -> "Figure":
        from abnkit.lab.studies import charts

        figure, grid = charts.panels(1, len(self.dtypes()), (4, 2.8), sharey=True)
        for axes, dtype in zip(grid.flat, self.dtypes(), strict=True):
            self.draw(axes, dtype)
        charts.add_legend(figure, self.title())
        return figure

    def draw(self, axes: "Axes", dtype: str) -> None:
        from abnkit.lab.studies import charts

        means = sorted((m for m in self.means if m.dtype == dtype), key=lambda m: m.count)
        for index, method in enumerate(dict.fromkeys(mean.method for mean in means)):
            counts, errors = zip(
                *((m.count, m.error) for m in means if m.method == method), strict=True
            )
            charts.draw_series(axes, counts, errors, method, index)
        charts.error_scale(axes, f"{dtype}: scatter mean", OUTPUT_TOLERANCES[dtype])
        axes.set(xscale="log", xlabel="count in the voxel (points)", ylabel="relative error")


@dataclass(frozen=True)
class PointCloudReport(Report):
    crowd: int
    means: MeansReport = field(repr=False)
    trainings: tuple[Training, ...] = field(repr=False)  # the first is in float32

    def title(self) -> str:
        return f"A voxel network, with {self.crowd:,} extra points in one voxel of each batch"

    def rows(self) -> list[Row]:
        trainings = [{"part": "training"} | _row(training) for training in self.trainings]
        return trainings + [{"part": "mean"} | row for row in self.means.rows()]

    def shown_rows(self) -> list[Row]:
        return [
            {
                **training.setup._asdict(),
                "scans a rank": " + ".join(map(str, training.shares)),
                "outcome": _outcome(training),
                "skipped steps": training.skipped_steps,
                "final loss": _final_loss(training),
                "accuracy": None if training.accuracy is None else f"{training.accuracy:.1%}",
            }
            for training in self.trainings
        ]

    def notes(self) -> list[str]:
        messages = dict.fromkeys(t.message for t in self.trainings if t.message)
        return [
            "O1 is autocast. O2 and O3 cast the model and its input, as .half() does.",
            "tools: float32_op wraps the sparse convolution; both also uses abnkit.scatter.",
            f"Accuracy is on held-out scans. Chance is {1 / len(SHAPES):.0%}.",
            *(f"The mismatch: {message}" for message in messages),
        ]

    def __str__(self) -> str:
        return f"{self.means}\n\n{super().__str__()}"

    def _repr_html_(self) -> str:
        return self.means._repr_html_() + super()._repr_html_()

    def plot(self) -> "Figure":
        from abnkit.lab.studies import charts

        dtypes = self.means.dtypes()
        policies = list(dict.fromkeys(t.setup.policy for t in self.trainings[1:]))
        figure, grid = charts.panels(1 + len(policies), len(dtypes), (4.2, 2.5), sharey="row")
        for column, dtype in zip(grid.T, dtypes, strict=True):
            self.means.draw(column[0], dtype)
            for axes, policy in zip(column[1:], policies, strict=True):
                self._draw_losses(axes, policy, dtype)
        charts.add_legend(figure, self.title())
        return figure

    def _draw_losses(self, axes: "Axes", policy: str, dtype: str) -> None:
        from abnkit.lab.studies import charts

        trainings = [t for t in self.trainings if t.setup[:2] == (policy, dtype)]
        for order, training in enumerate([self.trainings[0], *trainings]):
            if training.outcome == "finished":
                steps = range(1, len(training.losses) + 1)
                marks = {"markevery": (2 * order % len(steps), 10), "linewidth": 1}
                label, index = _series(training)
                charts.draw_series(axes, steps, training.losses, label, index, **marks)
        failures = [f"{t.setup.tools}: {_outcome(t)}" for t in trainings if t.outcome != "finished"]
        charts.set_title(axes, f"{dtype}: training under {policy}")
        place = {"transform": axes.transAxes, "ha": "right", "va": "top", "fontsize": "small"}
        axes.text(1, 1, "\n".join(failures), **place)  # type: ignore[arg-type]
        axes.set(xlabel="step", ylabel="cross-entropy (nats)")


def _series(training: Training) -> tuple[str, int]:
    """A label, and the index of its look. Torch's mean and abnkit's look alike in every panel."""
    if training.setup.policy == "O0":
        return "float32", 2
    if len(training.shares) > 1:
        return "abnkit, uneven ranks", 4
    return ("abnkit", 0) if training.setup.tools == "both" else ("scatter_reduce", 1)


def _outcome(training: Training) -> str:
    if training.outcome == "finished":
        return training.outcome
    return f"{training.outcome} at step {len(training.losses) + (training.message is not None)}"


def _final_loss(training: Training) -> float | None:
    finished = training.outcome == "finished"
    return statistics.fmean(training.losses[-_LAST_STEPS:]) if finished else None


def _row(training: Training) -> Row:
    return {
        **training.setup._asdict(),
        "ranks": len(training.shares),
        "outcome": training.outcome,
        "skipped_steps": training.skipped_steps,
        "final_loss": _final_loss(training),
        "accuracy": training.accuracy,
        "message": training.message,
    }
