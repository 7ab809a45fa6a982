"""A small training run whose faults can be placed."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import nn

from tests.precision.models import Attention


class Network(nn.Module):
    """It overflows in "square" on an input of a few hundred, and only where dropout lets it."""

    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Linear(8, 8), nn.BatchNorm1d(6)
        self.drop, self.square, self.attention = nn.Dropout(0.3), Square(), Attention(1)
        self.last = nn.Linear(8, 3)

    def forward(self, x):
        y = self.square(self.drop(self.first(x)))
        return self.last(self.attention(F.relu(self.norm(y)))).mean(1)


class Square(nn.Module):
    def forward(self, x):
        return x * x


def batch(step, gain=1.0):
    generator = torch.Generator().manual_seed(step)
    x = torch.randn(4, 6, 8, generator=generator)
    return x * gain, torch.randint(3, (4,), generator=generator)


def made(scale=64.0, model=Network, **options):
    torch.manual_seed(0)
    model = model()
    optimizer = torch.optim.Adam(model.parameters(), **options)
    return model, optimizer, torch.amp.GradScaler("cpu", scale or 1.0, enabled=bool(scale))


def train(model, optimizer, scaler, steps, gains=(), parts=1, loss=F.cross_entropy):
    """`gains` multiply the batches, by their number. A step has `parts` batches."""
    for step in range(steps):
        optimizer.zero_grad()
        for number in range(step * parts, (step + 1) * parts):
            x, y = batch(number, dict(gains).get(number, 1))
            early = (number + 1) % parts and hasattr(model, "no_sync")
            with model.no_sync() if early else nullcontext():
                with torch.autocast("cpu", torch.float16):
                    value = loss(model(x).float(), y)
                scaler.scale(value).backward()
        scaler.step(optimizer)
        scaler.update()


def state_of(model, optimizer, scaler):
    gradients = [p.grad for p in model.parameters()]
    moments = [[*state.values()] for state in optimizer.state.values()]
    return [*model.state_dict().values()], gradients, moments, scaler.get_scale(), torch.rand(3)


def assert_identical(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0, equal_nan=True)
