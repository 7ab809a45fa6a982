"""The point-cloud study's figure, and its two tables: of one voxel's mean, and of training."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from matplotlib.figure import Figure

from abnkit.lab.data.voxels import LARGEST_INTENSITY, SHAPES
from abnkit.lab.studies.accuracy import OUTPUT_TOLERANCES
from abnkit.lab.studies.charts import Chart, Panel
from abnkit.lab.studies.report import StudyReport, verdicts_by_method
from abnkit.lab.studies.voxel_training import Training
from abnkit.reports import Report, Row

_LAST_STEPS = 10  # the final loss is their mean


@dataclass(frozen=True)
class VoxelMean:
    dtype: str
    count: int
    method: str
    found_mean: float
    error: float
    verdict: str


def means_report(means: Sequence[VoxelMean]) -> StudyReport:
    return StudyReport(
        f"The mean of one voxel's intensities, from 0 to {LARGEST_INTENSITY}",
        means,
        Chart([_mean_panels(means)]),
        verdicts_by_method(means, "dtype", "count"),
        [
            "Figures are relative errors against float64, for a voxel of `count` points.",
            "index_add divides one index_add by another. scatter_reduce is torch's own mean.",
        ],
    )


def _mean_panels(means: Sequence[VoxelMean]) -> list[Panel]:
    return [
        Panel(
            f"{dtype}: scatter mean",
            [(mean.method, mean.count, mean.error) for mean in means if mean.dtype == dtype],
            "count in the voxel (points)",
            "relative error",
            OUTPUT_TOLERANCES[dtype],
            x_scale="log",
        )
        for dtype in dict.fromkeys(mean.dtype for mean in means)
    ]


@dataclass(frozen=True)
class PointCloudReport(Report):
    crowd: int
    means: StudyReport = field(repr=False)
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
                "scans on each rank": " + ".join(map(str, training.shares)),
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

    def plot(self) -> Figure:
        dtypes = dict.fromkeys(mean.dtype for mean in self.means.outcomes)
        policies = dict.fromkeys(t.setup.policy for t in self.trainings[1:])
        losses = [[self._loss_panel(policy, dtype) for dtype in dtypes] for policy in policies]
        return Chart([_mean_panels(self.means.outcomes), *losses])(self.title())

    def _loss_panel(self, policy: str, dtype: str) -> Panel:
        trainings = [t for t in self.trainings if t.setup[:2] == (policy, dtype)]
        points = [
            (_series_name(training), step, loss)
            for training in (self.trainings[0], *trainings)
            if training.outcome == "finished"
            for step, loss in enumerate(training.losses, 1)
        ]
        failures = [f"{t.setup.tools}: {_outcome(t)}" for t in trainings if t.outcome != "finished"]
        title = f"{dtype}: training under {policy}"
        return Panel(title, points, "step", "cross-entropy (nats)", note="\n".join(failures))


def _series_name(training: Training) -> str:
    """Names a run after its scatter, so that it has that scatter's colour."""
    if training.setup.policy == "O0":
        return "float32"
    if len(training.shares) > 1:
        return "abnkit, uneven ranks"
    return "abnkit" if training.setup.tools == "both" else "scatter_reduce"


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
