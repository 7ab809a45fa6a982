"""`with abnkit.recompute(budget=...)` covers all the code inside it."""

import copy
import gc
import warnings
import weakref
from contextlib import suppress

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.remat import search
from tests.remat.budget.models import MODELS, assert_steps_agree, loss_of, peak_bytes
from tests.remat.budget.test_measured import (
    MIB,
    ROWS,
    SURPRISES,
    Stages,
    assert_holds,
    peaks_and_warnings,
    stage,
)
from tests.rewrite.same import assert_close, scrambled


def deep_loss(out):
    for _ in range(16):
        out = out.sin()
    return out.mean()


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_it_is_exact(name, is_converted):
    stock = scrambled(MODELS[name]())
    twin = copy.deepcopy(stock)
    if is_converted:
        abnkit.convert(twin, budget=0.9)

    def run(model, x):
        with abnkit.recompute(budget="min") if model is twin else torch.enable_grad() as block:
            loss = loss_of(model(x))
        loss.backward()
        assert model is stock or any(row.replays for row in abnkit.summary(block).plan.modules)
        return loss

    assert_steps_agree(stock, twin, run)


@pytest.mark.parametrize("backward_is_inside", [False, True])
def test_it_covers_the_loss_and_reuses_its_plans(backward_is_inside, monkeypatch):
    def run(model, x):
        with abnkit.recompute(budget="5MiB"):
            loss = deep_loss(model(x))
            if backward_is_inside:
                return loss.backward()
        return loss.backward()

    model, x = stage(), torch.randn(ROWS, 64)
    assert_holds(peaks_and_warnings(model, [x] * 3, run), 5 * MIB, since=3)
    monkeypatch.setattr(search, "simulate", None)
    assert peak_bytes(model, x, run) < 1.03 * 5 * MIB


def adversarial(models, x):
    """One step of a GAN, whose generator's graph outlives the discriminator's update."""
    generator, critic = models
    fake = generator(x)
    critic.zero_grad()
    (F.softplus(-critic(x)).mean() + F.softplus(critic(fake.detach())).mean()).backward()
    with torch.no_grad():
        for weight in critic.parameters():
            weight -= 0.1 * weight.grad
    loss = F.softplus(-critic(fake)).mean()
    loss.backward()
    return loss.item()


def test_a_generator_with_its_discriminator():
    def run(models, x):
        with abnkit.recompute(budget="8MiB"):
            return adversarial(models, x)

    stock, x = nn.ModuleList([stage(), stage(8)]).double(), torch.randn(ROWS // 2, 64).double()
    models = copy.deepcopy(stock)
    assert_holds(peaks_and_warnings(models, [x] * 4, run), 8 * MIB, since=3)
    assert min(peak_bytes(stock, x, adversarial) for _ in range(4)) > 24 * MIB
    assert_close(*([(p, p.grad) for p in m.parameters()] for m in (models, stock)))


def in_chunks(model, x):
    hidden = model(x)
    leaf = hidden.detach().requires_grad_()
    for chunk in leaf.chunk(4):
        deep_loss(chunk).backward()
    hidden.backward(leaf.grad)


def with_an_adaptive_weight(model, x):
    loss = (out := model(x)).square().mean()
    (slope,) = torch.autograd.grad(loss, model.c[-2].weight, retain_graph=True)
    (loss + slope.norm() * deep_loss(out)).backward()


@pytest.mark.parametrize("train", [in_chunks, with_an_adaptive_weight])
def test_several_backward_passes_share_the_budget(train):
    def run(model, x):
        with abnkit.recompute(budget="10MiB"):
            train(model, x)

    model, x = Stages(SURPRISES["a workspace"]), torch.randn(ROWS, 64)
    assert_holds(peaks_and_warnings(model, [x] * 4, run), 10 * MIB, since=3)


def test_two_models_are_each_measured():
    first = abnkit.convert(Stages(SURPRISES["a workspace"]), budget="10MiB")
    model = nn.Sequential(first, abnkit.convert(stage(2), budget="min"))
    peaks_and_warnings(model, [torch.randn(ROWS, 64)] * 3)
    assert 8 * MIB < abnkit.summary(first).plan.measured_peak_bytes < 10.3 * MIB


def test_it_says_so_if_a_checkpoint_takes_everything():
    model, x = stage(), torch.randn(ROWS, 64)
    with pytest.warns(UserWarning, match="budget is off"), abnkit.recompute(budget="4MiB"):
        checkpoint(model, x, use_reentrant=False)


def test_a_whole_loop_with_its_optimizer():
    def loop(model):
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            deep_loss(model(x)).backward()
            optimizer.step()

    stock, x = stage().double(), torch.randn(ROWS // 2, 64).double()
    model = copy.deepcopy(stock)
    loop(stock)
    with warnings.catch_warnings(action="ignore"), abnkit.recompute(budget="5MiB") as block:
        loop(model)
    assert_close(list(model.parameters()), list(stock.parameters()))
    assert 3 * MIB < abnkit.summary(block).plan.measured_peak_bytes < 1.03 * 5 * MIB


def test_it_finds_the_device():
    with torch.device("meta"):
        model, x = stage(), torch.empty(ROWS, 64)
    with abnkit.recompute(budget=0.5) as block:
        torch.ones(8, requires_grad=True).sin()
        loss = model(x).sum()
    loss.backward()
    plan = abnkit.summary(block).plan
    assert 4 * MIB < plan.peak_bytes <= 0.51 * plan.stock_peak_bytes


def test_it_keeps_no_model_alive_and_survives_an_error():
    model, x = stage(2), torch.randn(8, 64)
    weight = weakref.ref(model[0].weight)
    gc.disable()
    try:
        with suppress(ZeroDivisionError), abnkit.recompute(budget="min"):
            model(x).sum().backward()
            model(x)
            raise ZeroDivisionError
        del model
        assert weight() is None
    finally:
        gc.enable()


def test_a_malformed_budget_is_refused():
    with pytest.raises(ValueError, match="budget must be a share"):
        abnkit.recompute(budget="30%")
