"""The budget holds by the allocator's count, and nothing outlives its step."""

import copy
import gc
import re
import sys
import weakref

import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.models import build_model
from abnkit.lab.models.unet import UNet
from abnkit.remat import passes, planner
from abnkit.remat.sizes import parse_size
from tests.remat.budget.models import batch, peak_bytes, replays, residual, twins
from tests.remat.networks import Census
from tests.rewrite.same import Block


def encoder():
    layer = nn.TransformerEncoderLayer(32, 2, 128, 0.1, "gelu", batch_first=True)
    return nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)


CASES = {
    "resnet": (lambda: build_model("resnet20", classes=10), (16, 3, 32, 32)),
    "unet": (lambda: UNet((32, 32)), (4, 3, 32, 32)),
    "encoder": (encoder, (32, 32, 32)),
}


def case(name, layout=torch.contiguous_format):
    make, shape = CASES[name]
    x = torch.randn(shape)
    return make().to(memory_format=layout), x.contiguous(memory_format=layout)


def step(model, x):
    model(x).square().mean().backward()


@pytest.mark.parametrize(
    ("name", "layout", "share"),
    [
        ("resnet", torch.channels_last, 0.3),
        ("resnet", torch.contiguous_format, 0.5),
        ("unet", torch.channels_last, 0.5),
        ("encoder", torch.contiguous_format, 0.35),
    ],
)
def test_a_share_holds_from_the_first_step(name, layout, share):
    model, x = case(name, layout)
    stock = peak_bytes(model, x, step)
    abnkit.convert(model, budget=share)
    for _ in range(2):
        assert 0.75 * share < peak_bytes(model, x, step) / stock < 1.1 * share


@pytest.mark.parametrize("settings", [{}, {"strategy": "inplace"}, {"bits": 8}])
def test_a_size_holds_as_the_batch_changes(settings, best):
    model, x = case("resnet", torch.channels_last)
    abnkit.convert(model, budget="8MiB", **settings)
    for size in (4, 16, 12, 16):
        assert peak_bytes(model, x[:size], step) < 1.1 * 8 * 2**20
    assert replays(model)


def stated_peak(warning):
    return parse_size(re.search(r"a peak of ([\d.]+ \w+)", str(warning.message))[1])


def test_a_budget_that_cannot_be_met_gives_the_least_and_says_so_once():
    model, x = case("resnet", torch.channels_last)
    least = peak_bytes(abnkit.convert(copy.deepcopy(model), budget="min"), x, step)
    abnkit.convert(model, budget=0.01)
    with pytest.warns(UserWarning, match="cannot meet budget=0.01") as caught:
        peaks = [peak_bytes(model, x, step) for _ in range(2)]
    (warning,) = (w for w in caught if "budget" in str(w.message))
    stated = stated_peak(warning)
    assert [*peaks, stated] == pytest.approx([least] * 3, rel=0.1)
    assert re.search(r"the result of \w+ in layer1\.\d", str(warning.message))
    assert warning.filename == __file__


class Planar(nn.Module):
    """As a concatenation of tensors in both layouts is."""

    def forward(self, x):
        return torch.cat([x.contiguous(), x], 1)


@pytest.mark.parametrize(
    ("conv", "shape", "layout"),
    [
        (nn.Conv2d, (2, 16, 96, 96), torch.channels_last),
        pytest.param(
            *(nn.Conv3d, (2, 16, 16, 32, 32), torch.channels_last_3d),
            marks=pytest.mark.skipif(
                torch.backends.cpu.get_cpu_capability() != "AVX2",
                reason="it checks the workspace of oneDNN's AVX2 kernels",
            ),
        ),
    ],
)
def test_the_stated_peak_counts_a_convolutions_copies(conv, shape, layout):
    blocks = [(Planar(), conv(32, 16, 3, padding=1), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*(layer for block in blocks for layer in block), conv(16, 1, 1))
    model, x = model.to(memory_format=layout), torch.randn(shape).contiguous(memory_format=layout)
    abnkit.convert(model, budget=0.01)
    with pytest.warns(UserWarning, match="cannot meet") as caught:
        peak = peak_bytes(model, x, step)
    assert peak == pytest.approx(stated_peak(caught[0]), rel=0.1)


def ops_in_backward(model, x):
    loss = model(x).sum()
    with Census(0) as census:
        loss.backward()
    return census.ops.count("convolution"), census.ops.count("rebuild")


def test_auto_replays_only_when_memory_is_short(monkeypatch, best):
    model, x = case("resnet", torch.channels_last)
    plain = ops_in_backward(abnkit.convert(model), x)
    abnkit.convert(model, budget="auto")
    step(model, x)
    convolutions, rebuilds = ops_in_backward(model, x)
    assert convolutions == 0 and rebuilds <= plain[1]

    monkeypatch.setattr(passes, "free_bytes", lambda device: 8 * 2**20)
    assert peak_bytes(model, x, step) < 8 * 2**20
    assert ops_in_backward(model, x)[0]


@pytest.mark.parametrize("backward", [True, False])
def test_no_tensor_waits_for_the_collector(backward):
    (_, model), x = twins(residual()), batch()
    with Census(x.nbytes) as census:
        for _ in range(2):
            loss = model(x).sum()
            if backward:
                loss.backward()
            else:
                del loss
            assert census.peak and not census.alive


def test_a_planned_model_is_freed_with_its_last_reference():
    _, model = twins(residual())
    step(model, batch())
    weight = weakref.ref(model[-1].weight)
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.exhaustive
def test_nothing_leaks_over_a_thousand_steps():
    _, model = twins(nn.Sequential(Block(), nn.Tanh()))
    shapes = planner.MOST_PLANS + 8

    def blocks_after(steps):
        for index in range(steps):
            step(model, batch(2, 4, 2, 2 + index // 5 % shapes))
        gc.collect()
        return sys.getallocatedblocks()

    before = blocks_after(5 * shapes)
    assert blocks_after(1000) - before < 500
    assert replays(model)
