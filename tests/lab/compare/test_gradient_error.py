import copy
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
from torch import nn

from abnkit.lab.compare import gradient_error
from abnkit.lab.compare.gradient_error import Following, GradientCheck, Recording
from abnkit.lab.workload.methods import apply_method
from abnkit.memory.step import Step
from tests.memory.models import unit


def step_of(activation, method="stock", precision=None):
    torch.manual_seed(0)
    pool = nn.MaxPool2d(3, 1, 1) if activation is nn.Identity else nn.Identity()
    units = [unit(8, 8, activation) for _ in range(3)]
    for _, norm, _ in units:
        nn.init.constant_(norm.weight, 3)  # so that values reach every kink
    model = nn.Sequential(units[0], pool, units[1], nn.Dropout(), units[2], nn.Conv2d(8, 2, 1))
    x, target = torch.randn(4, 8, 32, 32), torch.randn(4, 2, 16, 16)

    def loss(out):
        return (out[..., :16, :16].float() * target).mean()

    return Step(apply_method(model, method), (x,), {}, loss, precision)


@pytest.mark.parametrize("method", ["checkpoint", "inplace", "recompute"])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU, nn.ReLU6, nn.Hardswish, nn.Identity])
def test_kinks_and_pools_do_not_hide_the_rounding_error(activation, method, monkeypatch):
    """float16 puts many values on the wrong side, even in a small network."""
    stock, step = step_of(activation), step_of(activation, method, torch.float16)
    error = GradientCheck(stock).error(step)
    monkeypatch.setattr(gradient_error, "Following", lambda _: Following([]))
    assert 1e-4 < error < 2e-3 < GradientCheck(stock).error(step)


@pytest.mark.parametrize("method", ["inplace", "recompute", "recompute8"])
@pytest.mark.parametrize("activation", [nn.LeakyReLU, nn.PReLU, nn.ReLU6, nn.Hardswish])
def test_recording_the_branches_changes_no_gradient(activation, method):
    """In bfloat16, a site that was no longer fused or inverted would round differently."""

    def gradient(mode):
        with step_of(activation, method, torch.bfloat16).on_copies() as step:
            with mode:
                loss = step.forward()
            step.backward(loss)
            return step.model[0][0].weight.grad

    recording = Recording()
    assert torch.equal(gradient(recording), gradient(nullcontext()))
    assert len(recording.branches) == 3


@pytest.mark.parametrize("method", ["stock", "recompute"])
def test_a_wrong_gradient_shows(method):
    stock, step = step_of(nn.ReLU), step_of(nn.ReLU, method)
    check = GradientCheck(stock)
    assert 0 < check.error(step) < 1e-5
    assert check.error(replace(step, loss=lambda out: 1.01 * stock.loss(out))) == pytest.approx(
        0.01, rel=0.01
    )


def test_a_wrong_forward_shows():
    stock = step_of(nn.ReLU)
    wrong = copy.deepcopy(stock.model)
    nn.init.constant_(wrong[0][1].bias, 0.5)
    assert GradientCheck(stock).error(replace(stock, model=wrong)) > 0.02


def test_branches_are_seen_inside_compiled_code(monkeypatch):
    stock, step = step_of(nn.ReLU), step_of(nn.ReLU, precision=torch.float16)
    eager = GradientCheck(stock).error(step)
    compiled = torch.compile(step.model, backend="aot_eager", fullgraph=True)
    monkeypatch.setattr(compiled, "named_parameters", step.model.named_parameters)
    assert GradientCheck(stock).error(replace(step, model=compiled)) == pytest.approx(
        eager, rel=0.2
    )


def test_parallel_paths_of_one_shape_are_told_apart():
    class Inception(nn.Module):
        def __init__(self):
            super().__init__()
            self.short, self.long = unit(8, 8), nn.Sequential(unit(8, 8), unit(8, 8))

        def forward(self, x):
            return torch.cat([self.short(x), self.long(x)], 1).square()

    stock = Step(Inception(), (torch.randn(4, 8, 32, 32),), {})
    ours = replace(stock, model=apply_method(copy.deepcopy(stock.model), "recompute"))
    assert GradientCheck(stock).error(ours) < 1e-5
