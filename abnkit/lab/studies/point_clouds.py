"""Trains a voxel network in 16 bits, where a float32-only op and a scatter mean both fail."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Literal

import torch
from torch import Tensor

from abnkit.functional.scattering import scatter
from abnkit.lab.common.measure import Progress, no_progress
from abnkit.lab.common.parameters import DTYPES, Range, checked
from abnkit.lab.data.voxels import intensities
from abnkit.lab.models.voxel_network import Scatter, torch_scatter
from abnkit.lab.studies import accuracy
from abnkit.lab.studies.accuracy import OUTPUT_TOLERANCES, HalfDtype
from abnkit.lab.studies.point_cloud_report import PointCloudReport, VoxelMean, means_report
from abnkit.lab.studies.ranks import run_on_ranks
from abnkit.lab.studies.voxel_training import (
    TOOLS,
    Setup,
    Training,
    VoxelTask,
    VoxelTrainer,
    train_on_this_rank,
    uneven_shares,
)

_COUNTS = (10, 30, 100, 300, 1_000, 3_000, 10_000, 100_000)


def _index_add_mean(src: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    totals = src.new_zeros(size, src.size(1)).index_add_(0, index, src)
    return totals / src.new_zeros(size).index_add_(0, index, src.new_ones(len(src)))[:, None]


_MEANS: dict[str, Scatter] = {
    "index_add": _index_add_mean,
    "scatter_reduce": torch_scatter,
    "abnkit": scatter,
}


def _voxel_means(
    dtype: str, counts: tuple[int, ...], seed: int, device: str
) -> Iterator[VoxelMean]:
    for count in counts:
        generator = torch.Generator().manual_seed(seed)
        # Several channels, so that no one lucky rounding decides.
        src = intensities(16 * count, generator).view(count, 16).to(device, DTYPES[dtype])
        index, exact = src.new_zeros(count, dtype=torch.int64), src.double().mean(0)
        for method, mean_of in _MEANS.items():
            found = mean_of(src, index, 1, "mean")[0].double()
            error = float((found - exact).norm() / exact.norm())
            verdict = accuracy.classify(error, OUTPUT_TOLERANCES[dtype])
            yield VoxelMean(dtype, count, method, float(found.mean()), error, verdict)


def _on_uneven_ranks(task: VoxelTask, ranks: int, setups: list[Setup]) -> list[Training]:
    work = partial(train_on_this_rank, task, uneven_shares(task.batch, ranks), setups)
    results = run_on_ranks(work, ranks)
    if len(set(map(repr, results))) > 1:  # as text, where NaN equals NaN
        raise RuntimeError("the ranks ended with different weights or statistics")
    return [training for training, _ in results[0]]


@checked
def run(
    *,
    dtypes: tuple[HalfDtype, ...] = ("float16", "bfloat16"),
    policies: tuple[Literal["O1", "O2", "O3", "O3-norms"], ...] = ("O1", "O3"),
    steps: Annotated[int, Range(1, 10_000)] = 60,
    batch: Annotated[int, Range(1, 256), "scans, on all ranks together"] = 16,
    crowd: Annotated[int, Range(0, 100_000), "extra points in one voxel of each batch"] = 1_000,
    ranks: Annotated[int, Range(1, 16), "uneven gloo ranks; 1 leaves those runs out"] = 3,
    counts: Annotated[tuple[int, ...], Range(1, 2**21), "points in a lone voxel"] = _COUNTS,
    seed: int = 0,
    device: str = "cpu",
    progress: Progress = no_progress,
) -> PointCloudReport:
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
        trainings += _on_uneven_ranks(task, ranks, [s for s in halves if s.tools == "both"])
    return PointCloudReport(crowd, means_report(means), tuple(trainings))
