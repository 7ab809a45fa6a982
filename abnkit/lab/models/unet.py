"""Builds a U-Net of residual blocks with GroupNorm and SiLU, as diffusion models have."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_GROUPS = 32


class GroupNormBlock(nn.Module):
    """Normalises and activates before each convolution."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = nn.GroupNorm(_GROUPS, inputs), _conv(inputs, outputs)
        self.norm2, self.conv2 = nn.GroupNorm(_GROUPS, outputs), _conv(outputs, outputs)
        self.act = nn.SiLU()
        self.shortcut = nn.Identity() if inputs == outputs else nn.Conv2d(inputs, outputs, 1)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.conv1(self.act(self.norm1(x)))
        out: Tensor = self.conv2(self.act(self.norm2(hidden))) + self.shortcut(x)
        return out


class UNet(nn.Module):
    """Scores each class at each pixel.

    Each resolution has one of `widths` as its channels, which must be a multiple of 32.
    """

    def __init__(
        self, widths: Sequence[int] = (128, 256, 512), channels: int = 3, classes: int = 3
    ) -> None:
        super().__init__()
        self.stem = _conv(channels, widths[0])
        self.encoder = nn.ModuleList(_stage(*pair) for pair in pairwise([widths[0], *widths]))
        self.decoder = nn.ModuleList(
            _stage(coarse + fine, fine) for coarse, fine in pairwise(reversed(widths))
        )
        self.head = _conv(widths[0], classes)

    def forward(self, x: Tensor) -> Tensor:
        x, skips = self.stem(x), list[Tensor]()
        for stage in self.encoder:
            x = stage(F.avg_pool2d(x, 2) if skips else x)
            skips.append(x)
        skips.pop()
        for stage in self.decoder:
            skip = skips.pop()
            # CUDA's autocast upsamples in float32.
            x = F.interpolate(x, skip.shape[2:]).to(skip.dtype)
            x = stage(torch.cat([x, skip], 1))
        scores: Tensor = self.head(x)
        return scores


def _conv(inputs: int, outputs: int) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, padding=1)


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(GroupNormBlock(inputs, outputs), GroupNormBlock(outputs, outputs))
