"""Builds the network that the convergence sweeps train."""

from torch import nn

from abnkit.lab.models.resnets import BasicBlock


def resnet6(classes: int = 10, channels: int = 1) -> nn.Module:
    """Builds a quick network for 28 px images. Its head sees each position of the last map."""
    return nn.Sequential(
        nn.Conv2d(channels, 16, 3, stride=2, padding=1, bias=False),
        nn.BatchNorm2d(16),
        nn.ReLU(inplace=True),
        BasicBlock(16, 16),
        BasicBlock(16, 32, stride=2),
        nn.AdaptiveAvgPool2d(7),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, classes),
    )
