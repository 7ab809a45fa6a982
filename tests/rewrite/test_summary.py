import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from tests.rewrite.same import Block, Parts, blocks, conv, images, network


def table(model):
    return {site.name: (site.pattern, site.method) for site in abnkit.summary(model).sites}


def reasons(model):
    return {site.name: site.reason for site in abnkit.summary(model).sites}


def test_lists_the_norms_and_then_what_was_seen():
    model = abnkit.convert(blocks(1).double(), "inplace")
    assert reasons(model) == {"0.bn": "it has not run", "0.bn2": "it has not run"}
    assert "once the model has run" in str(abnkit.summary(model))
    model(images())
    report = abnkit.summary(model)
    assert table(model) == {
        "0.bn": ("norm + leaky_relu", "inplace"),
        "0.bn2": ("norm + add + relu", "recompute"),
    }
    assert str(report).startswith("2 of 2 norms fused") and report.rows()[0]["observed"]
    assert len(report.plot().axes[0].patches) == 2 and not report.notes()


def test_says_why():
    def forward(self, x):
        y = self.bn(x)
        return (
            y * F.relu(y) * torch.tanh(self.bn2(x)) * checkpoint(self.inner, x, use_reentrant=False)
        )

    model = network(forward)
    model.inner = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    model.unused, model.lazy = nn.BatchNorm2d(4), nn.LazyBatchNorm2d()
    assert "has not been called" in reasons(model)["bn"]
    abnkit.convert(model)(images().float())
    found = reasons(model)
    assert "in a checkpoint" in found.pop("inner.0")
    assert found == {
        "bn": "",
        "bn2": "what comes next is tanh",
        "unused": "it has not run",
        "lazy": "left alone: it is lazy: run the model once, then convert it",
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_lists_scripted_norms_and_abnkits_layers():
    scripted = torch.jit.script(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU()))
    model = abnkit.convert(nn.Sequential(conv(), abnkit.InPlaceABN(4), scripted, Block()))
    assert table(model)["1"] == ("InPlaceABN (leaky_relu)", "inplace")
    assert reasons(model)["2.0"] == "left alone: it is scripted"
    assert model(images().float()).shape == (3, 4, 5, 6)


def test_model_without_norms():
    assert str(abnkit.summary(conv())) == "0 of 0 norms fused"


class Stateful(Parts):
    def __init__(self):
        super().__init__()
        self.kept = []
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.steps += 1
        self.kept.append(x)
        return F.relu(self.bn(self.conv(x)))


@pytest.mark.parametrize("tool", [abnkit.summary, abnkit.fold])
def test_the_model_is_not_changed(tool):
    model = abnkit.convert(Stateful())
    attributes = [set(vars(module)) for module in model.modules()]
    result = tool(model)
    for each in (model, result) if tool is abnkit.fold else (model,):
        assert (each.steps, each.kept) == (0, [])
    assert attributes == [set(vars(module)) for module in model.modules()]
