"""Checks the group norms' CUDA kernels for traffic and races, on the emulated GPU."""

import pytest
import torch
from torch import nn

import abnkit
from tests.emulation.card import checking_races, emulated_backend
from tests.emulation.test_traffic import traffic
from tests.groups.oracle import check_layer, randomised
from tests.oracle import LAYOUTS, sample


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("side", [8, 64])
def test_launches_and_passes_in_whole_packs(emulated, layout, side):
    x, grad = (sample((2, 64, side, side), torch.bfloat16, layout) for _ in range(2))
    out, forward = traffic(lambda: abnkit.GroupNormAct(2, 64)(x.requires_grad_()), x)
    _, backward = traffic(lambda: out.backward(grad), x)
    assert (forward.launches, forward.passes) == (3, 3)
    assert (backward.launches, backward.passes) == (3, 5)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("multiprocessors", [1, 132])
def test_a_batch_of_one_is_split_for_any_card(emulated, monkeypatch, layout, multiprocessors):
    monkeypatch.setattr(emulated_backend()[1], "multiprocessors", multiprocessors)
    layer, x = randomised(abnkit.GroupNormAct(1, 2)), sample((1, 2, 31, 32, 33), layout=layout)
    assert torch.equal(check_layer(layer, x), layer(x))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(2, 8, 7, 7), (3, 8, 4, 4), (2, 6, 53, 54)])
@pytest.mark.parametrize(("act", "bits"), [(nn.SiLU, None), (nn.PReLU, None), (nn.ReLU, 8)])
def test_no_races(emulated, layout, shape, act, bits):
    model = abnkit.convert(nn.Sequential(nn.GroupNorm(2, shape[1]), act()).half(), bits=bits)
    x = sample(shape, torch.float16, layout).requires_grad_()
    with checking_races():
        model(x).sin().sum().backward()
    assert x.grad.isfinite().all()
