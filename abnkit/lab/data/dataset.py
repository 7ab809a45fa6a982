"""Holds a labelled data set, and converts its images to float32 one batch at a time."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol, Self

import torch
from torch import Tensor
from torch.nn import functional as F

_HELD_OUT_EVERY = 5
_SAMPLES_FOR_MOMENTS = 512


class Images(Protocol):
    """A tensor (N, C, H, W) of values from 0 to 255, or an object that reads one from disk."""

    def __getitem__(self, indices: Tensor, /) -> Tensor: ...


@dataclass(frozen=True)
class Split:
    images: Images
    labels: Tensor

    def __len__(self) -> int:
        return len(self.labels)

    def sample(self, count: int | None) -> Tensor:
        """Returns the indices of at most `count` random images, the same ones in every run."""
        if count is None or count >= len(self):
            return torch.arange(len(self))
        return torch.randperm(len(self), generator=torch.Generator().manual_seed(0))[:count]


@dataclass(frozen=True)
class Dataset:
    name: str
    classes: int
    train: Split
    test: Split
    resolution: int | None = None  # None leaves the images as they are stored

    def at(self, resolution: int | None) -> Self:
        return replace(self, resolution=resolution)

    @property
    def channels(self) -> int:
        return len(self._moments[0])

    def batch(self, split: Split, indices: Tensor, device: torch.device) -> tuple[Tensor, Tensor]:
        """Returns float32 images, standardised by the training set's statistics, and labels."""
        mean, std = (moment.to(device) for moment in self._moments)
        images = (split.images[indices].to(device) - mean) / std
        if self.resolution is not None:
            images = F.interpolate(images, self.resolution, mode="bilinear", antialias=True)
        return images, split.labels[indices].to(device)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        pixels = self.train.images[self.train.sample(_SAMPLES_FOR_MOMENTS)].float()
        std, mean = torch.std_mean(pixels, dim=(0, 2, 3), correction=0)
        # A channel that never changes would be divided by 0.
        return mean.view(-1, 1, 1), std.where(std > 1e-3, 1).view(-1, 1, 1)


def split_by_class(labels: Tensor) -> tuple[Tensor, Tensor]:
    """Returns training and test indices. Every fifth image of each class is for testing."""
    held_out = torch.zeros(len(labels), dtype=torch.bool)
    for label in labels.unique():
        held_out[torch.where(labels == label)[0][1::_HELD_OUT_EVERY]] = True
    return torch.where(~held_out)[0], torch.where(held_out)[0]
