"""Builds a network that matches the two views of a stereo camera, and image pairs to train it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

STRIDE = 8  # pixels for each feature
_DISPARITIES = 4  # the number of sideways shifts between the views that the loss chooses from
_TRUE_DISPARITY = 1
_SLOPE = 0.2


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = _conv(width, width), nn.BatchNorm2d(width)
        self.conv2, self.bn2 = _conv(width, width), nn.BatchNorm2d(width)
        self.act = nn.LeakyReLU(_SLOPE, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.act(self.bn1(self.conv1(x)))
        out: Tensor = self.act(self.bn2(self.conv2(hidden)) + x)
        return out


class StereoTower(nn.Module):
    """Applies the same weights to both views. Its batch holds left images, then right ones."""

    def __init__(self, channels: int = 1, width: int = 32) -> None:
        super().__init__()
        self.stem = _unit(channels, width, stride=1)
        self.blocks = nn.Sequential(*(ResidualBlock(width) for _ in range(3)))
        self.down = nn.Sequential(*(_unit(width, width, stride=2) for _ in range(3)))
        self.head = nn.Conv2d(width, width, 3, padding=1)

    def forward(self, views: Tensor) -> Tensor:
        features: Tensor = self.head(self.down(self.blocks(self.stem(views))))
        return features


def random_dot_pairs(shape: tuple[int, ...]) -> Tensor:
    """Returns random images, then the same ones shifted sideways and with a little noise."""
    left = torch.rand(shape[0] // 2, *shape[1:])
    right = left.roll(-STRIDE * _TRUE_DISPARITY, -1).lerp(torch.rand_like(left), 0.1)
    return torch.cat([left, right])


def matching_loss(features: Tensor) -> Tensor:
    """Returns the cross-entropy of the true shift, scored by correlating the views' features."""
    left, right = features.float().chunk(2)
    scores = torch.stack([(left * right.roll(d, -1)).mean(1) for d in range(_DISPARITIES)], 1)
    return -F.log_softmax(scores, 1)[:, _TRUE_DISPARITY].mean()


def _conv(inputs: int, outputs: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)


def _unit(inputs: int, outputs: int, stride: int) -> nn.Sequential:
    return nn.Sequential(
        _conv(inputs, outputs, stride), nn.BatchNorm2d(outputs), nn.LeakyReLU(_SLOPE, inplace=True)
    )
