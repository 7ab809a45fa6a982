"""Trains a voxel network in 16 bits, where a float32-only op and a scatter mean both fail."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import torch
from torch import Tensor

from abnkit.functional.scattering import scatter
from abnkit.lab.charts.plot import Chart, Plot
from abnkit.lab.charts.report import StudyReport
from abnkit.lab.common.measure import Progress, no_progress, relative_error
from abnkit.lab.common.parameters import DTYPES, Range, checked
from abnkit.lab.data.voxels import LARGEST_INTENSITY, SHAPES, intensities
from abnkit.lab.models.voxel_network import Scatter, torch_scatter
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import OUTPUT_TOLERANCES, HalfDtype
from abnkit.lab.studies.ranks import same_on_all_ranks
from abnkit.lab.studies.voxel_training import (
    TOOLS,
    Setup,
    Training,
    VoxelTask,
    VoxelTrainer,
    train_on_this_rank,
    uneven_shares,
)
from abnkit.reports import Row

_COUNTS = (10, 30, 100, 300, 1_000, 3_000, 10_000, 100_000)


def _index_add_mean(src: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    totals = src.new_zeros(size, src.size(1)).index_add_(0, index, src)
    return totals / src.new_zeros(size).index_add_(0, index, src.new_ones(len(src)))[:, None]


_MEANS: dict[str, Scatter] = {
    "index_add": _index_add_mean,
    "scatter_reduce": torch_scatter,
    "abnkit": scatter,
}


def _voxel_means(dtype: str, counts: tuple[int, ...], seed: int, device: str) -> Iterator[Row]:
    for count in counts:
        generator = torch.Generator().manual_seed(seed)
        # There are several channels, so that no single lucky rounding decides the result.
        src = intensities(16 * count, generator).view(count, 16).to(device, DTYPES[dtype])
        index, exact = src.new_zeros(count, dtype=torch.int64), src.double().mean(0)
        for method, mean_of in _MEANS.items():
            found = mean_of(src, index, 1, "mean")[0].double()
            error = relative_error([found], [exact])
            verdict = accuracy.classify(error, OUTPUT_TOLERANCES[dtype])
            case = {"dtype": dtype, "count": count, "method": method}
            yield case | {"found_mean": float(found.mean()), "error": error, "verdict": verdict}


@checked
def run(
    *,
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    policies: tuple[Literal["O1", "O2", "O3", "O3-norms"], ...] = ("O1", "O3"),
    steps: Annotated[int, Range(1, 10_000)] = 60,
    batch: Annotated[int, Range(1, 256), "scans, on all ranks together"] = 16,
    crowd: Annotated[int, Range(0, 100_000), "extra points in one voxel of each batch"] = 1_000,
    ranks: Annotated[int, Range(1, 16), "ranks with unequal batches; 1 skips those runs"] = 3,
    counts: Annotated[tuple[int, ...], Range(1, 2**21), "points in a single voxel"] = _COUNTS,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> StudyReport:
    """Every run starts from the same weights and sees the same scans. All ranks use one device."""
    means = [mean for dtype in dtypes for mean in _voxel_means(dtype, counts, seed, device)]
    halves = [Setup(*case) for case in itertools.product(policies, dtypes, TOOLS)]
    setups = [Setup("O0", "float32", "neither"), *halves]
    task = VoxelTask(steps, batch, crowd, seed, device)
    trainer, trainings = VoxelTrainer(task), []
    for done, setup in enumerate(setups):
        progress(f"{setup.policy} {setup.dtype}, tools: {setup.tools}", done / (2 * len(setups)))
        trainings.append(trainer.train(setup)[0])
    if ranks > 1:
        progress(f"training on {ranks} uneven ranks", 0.5)
        with_both = [setup for setup in halves if setup.tools == "both"]
        work = partial(train_on_this_rank, task, uneven_shares(batch, ranks), with_both)
        trainings += [training for training, _ in same_on_all_ranks(work, ranks)]
    return _report(crowd, means, trainings)


def _report(crowd: int, means: list[Row], trainings: list[Training]) -> StudyReport:
    labels: Row = {"x_label": "points in the voxel", "y_label": "relative error of the mean"}
    plot = Plot("count", "error", log_x=True, **labels)
    charts = [accuracy.error_chart(means, plot, OUTPUT_TOLERANCES), _loss_chart(trainings)]
    mean_table = StudyReport(
        f"The mean of one voxel's intensities, from 0 to {LARGEST_INTENSITY}",
        means,
        charts[:1],
        accuracy.verdicts_by_method(means, "dtype", "count"),
        [
            "Each figure is the relative error against float64, for a voxel of `count` points.",
            "index_add divides one index_add by another. scatter_reduce is torch's own mean.",
        ],
    )
    return StudyReport(
        f"A voxel network, with {crowd:,} extra points in one voxel of each batch",
        [*map(_row, trainings), *({"part": "mean"} | row for row in means)],
        charts,
        list(map(_shown, trainings)),
        [
            "O1 is autocast. O2 and O3 cast the model and its input, as .half() does.",
            "tools: float32_op wraps the sparse convolution; both also uses abnkit.scatter.",
            f"Accuracy is on held-out scans. Chance is {1 / len(SHAPES):.0%}.",
            *dict.fromkeys(f"The mismatch: {t.message}" for t in trainings if t.message),
        ],
        above=mean_table,
    )


def _row(training: Training) -> Row:
    return {
        "part": "training",
        **training.setup._asdict(),
        "ranks": len(training.shares),
        "outcome": training.outcome,
        "skipped_steps": training.skipped_steps,
        "final_loss": training.final_loss,
        "accuracy": training.accuracy,
        "message": training.message,
    }


def _shown(training: Training) -> Row:
    return training.setup._asdict() | {
        "scans on each rank": " + ".join(map(str, training.shares)),
        "outcome": training.ending,
        "skipped steps": training.skipped_steps,
        "final loss": training.final_loss,
        "accuracy": None if training.accuracy is None else f"{training.accuracy:.1%}",
    }


def _loss_chart(trainings: list[Training]) -> Chart:
    """Describes a panel for each policy and dtype, whose title lists the runs that failed."""
    (float32, *halves), rows = trainings, list[Row]()
    for policy, dtype in dict.fromkeys(training.setup[:2] for training in halves):
        own = [training for training in halves if training.setup[:2] == (policy, dtype)]
        failed = [f"{t.setup.tools}: {t.ending}" for t in own if t.outcome != "finished"]
        title = "\n".join([f"{dtype}, training under {policy}", *failed])
        for training in (t for t in (float32, *own) if t.outcome == "finished"):
            case = {"title": title, "method": _series_name(training)}
            rows += (case | {"step": i, "loss": loss} for i, loss in enumerate(training.losses, 1))
    plot = Plot(
        "step", "loss", series=("method",), panels=("title",), y_label="cross-entropy (nats)"
    )
    return Chart(plot, rows, len({training.setup.dtype for training in halves}), hollow=True)


def _series_name(training: Training) -> str:
    """Names a run after its scatter, so that it has that scatter's colour."""
    if training.setup.policy == "O0":
        return "float32"
    if len(training.shares) > 1:
        return "abnkit, uneven ranks"
    return "abnkit" if training.setup.tools == "both" else "scatter_reduce"
