"""Factories for the tests, which name them as users name theirs."""

from types import SimpleNamespace

from torch import nn


def linear():
    return nn.Sequential(nn.Flatten(), nn.Dropout(0.1), nn.Linear(64, 10))


def features():
    return nn.Conv2d(1, 10, 3)


def frozen():
    return linear().requires_grad_(False)


class ColourWithLogits(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 10, 8)

    def forward(self, x):
        return SimpleNamespace(logits=self.conv(x).flatten(1))
