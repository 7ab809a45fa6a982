"""A budget holds by measurement, whatever takes the memory that its plan did not foresee."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.remat import passes, search
from tests.remat.budget.models import assert_steps_agree, peak_bytes, replays, twins

MIB = 2**20
ROWS = 2048  # so that a layer's output has half a MiB


def stage(depth=12):
    return nn.Sequential(*(m for _ in range(depth) for m in (nn.Linear(64, 64), nn.GELU())))


class Stages(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.a, self.b, self.c, self.run, self.calls = stage(), stage(), stage(), run, 0

    def forward(self, x):
        self.calls += 1
        return self.run(self, x)


class Wasteful(torch.autograd.Function):
    """Stands for an extension's op, with a workspace in each direction."""

    @staticmethod
    def forward(ctx, x):
        return x.repeat(6, 1)[: len(x)].clone()

    @staticmethod
    def backward(ctx, grad):
        return grad.repeat(10, 1)[: len(grad)].clone()


def forces(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model.a[:4](x).sum(), x, create_graph=True)
    return model.c(model.b(slope))


def trial_gradient(model, x):
    x = x.detach().requires_grad_()
    (slope,) = torch.autograd.grad(model.a(x).sum(), x)
    return model.c(model.b(x + slope))


def tied(model, x):
    weight = model.a[0].weight.repeat(128, 1)
    return model.c(model.b(x + weight[:ROWS] if len(x) == ROWS else x)) + weight.mean(0)


SURPRISES = {
    "an op's temporaries": lambda m, x: m.b(m.a(x)).logcumsumexp(1),
    "a workspace": lambda m, x: m.c(Wasteful.apply(m.b(m.a(x)))),
    "a checkpoint": lambda m, x: m.c(checkpoint(m.b[:10], m.a(x), use_reentrant=False)),
    "a reentrant checkpoint": lambda m, x: m.c(checkpoint(m.b[:10], m.a(x), use_reentrant=True)),
    "a differentiated gradient": forces,
    "a gradient in forward": trial_gradient,
    "a tied weight": tied,
}


def step(model, x):
    model(x).square().mean().backward()


def with_a_large_loss(model, x):
    model(x).repeat(1, 3).sin().square().mean().backward()


def peaks_and_warnings(model, batches, run=step):
    """Each step that goes over has to say so itself."""
    found = []
    for x in batches:
        with warnings.catch_warnings(record=True, action="always") as caught:
            peak = peak_bytes(model, x, run)
        found.append((peak, [str(w.message) for w in caught if "budget" in str(w.message)]))
    return found


def assert_holds(found, budget, since):
    for number, (peak, said) in enumerate(found, 1):
        assert bool(said) == (peak > 1.03 * budget), (number, peak / budget, said)
        assert number < since or peak <= 1.03 * budget, (number, peak / budget)


@pytest.mark.parametrize("name", [*SURPRISES, "the loss"])
def test_a_size_holds_from_the_third_step(name):
    model, x = Stages(SURPRISES.get(name, lambda m, x: m.b(m.a(x)))), torch.randn(ROWS, 64)
    run = with_a_large_loss if name == "the loss" else step
    found = peaks_and_warnings(abnkit.convert(model, budget="10MiB"), [x] * 4, run)
    assert_holds(found, 10 * MIB, since=3)
    assert found[-1][0] > 8 * MIB  # so it replays no more than it has to


def test_a_workspace_that_forward_has_shown_holds_from_the_first_step():
    # On a CPU, so small a 3-D convolution unfolds its input to 27 times the size, both ways.
    model = Stages(lambda m, x: m.c(m.conv(m.b(m.a(x)).view(1, 32, 16, 16, 16)).view(ROWS, 64)))
    model.conv = nn.Conv3d(32, 32, 3, padding=1)
    abnkit.convert(model, budget="17MiB")
    assert_holds(peaks_and_warnings(model, [torch.randn(ROWS, 64)] * 2), 17 * MIB, since=1)


@pytest.mark.parametrize("name", SURPRISES)
def test_surprises_are_exact(name):
    assert_steps_agree(*twins(Stages(SURPRISES[name])), shapes=[(300, 64)] * 3)


@pytest.mark.parametrize("name", ["an op's temporaries", "a workspace", "a checkpoint"])
def test_a_share_holds(name):
    model, x = Stages(SURPRISES[name]), torch.randn(ROWS, 64)
    stock = peak_bytes(model, x, step)
    abnkit.convert(model, budget=0.4)
    assert_holds(peaks_and_warnings(model, [x] * 3), 0.4 * stock, since=3)
    assert abnkit.summary(model).plan.stock_peak_bytes == pytest.approx(stock, rel=0.03)


def test_the_warning_names_the_cause():
    model = abnkit.convert(Stages(SURPRISES["an op's temporaries"]), budget="10MiB")
    with pytest.warns(UserWarning, match="This step took .* temporaries at logcumsumexp") as caught:
        step(model, torch.randn(ROWS, 64))
    assert caught[0].filename == __file__


def test_new_sizes_hold_from_their_first_step():
    model = abnkit.convert(Stages(SURPRISES["a workspace"]), budget="12MiB")
    batches = [torch.randn(rows, 64) for rows in (1500, 1500, 2048, 700, 2500, 1900)]
    assert_holds(peaks_and_warnings(model, batches), 12 * MIB, since=3)


def test_a_new_size_needs_no_search(monkeypatch):
    model = abnkit.convert(Stages(SURPRISES["a workspace"]), budget="min")
    for _ in range(3):
        step(model, torch.randn(ROWS, 64))
    monkeypatch.setattr(search, "simulate", None)
    for rows in (1800, 2200, 1500):
        step(model, torch.randn(rows, 64))
    assert replays(model)


def test_paths_that_take_turns():
    model = Stages(lambda m, x: m.a(x) if m.calls % 2 else m.c(m.b(m.a(x))))
    abnkit.convert(model, budget="11MiB")
    assert_holds(peaks_and_warnings(model, [torch.randn(ROWS, 64)] * 4), 11 * MIB, since=1)


@pytest.mark.parametrize("clears", ["before forward", "after forward"])
def test_the_parameters_gradients_are_outside_the_budget(clears):
    layers = (m for _ in range(16) for m in (nn.Linear(256, 256), nn.GELU()))
    model, x = abnkit.convert(nn.Sequential(*layers), budget="3MiB"), torch.randn(256, 256)
    with warnings.catch_warnings(action="error"):
        for _ in range(3):
            if clears == "before forward":
                model.zero_grad()
            loss = model(x).square().mean()
            model.zero_grad()
            loss.backward()
    assert 2 * MIB < abnkit.summary(model).plan.measured_peak_bytes < 3.09 * MIB


def test_the_summary_has_the_allocators_peak():
    model, x = abnkit.convert(stage(), budget=0.5), torch.randn(ROWS, 64)
    for _ in range(2):
        peak = peak_bytes(model, x, step)
        plan = abnkit.summary(model).plan
        assert plan.measured_peak_bytes == pytest.approx(peak, abs=2**10)
    assert plan.peak_bytes == pytest.approx(peak, rel=0.03)
    assert "the step took" in plan.title()


NOISES = {
    "drawn": torch.randn_like,
    "with no recipe": lambda x: torch.poisson(torch.ones_like(x)),
    "from NumPy": lambda x: torch.from_numpy(np.ones(x.shape, np.float32)).to(x.dtype),
}


class Noisy(nn.ModuleList):
    def __init__(self, noise):
        super().__init__(nn.Linear(64, 64) for _ in range(12))
        self.noise = noise

    def forward(self, x):
        for layer in self:
            x = F.gelu(layer(x) + self.noise(x)) + self.noise(x) + self.noise(x)
            noise = self.noise(x)
            x = x + ((noise + 1).mean(0) + (noise * 2).mean(0))
        return x


@pytest.mark.parametrize("budget", ["min", 1, "1GiB"])
@pytest.mark.parametrize("noise", NOISES)
def test_no_step_takes_more_than_stock(noise, budget):
    model, x = Noisy(NOISES[noise]), torch.randn(ROWS, 64)
    stock = peak_bytes(model, x, step)
    abnkit.convert(model, budget=budget)
    assert max(peak_bytes(model, x, step) for _ in range(3)) <= 1.03 * stock


@pytest.mark.parametrize("noise", NOISES)
def test_sources_that_are_let_go_leave_it_exact(noise):
    assert_steps_agree(*twins(Noisy(NOISES[noise])), shapes=[(128, 64)] * 2)


@pytest.mark.filterwarnings("ignore:.*budget")
def test_a_tighter_budget_never_takes_more():
    model, x, peaks = Stages(SURPRISES["a workspace"]), torch.randn(ROWS, 64), []
    for budget in ("min", 0.05, 0.2, 0.3, 0.5):
        planned = abnkit.convert(copy.deepcopy(model), budget=budget)
        peaks.append([peak_bytes(planned, x, step) for _ in range(3)][-1])
    assert peaks[0] < 0.6 * peaks[-1]
    assert all(tight <= 1.03 * loose for tight, loose in pairwise(peaks))


def test_a_long_chain_of_small_tensors_is_replayed_too():
    model = abnkit.convert(nn.Sequential(*[nn.Tanh()] * 8000), budget=0.5)
    model(torch.ones(16, 16, requires_grad=True))
    plan = abnkit.summary(model).plan
    assert plan.peak_bytes <= 0.51 * plan.stock_peak_bytes


def jagged(model, x):
    batch = torch.nested.nested_tensor_from_jagged(x, torch.tensor([0, 10, len(x)]))
    model(batch).values().sum().backward()


def dual(model, x):
    with forward_ad.dual_level():
        out, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x, x)))
    (out * tangent).sum().backward()


def by_parts(model, x):
    model.b(model.a(x)).sum().backward()


@pytest.mark.parametrize("budget", ["min", 0.4])
@pytest.mark.parametrize("run", [jagged, dual, by_parts])
def test_a_budget_that_is_off_says_so_once(run, budget):
    model = abnkit.convert(Stages(lambda m, x: m.a(x)), budget=budget)
    found = peaks_and_warnings(model, [torch.randn(64, 64)] * 2, run)
    ((message,), second) = (said for _, said in found)
    assert "budget is off" in message and not second


@pytest.mark.filterwarnings("ignore:.*budget")
def test_one_spike_does_not_tighten_the_plan_for_good():
    def run(model, x):
        hidden = model.a(x)
        with ThreadPoolExecutor(1) as loader:
            loader.submit(lambda: len(torch.empty(2 * MIB * (model.calls == 4))))
        return model.b(hidden)

    model, x, counts = abnkit.convert(Stages(run), budget="8MiB"), torch.randn(ROWS, 64), []
    for _ in range(16):
        step(model, x)
        counts.append(replays(model))
    assert counts[-1] < 1.1 * counts[2] < 0.9 * counts[5]


def test_auto_leaves_room_for_the_gradients(monkeypatch):
    monkeypatch.setattr(passes, "free_bytes", lambda device: 10 * MIB)
    model, head, x = stage(), nn.Linear(64, 16384), torch.randn(ROWS, 64)
    for _ in range(2):
        head.zero_grad()
        with abnkit.recompute(budget="auto") as block:
            loss = head(model(x).mean(0)).sum()
        loss.backward()
    assert abnkit.summary(block).plan.measured_peak_bytes + head.weight.nbytes < 9.3 * MIB
