"""Trains an image classifier, and tests it after each epoch."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from abnkit.lab.common.measure import Progress
from abnkit.lab.data import Dataset, Split
from abnkit.lab.training.placement import Placement
from abnkit.precision import Policy
from abnkit.reports import Row

Optimizer = Literal["sgd", "adamw"]

_WARM_UP_SHARE = 0.2
_LEAST_TEST_BATCH = 64
_PROGRESS_SECONDS = 2


@dataclass(frozen=True)
class TrainingRecipe:
    batch: int  # over all ranks
    epochs: int
    optimizer: Optimizer
    learning_rate: float
    weight_decay: float
    augment: bool
    channels_last: bool
    seed: int


@dataclass(frozen=True)
class BatchSource:
    """Makes batches in the form that the model takes."""

    data: Dataset
    train_indices: Tensor
    test_indices: Tensor
    device: torch.device
    channels: int  # grey images are repeated for a model that takes colour

    def batch(self, split: Split, indices: Tensor) -> tuple[Tensor, Tensor]:
        images, labels = self.data.batch(split, indices, self.device)
        return images.expand(-1, self.channels, -1, -1), labels


class ClassifierTrainer:
    """Trains a model. Every rank draws the same batches and takes its share of each."""

    def __init__(
        self,
        model: nn.Module,
        source: BatchSource,
        recipe: TrainingRecipe,
        policy: Policy,
        placement: Placement,
    ) -> None:
        self.source, self.recipe, self.policy, self.placement = source, recipe, policy, placement
        if recipe.channels_last:
            model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.model = policy.prepare(model)
        self.parallel = placement.wrap(self.model)
        self.optimizer = _optimizer(self.model, recipe)
        self.stepper = policy.stepper(self.optimizer)
        self.generator = torch.Generator().manual_seed(recipe.seed)
        self.steps_per_epoch = len(source.train_indices) // recipe.batch
        self.steps = 0

    def epochs(self, progress: Progress) -> Iterator[Row]:
        started, reported_at = time.monotonic(), -float("inf")
        for number in range(1, self.recipe.epochs + 1):
            doing = f"epoch {number} of {self.recipe.epochs}"
            self.parallel.train()
            losses = torch.zeros((), dtype=torch.float64, device=self.placement.device)
            for indices in self._shuffled_batches():
                if time.monotonic() - reported_at > _PROGRESS_SECONDS:
                    progress(doing, self._share_done(self.steps))
                    reported_at = time.monotonic()
                losses += self._step(indices)
            # The steps, the skipped steps and the seconds count from the start of the run.
            yield {
                "epoch": number,
                "steps": self.steps,
                "train_loss": self.placement.total(losses) / self.steps_per_epoch,
                "test_accuracy": self._test_accuracy(),
                "skipped_steps": self.stepper.skipped_steps,
                "seconds": time.monotonic() - started,
            }

    def _shuffled_batches(self) -> Tensor:
        indices = self.source.train_indices
        shuffled = indices[torch.randperm(len(indices), generator=self.generator)]
        return shuffled[: self.steps_per_epoch * self.recipe.batch].view(-1, self.recipe.batch)

    def _step(self, indices: Tensor) -> Tensor:
        """Returns this process's part of the batch's mean loss."""
        images, labels = self.source.batch(self.source.data.train, self.placement.share(indices))
        if self.recipe.augment:
            images = moved(images, self.placement.share(draw_moves(len(indices), self.generator)))
        for group in self.optimizer.param_groups:
            group["lr"] = self.recipe.learning_rate * _one_cycle(self._share_done(self.steps + 0.5))
        with self.policy.context(self.placement.device):
            logits = self._logits(self.parallel, images)
            # A mean over each rank's own samples would give ranks with fewer too much weight.
            loss = F.cross_entropy(logits, labels, reduction="sum") / len(indices)
        self.stepper.backward(loss * self.placement.processes)  # the ranks' gradients are averaged
        self.stepper.step()
        self.steps += 1
        return loss.detach()

    @torch.no_grad()
    def _test_accuracy(self) -> float:
        self.placement.share_buffers(self.model)
        self.model.eval()
        share = self.placement.share(self.source.test_indices)
        size = max(_LEAST_TEST_BATCH, self.recipe.batch // self.placement.ranks)
        right = torch.zeros((), dtype=torch.int64, device=self.placement.device)
        for start in range(0, len(share), size):
            images, labels = self.source.batch(self.source.data.test, share[start : start + size])
            with self.policy.context(self.placement.device):
                logits = self._logits(self.model, images)
            # The argmax of NaNs is the first class, which would sometimes count as right.
            right += ((logits.argmax(1) == labels) & logits.isfinite().all(1)).sum()
        return self.placement.total(right) / len(self.source.test_indices)

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        layout = torch.channels_last if self.recipe.channels_last else torch.contiguous_format
        # Unlike contiguous(), this also sets the strides of an image with a single channel.
        output = model(images.clone(memory_format=layout))
        logits: Tensor = getattr(output, "logits", output)
        return logits.float()

    def _share_done(self, steps: float) -> float:
        return steps / (self.recipe.epochs * self.steps_per_epoch)


def _one_cycle(share_done: float) -> float:
    """Rises linearly, then falls to 0. torch's OneCycleLR fails on runs of a few steps."""
    return min(share_done / _WARM_UP_SHARE, (1 - share_done) / (1 - _WARM_UP_SHARE))


def _optimizer(model: nn.Module, recipe: TrainingRecipe) -> torch.optim.Optimizer:
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    rate, decay = recipe.learning_rate, recipe.weight_decay
    if recipe.optimizer == "adamw":
        return torch.optim.AdamW(weights, rate, weight_decay=decay)
    return torch.optim.SGD(weights, rate, momentum=0.9, weight_decay=decay, nesterov=True)


def draw_moves(count: int, generator: torch.Generator) -> Tensor:
    """Draws three numbers in [0, 1) for each image: its flip, and its shifts down and across."""
    return torch.rand(count, 3, generator=generator)


def moved(images: Tensor, moves: Tensor) -> Tensor:
    """Mirrors half of the images, and shifts each by up to an eighth, filling with 0."""
    count, _, height, width = images.shape
    flip, down, across = moves.to(images.device).unbind(1)
    images = torch.where(flip.view(-1, 1, 1, 1) < 0.5, images.flip(3), images)
    rows, columns = height // 8, width // 8
    padded = F.pad(images, (columns, columns, rows, rows))
    windows = padded.unfold(2, height, 1).unfold(3, width, 1)  # (N, C, tops, lefts, H, W)
    tops, lefts = (down * windows.shape[2]).long(), (across * windows.shape[3]).long()
    return windows[torch.arange(count, device=images.device), :, tops, lefts]
