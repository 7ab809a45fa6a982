"""Flips and shifts images. The random draws are made first, so that ranks can split them."""

import torch
from torch import Tensor
from torch.nn import functional as F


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
