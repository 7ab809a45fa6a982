import copy
import functools
from collections import defaultdict
from types import SimpleNamespace
from typing import ClassVar

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from tests.rewrite.same import Block, Parts, assert_close, blocks, conv, images, network


def table(model):
    return {site.name: (site.pattern, site.method) for site in abnkit.summary(model).sites}


def reasons(model):
    return {site.name: site.reason for site in abnkit.summary(model).sites}


def test_expects_what_a_run_then_shows():
    model = abnkit.convert(blocks(1).double(), "inplace")
    expected = {
        "0.bn": ("norm + leaky_relu", "inplace"),
        "0.bn2": ("norm + add + relu", "recompute"),
    }
    assert table(model) == expected and "Expected from the code" in str(abnkit.summary(model))
    model(images())
    report = abnkit.summary(model)
    assert table(model) == expected and not report.notes()
    assert str(report).startswith("2 of 2 norms fused") and report.rows()[0]["observed"]
    assert len(report.plot().axes[0].patches) == 2


def test_says_why():
    def forward(self, x):
        y = self.bn(x)
        return F.relu(y) * y * torch.tanh(self.bn2(x)) * self.hooked(x)

    model = network(forward)
    model.hooked = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU())
    model.hooked[1].register_forward_hook(lambda *_: pytest.fail("summary ran a hook"))
    model.unused, model.lazy = nn.BatchNorm2d(4), nn.LazyBatchNorm2d()
    assert "has not been called" in reasons(model)["bn"]
    assert reasons(abnkit.convert(model)) == {
        "bn": "its output has another reader",
        "bn2": "tanh comes next, and has no fused form",
        "hooked.0": "a hook or a wrapper on ReLU would see it",
        "unused": "no call of it has been seen",
        "lazy": "left alone: it is lazy: run the model once, then convert it",
    }


SEEN = []


class Awkward(Parts):
    def __init__(self):
        super().__init__()
        self.calls, self.kept, self.inner = 0, [], Block()
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.steps += torch.rand(())
        self.kept.append(x)
        SEEN.append(x)
        x = self.relu(self.bn(x))
        for _ in range(len(x)):
            x = self.inner(x)
        return x


def test_goes_part_by_part_and_changes_nothing():
    model = abnkit.convert(Awkward())
    state, random = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    patterns = {name: pattern for name, (pattern, _) in table(model).items()}
    assert patterns["bn"] == "norm + relu" and patterns["inner.bn2"] == "norm + add + relu"
    assert (model.calls, model.kept, SEEN) == (0, [], [])
    assert_close((model.state_dict(), torch.get_rng_state()), (state, random))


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
    shared: ClassVar = {}

    def __init__(self):
        super().__init__()
        self.state, self.nested = SimpleNamespace(h=0), {"list": [0], "lazy": defaultdict(list)}
        self.stream = iter(range(9))

    @functools.cached_property
    def grid(self):
        return SEEN.append("grid")

    def forward(self, x):
        y = F.relu(self.bn(x))
        self.shared["y"] = self.state.h = self.nested["list"][0] = Stateful.last = y
        self.nested["list"] += [y]
        self.nested["lazy"]["key"].append(y)
        alias = SEEN
        alias += [self.grid, next(self.stream)]
        [SEEN.append(y) for _ in range(2)]
        try:
            SEEN.append(y)
        finally:
            del self.nested["lazy"]
        self.count(y)
        y = F.relu(self.bn2(y))
        for _ in self.stream:
            pass
        return y

    def count(self, y):
        global LAST
        LAST = y


LAST = None


@pytest.mark.parametrize("tool", [abnkit.summary, abnkit.fold])
def test_nothing_that_the_model_can_reach_is_changed(tool):
    model = abnkit.convert(Stateful())
    attributes = [set(vars(module)) for module in model.modules()]
    result = tool(model)
    for each in (model, result) if tool is abnkit.fold else (model,):
        assert (each.state.h, each.nested, next(each.stream)) == (0, {"list": [0], "lazy": {}}, 0)
    assert (Stateful.shared, SEEN, LAST, hasattr(Stateful, "last")) == ({}, [], None, False)
    assert attributes == [set(vars(module)) for module in model.modules()]
    assert table(model)["bn2"] == ("norm + relu", "recompute")
