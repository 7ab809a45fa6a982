"""Runs that learn too little though every value is finite, and healthy ones that look like them."""

import json
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import abnkit
from abnkit.precision import Policy
from abnkit.reports.figures import png_bytes

pytestmark = pytest.mark.filterwarnings("ignore:abnkit.monitor_precision")


def network(dtype=torch.float32):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 1)).to(dtype)


def watched(model, optimizer, steps=12, gain=1.0, context=nullcontext, schedule=None, **options):
    x = torch.randn(64, 16).to(model[0].weight.dtype)
    with abnkit.monitor_precision(model, optimizer, **options) as report:
        for _ in range(steps):
            optimizer.zero_grad()
            with context():
                loss = (model(x).float() - x[:, :1]).square().mean()
            (loss * gain).backward()
            optimizer.step()
            if schedule:
                schedule.step()
    return report


def kinds(report):
    return [stall.kind for stall in report.stalls]


def test_the_share_of_lost_updates_is_the_true_one(tmp_path):
    model, weights = network(torch.bfloat16), []
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5)
    optimizer.register_step_post_hook(
        lambda *_: weights.append(nn.utils.parameters_to_vector(model.parameters()))
    )
    with pytest.warns(UserWarning, match="updates round away.*It affects 2, 0.*master weights"):
        report = watched(model, optimizer, folder=tmp_path)
    (stall,) = report.stalls
    assert stall.share == pytest.approx(float((weights[10] == weights[9]).double().mean()))
    assert "No fault" not in str(report) and "spacing" in str(report)
    assert "headroom" not in str(report)
    figure = report.plot()
    assert png_bytes(figure) and figure.axes[1].get_legend_handles_labels()[1] == [" lost updates"]
    assert 65504 not in [line.get_ydata()[0] for line in figure.axes[0].lines]
    last = json.loads((tmp_path / "precision.jsonl").read_text().splitlines()[-1])
    assert (last["event"], last["kind"], last["step"]) == ("stall", "lost updates", 10)


def test_master_weights_lose_no_update():
    policy, x = Policy("O2", torch.bfloat16), torch.randn(8, 16)
    model = policy.prepare(network())
    stepper = policy.stepper(torch.optim.AdamW(model.parameters(), 5e-5))
    with abnkit.monitor_precision(model, stepper, every=5) as report:
        for _ in range(12):
            stepper.backward(model(x).square().mean())
            stepper.step()
    assert report.title() == "No fault in 12 steps."


class SignDescent(torch.optim.Optimizer):
    def __init__(self, parameters, stochastic):
        super().__init__(parameters, {"lr": 5e-5})
        self.stochastic = stochastic

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            exact = weight.float() - 5e-5 * weight.grad.sign().float()
            bits = exact.view(torch.int32) + torch.randint(2**16, exact.shape, dtype=torch.int32)
            weight.copy_((bits & -(2**16)).view(torch.float32) if self.stochastic else exact)


@pytest.mark.parametrize(("stochastic", "expected"), [(True, []), (False, ["lost updates"])])
def test_stochastic_rounding_is_no_stall(stochastic, expected):
    model = network(torch.bfloat16)
    assert kinds(watched(model, SignDescent(model.parameters(), stochastic), 301)) == expected


def test_a_warm_up_and_the_end_of_a_decay_are_no_stall():
    model = network(torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    factors = [step / 1e4 for step in range(12)] + [1] * 4 + [1e-4] * 9
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factors.__getitem__)
    assert not watched(model, optimizer, 24, schedule=schedule, every=1).stalls


@pytest.mark.parametrize(
    ("gain", "expected"), [(1, []), (1e-5, ["underflow"]), (0, ["zero gradients"])]
)
def test_gradients_that_vanish(gain, expected):
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    report = watched(model, optimizer, 12, gain, lambda: torch.autocast("cpu", torch.float16))
    assert kinds(report) == expected and report.first is None


def test_a_layer_that_starts_at_zero_is_no_stall():
    model = network()
    nn.init.zeros_(model[2].weight)
    optimizer = torch.optim.Adam(model.parameters(), 1e-2)
    report = watched(model, optimizer, context=lambda: torch.autocast("cpu", torch.float16))
    assert report.title() == "No fault in 12 steps."


def test_an_eps_that_rounds_to_zero():
    model = network(torch.float16)
    assert "eps" in kinds(watched(model, torch.optim.Adam(model.parameters()), 1, gain=1e3))


@pytest.mark.parametrize("how", ["one block", "no cache", "a block for each step"])
def test_a_step_inside_autocast(how):
    model = network()
    optimizer, x, losses = torch.optim.Adam(model.parameters(), 1e-2), torch.randn(8, 16), set()
    outer = torch.autocast("cpu", cache_enabled=how != "no cache")
    outer, inner = (nullcontext(), outer) if "each" in how else (outer, nullcontext())
    with abnkit.monitor_precision(model, optimizer) as report, outer:
        for _ in range(3):
            with inner:
                (loss := model(x).float().sum()).backward()
                optimizer.step()
            losses.add(loss.item())
    assert (len(losses) == 1) == (how == "one block") == (kinds(report) == ["stale autocast"])
