"""Small models with a known fault."""

import torch
from torch import nn

import abnkit


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def traced(function, *inputs, backward=False):
    """The report on a model whose module "1" is `function`."""
    model = nn.Sequential(nn.Identity(), Apply(lambda _: function(*inputs)), nn.Identity())
    with abnkit.trace_precision(model) as report:
        out = model(None)
        if backward:
            out.float().sum().backward()
    return report


def half(*values, grad=False):
    return torch.tensor(values, dtype=torch.float16, requires_grad=grad)


class Attention(nn.Module):
    """Its scores grow with the square of `gain`, and pass 65,504 at about 200."""

    def __init__(self, gain):
        super().__init__()
        self.qk, self.value = nn.Linear(8, 16), nn.Linear(8, 8)
        self.qk.weight.data *= gain

    def forward(self, x):
        q, k = self.qk(x).chunk(2, -1)
        scores = q @ k.transpose(1, 2)
        return x + (scores * 2.0**-17).softmax(-1) @ self.value(x)


def attention_network(gain):
    return nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8), Attention(gain), nn.Linear(8, 8))
