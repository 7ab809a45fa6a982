"""Small models of each kind, and the ways in which the budget's tests look at a step."""

import copy
import itertools

import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import ProfilerActivity, profile

import abnkit
from abnkit.memory.allocator import quiet_kineto
from tests.rewrite.same import Block, assert_close, conv, scrambled


def residual(depth=4):
    return nn.Sequential(*(Block() for _ in range(depth)), conv())


class Gated(nn.Module):
    """A depthwise convolution, a gate, channel dropout and stochastic depth."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.BatchNorm2d(4)
        self.gate, self.out = nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)

    def forward(self, x):
        y = F.silu(self.norm(self.conv(x)), inplace=True)
        y = y * self.gate(y.mean((2, 3), keepdim=True)).sigmoid()
        y = self.out(F.dropout2d(F.dropout(y, 0.2, self.training), 0.2, self.training))
        y = y * y.new_empty(len(y), 1, 1, 1).bernoulli_(0.8).div_(0.8)
        y += x
        return y


class Hourglass(nn.Module):
    """Group, instance and frozen norms, pools, upsampling, padding and a concatenation."""

    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(conv(), nn.GroupNorm(2, 4), nn.SiLU(), conv(), nn.PReLU(4))
        self.low = nn.Sequential(
            nn.MaxPool2d(2), conv(), nn.InstanceNorm2d(4, affine=True), nn.LeakyReLU(inplace=True)
        )
        self.up = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(8, 4, 3))
        self.register_buffer("scale", torch.rand(4, 1, 1) + 0.5)

    def forward(self, x):
        skip = self.down(x)
        low = F.interpolate(self.low(skip), skip.shape[2:], mode="bilinear")
        return (self.up(torch.cat([skip, low], 1)) * self.scale + 0.3).relu_() + x


class Attending(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 16, dropout, "gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 3, enable_nested_tensor=False)

    def forward(self, x):
        return self.encoder(x.flatten(2).transpose(1, 2))


class Noisy(nn.Module):
    """Random ops that have no rule, and one that writes to an argument."""

    def __init__(self):
        super().__init__()
        self.conv, self.act = conv(), nn.RReLU()

    def forward(self, x):
        y = self.act(self.conv(x + 0.1 * torch.randn_like(x)))
        return y.tanh() * torch.rand_like(y) + y[torch.randperm(len(y), device=y.device)].sin()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.lstm = nn.GRUCell(4, 4), nn.LSTM(4, 4)

    def forward(self, x):
        rows, state = x.flatten(2).permute(2, 0, 1)[:6], None
        states = torch.zeros_like(rows)
        for index, row in enumerate(rows):
            states[index] = state = self.cell(row, state)
        return self.lstm(states.tanh())[0].sin()


class Normalised(nn.Sequential):
    """Weights that forward computes, and buffers that it writes."""

    def __init__(self):
        wrappers = nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm
        super().__init__(*(m for wrap in 2 * wrappers for m in (wrap(conv()), nn.Softplus())))


def stacked(kind, depth=3):
    return lambda: nn.Sequential(*(kind() for _ in range(depth)))


MODELS = {
    "residual": residual,
    "gated": stacked(Gated),
    "hourglass": stacked(Hourglass, 2),
    "attention": lambda: Attending(0.0),
    "attention with dropout": lambda: Attending(0.2),
    "noisy": stacked(Noisy),
    "recurrent": Recurrent,
    "normalised": Normalised,
}


def twins(model, budget="min", **settings):
    return scrambled(model), abnkit.convert(copy.deepcopy(model), budget=budget, **settings)


def batch(*shape):
    return torch.randn(shape or (4, 4, 8, 8), dtype=torch.float64)


def loss_of(out):
    return (out * torch.linspace(-1, 2, out.numel(), device=out.device).view(out.shape)).sin().sum()


def train(model, x):
    out = model(x)
    loss_of(out).backward()
    return out


def outcome(model, x, run=train, seed=1):
    """All that `run(model, x)` returns or changes."""
    torch.manual_seed(seed)
    model.zero_grad()
    x = x.clone().requires_grad_()
    result = run(model, x)
    generator = torch.cuda.get_rng_state() if x.is_cuda else torch.get_rng_state()
    gradients = [tensor.grad for tensor in (x, *model.parameters())]
    return result, gradients, copy.deepcopy(list(model.buffers())), generator


def assert_steps_agree(stock, planned, run=train, shapes=((), ())):
    """The first step plans, and the later ones follow a plan."""
    for seed, shape in enumerate(shapes):
        x = batch(*shape)
        assert_close(outcome(planned, x, run, seed), outcome(stock, x, run, seed))


def replays(model):
    return sum(part.replays for part in abnkit.summary(model).plan.modules)


def peak_bytes(model, x, run=train):
    """How far the allocator's count rises in a step, with the gradients already there."""
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    if x.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run(model, x)
        return torch.cuda.max_memory_allocated() - before
    with quiet_kineto(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        run(model, x)
    events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))
