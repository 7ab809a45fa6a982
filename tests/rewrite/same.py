"""Checks a converted model against the stock one that it was copied from, in float64."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import abnkit
from tests.saved import bytes_held

STRATEGIES = ("recompute", "inplace")


def scrambled(model):
    """In float64, with norms whose every value matters, and weights of both signs."""
    model.double()
    with torch.no_grad():
        for norm in model.modules():
            if getattr(norm, "running_var", None) is not None:
                norm.running_var.uniform_(0.5, 2)
                norm.running_mean.normal_(0, 0.3)
            is_norm = hasattr(norm, "running_var") or isinstance(norm, nn.GroupNorm)
            if is_norm and norm.weight is not None:
                norm.weight.uniform_(0.5, 1.5).mul_(torch.randn_like(norm.weight).sign())
                norm.bias.normal_(0, 0.3)
    return model


def pair(model, **settings):
    return scrambled(model), abnkit.convert(copy.deepcopy(model), **settings)


def images(*shape):
    return torch.randn(shape or (3, 4, 5, 6), dtype=torch.float64)


def step(model, x, run=None, backward=True):
    """Everything that one step yields or changes."""
    torch.manual_seed(1)
    model.zero_grad()
    leaf = x.clone().requires_grad_(backward)
    given = leaf.clone()
    with torch.set_grad_enabled(backward):
        result = model(given) if run is None else run(model, given)
    outs = [leaf for leaf in tree_leaves(result) if leaf is not None]
    assert outs and all(type(out) is torch.Tensor for out in outs)
    if backward:
        noise = torch.Generator().manual_seed(2)
        sum((out * torch.randn(out.shape, generator=noise)).sum() for out in outs).backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    return {
        "outputs": [out.detach() for out in outs],
        "input": given.detach(),
        "input gradient": leaf.grad,
        "gradients": gradients,
        "buffers": {name: buffer.clone() for name, buffer in model.named_buffers()},
    }


def assert_close(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-9, atol=1e-9)


def assert_same(stock, converted, x=None, run=None, backward=True):
    x = images() if x is None else x
    for training in (True, False, True):
        for with_backward in {backward, False}:
            results = [step(m.train(training), x, run, with_backward) for m in (converted, stock)]
            assert_close(*results)


def fused(model):
    """What each norm's last call took in, by the norm's name."""
    norms = dict(model.named_modules())
    return {
        site.name: _taken_in(site.pattern) if site.observed else None
        for site in abnkit.summary(model).sites
        if "_abnkit" in vars(norms[site.name]) and site.pattern.startswith("norm")
        if site.reason != "excluded"
    }


def _taken_in(pattern):
    parts = pattern.split(" + ")[1:]
    return " ".join(parts + ["identity"] * (parts in ([], ["add"])))


def held(model, x):
    return bytes_held(model, lambda: model(x))


def conv(channels=4):
    return nn.Conv2d(channels, channels, 3, padding=1, bias=False)


class Parts(nn.Module):
    """Layers for a test's own forward."""

    def __init__(self):
        super().__init__()
        self.conv, self.bn = conv(), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = conv(), nn.BatchNorm2d(4)
        self.relu, self.leaky = nn.ReLU(inplace=True), nn.LeakyReLU(0.2, inplace=True)


def network(forward):
    return type("Network", (Parts,), {"forward": forward})()


class Block(Parts):
    def forward(self, x):
        out = self.leaky(self.bn(self.conv(x)))
        out = self.bn2(self.conv2(out))
        out += x
        return self.relu(out)


def blocks(count=2):
    return nn.Sequential(*(Block() for _ in range(count)), conv())
