"""Trains the voxel network, alone or as one rank of several, and records its losses."""

import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from abnkit.functional.scattering import scatter
from abnkit.lab.common.measure import seeded
from abnkit.lab.data.voxels import Scan, Voxels, random_scans, voxelise
from abnkit.lab.models.voxel_network import SparseConvolution, VoxelNetwork, torch_scatter
from abnkit.precision import Policy
from abnkit.precision.float32 import float32_op

# The tools of abnkit that a run uses: none, float32_op, or that and abnkit.scatter.
TOOLS = ("neither", "float32_op", "both")
_HELD_OUT_SCANS = 256
_LEARNING_RATE = 0.1  # It is constant for half the steps, and then falls to 0.


class Setup(NamedTuple):
    policy: str
    dtype: str
    tools: str


class VoxelTask(NamedTuple):
    steps: int
    batch: int
    crowd: int
    seed: int
    device: str


@dataclass(frozen=True)
class Training:
    setup: Setup
    shares: tuple[int, ...]  # the number of scans on each rank
    outcome: str  # "finished", "non-finite" or "dtype mismatch"
    losses: tuple[float, ...]  # each step's loss, up to the first that is not finite
    skipped_steps: int
    accuracy: float | None = None  # on held-out scans
    message: str | None = None  # torch's error, after a mismatch

    @property
    def ending(self) -> str:
        step = len(self.losses) + (self.message is not None)
        return self.outcome if self.outcome == "finished" else f"{self.outcome} at step {step}"

    @property
    def final_loss(self) -> float | None:
        """The mean loss of the last ten steps."""
        return statistics.fmean(self.losses[-10:]) if self.outcome == "finished" else None


def uneven_shares(batch: int, ranks: int) -> tuple[int, ...]:
    """Splits a batch unevenly: each rank takes three quarters of the samples that are left.

    With three or more ranks, the last gets none, and the one before it takes the rest.
    """
    busy = ranks if ranks < 3 else ranks - 1
    ends = [batch - batch // 4**rank for rank in range(busy)] + [batch] * (ranks - busy + 1)
    return tuple(end - start for start, end in itertools.pairwise(ends))


class VoxelTrainer:
    """Trains the network. With several `shares`, every rank must make a trainer of its own."""

    def __init__(self, task: VoxelTask, shares: tuple[int, ...] = ()) -> None:
        self.task, self.shares = task, shares or (task.batch,)
        self.synced = len(self.shares) > 1
        rank = dist.get_rank() if self.synced else 0
        own = slice(sum(self.shares[:rank]), sum(self.shares[: rank + 1]))
        generator = torch.Generator().manual_seed(task.seed)

        def scans(count: int) -> list[Scan]:
            return random_scans(count, task.crowd, generator)

        self.held_out = voxelise(scans(_HELD_OUT_SCANS), task.device)
        self.batches = [voxelise(scans(task.batch)[own], task.device) for _ in range(task.steps)]

    def train(self, setup: Setup) -> tuple[Training, nn.Module]:
        policy = Policy(setup.policy, getattr(torch, setup.dtype))
        network = policy.prepare(self._network(setup.tools))
        model = DistributedDataParallel(network) if self.synced else network
        optimizer = torch.optim.SGD(model.parameters(), lr=_LEARNING_RATE, momentum=0.9)
        stepper = policy.stepper(optimizer, loss_scale=2.0**10)
        losses: list[float] = []

        def ended(outcome: str) -> Training:
            return Training(setup, self.shares, outcome, tuple(losses), stepper.skipped_steps)

        for step, batch in enumerate(self.batches):
            decay = min(1, 2 - 2 * step / self.task.steps)
            optimizer.param_groups[0]["lr"] = _LEARNING_RATE * decay
            try:
                loss = self._loss(model, policy, batch)
            except RuntimeError as error:
                if "Float" not in str(error):
                    raise
                return replace(ended("dtype mismatch"), message=str(error)), network
            losses.append(self._total(loss))
            if not math.isfinite(losses[-1]):
                return ended("non-finite"), network
            # DistributedDataParallel averages the ranks' gradients, but these have to be added.
            stepper.backward(loss * len(self.shares))
            stepper.step()
        return replace(ended("finished"), accuracy=self._accuracy(network, policy)), network

    def _network(self, tools: str) -> nn.Module:
        convolve = SparseConvolution.apply
        with seeded(self.task.seed, torch.device(self.task.device)):
            return VoxelNetwork(
                scatter if tools == "both" else torch_scatter,
                convolve if tools == "neither" else float32_op(convolve),
                sync=self.synced,
            ).to(self.task.device)

    def _loss(self, model: nn.Module, policy: Policy, batch: Voxels) -> torch.Tensor:
        """Returns this rank's part of the batch's mean. Its own mean would be NaN with no scans."""
        with policy.context(self.task.device):
            logits = model(batch)
        return F.cross_entropy(logits.float(), batch.labels, reduction="sum") / self.task.batch

    def _total(self, loss: torch.Tensor) -> float:
        total = loss.detach().clone()
        if self.synced:
            dist.all_reduce(total)
        return float(total)

    def _accuracy(self, network: nn.Module, policy: Policy) -> float:
        with torch.no_grad(), policy.context(self.task.device):
            guesses = network.eval()(self.held_out).argmax(1)
        return float((guesses == self.held_out.labels).double().mean())


def train_on_this_rank(
    task: VoxelTask, shares: tuple[int, ...], setups: Sequence[Setup]
) -> list[tuple[Training, list[object]]]:
    """Returns each run's outcome, and the weights and statistics that it ended with."""
    trainer = VoxelTrainer(task, shares)
    return [
        (training, [tensor.tolist() for tensor in network.state_dict().values()])
        for training, network in map(trainer.train, setups)
    ]
