"""The shortcuts decide what the evaluator decides, and give way to any patch."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from abnkit.rewrite.fusion import known
from abnkit.rewrite.fusion.evaluator import Evaluator
from abnkit.rewrite.fusion.shortcuts import QuickEvaluator
from tests.rewrite.fusion.programs import program
from tests.rewrite.same import STRATEGIES, assert_same, conv, fused, images, pair

pytestmark = pytest.mark.filterwarnings("ignore:This converted model is saving little")


def outcomes(model):
    model(images(2, 4, 3, 3))
    return [module._record.outcome for module in model.modules() if hasattr(module, "_record")]


def unit(activation):
    return nn.Sequential(conv(), nn.BatchNorm2d(4), activation, conv())


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_same_outcomes_as_the_evaluator(strategy, tmp_path, monkeypatch):
    layers = [kind() for kind in known.ACTIVATION_LAYERS]
    layers += [
        nn.GELU("tanh"),
        nn.LeakyReLU(-1),
        nn.ELU(0.3, inplace=True),
        nn.LeakyReLU(0.2, True),
    ]
    models = [*map(unit, layers), *(program(seed, tmp_path) for seed in range(12))]
    for model in models:
        converted = pair(model, strategy=strategy)[1]
        quick = outcomes(converted)
        with monkeypatch.context() as patch:
            patch.setattr(QuickEvaluator, "call", Evaluator.call)
            assert outcomes(converted) == quick


@pytest.mark.parametrize(
    ("owner", "name", "patched"),
    [
        (F, "relu", lambda input, inplace=False: input.tanh()),
        (nn.ReLU, "forward", lambda self, input: input.tanh()),
    ],
)
def test_patched_activation_runs(monkeypatch, owner, name, patched):
    stock, converted = pair(unit(nn.ReLU()))
    assert_same(stock, converted)
    monkeypatch.setattr(owner, name, patched)
    assert_same(stock, converted)
    assert fused(converted) == {"1": "identity"}


def test_patched_convolution_may_write_to_its_input(monkeypatch):
    stock, converted = pair(unit(nn.SiLU()))
    assert_same(stock, converted)
    monkeypatch.setattr(
        nn.Conv2d, "forward", lambda self, x: torch.conv2d(x.mul_(2), self.weight, padding=1)
    )
    assert_same(stock, converted)
