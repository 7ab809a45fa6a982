"""The capacity for kept channels on a device that the host must not wait for."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from abnkit import InPlaceABN
from abnkit.functional import inplace_abn
from tests.oracle import (
    DTYPES,
    LAYOUTS,
    Oracle,
    assert_close,
    check_layer,
    kept_channels,
    room_for_kept_channels,
    sample,
)

pytestmark = pytest.mark.usefixtures("asynchronous")

SHAPE = (4, 70, 5, 5)


def capacity(out):
    size = room_for_kept_channels(out)
    out.sum().backward()
    return size


def with_bad_channels(count, dtype=torch.float32):
    layer = InPlaceABN(70, dtype=dtype)
    layer.bias.data.fill_(1)
    layer.weight.data[:count] = 0
    return layer


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_first_call_counts_and_later_ones_have_slack(layout, dtype):
    layer = with_bad_channels(8, dtype)
    assert [capacity(layer(sample(SHAPE, dtype, layout))) for _ in range(3)] == [8, 12, 12]
    layer.weight.data[60:64] = 0
    check_layer(layer, sample(SHAPE, dtype, layout))
    layer.weight.data.fill_(1)
    assert [capacity(layer(sample(SHAPE, dtype, layout))) for _ in range(2)] == [17, 2]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_too_little_room(layout):
    model = nn.ModuleDict({"norm": with_bad_channels(0)})
    layer, x = model["norm"], sample(SHAPE, torch.float16, layout).requires_grad_()
    capacity(layer(x))
    x.grad = layer.weight.grad = None
    layer.weight.data[10:15] = torch.tensor([0.03, 1e-7, 0, 0, 1e-6])
    oracle, out = Oracle(layer, x), layer(x)
    assert kept_channels(out) == [12, 13]  # the worst
    grad = oracle.cotangent(out)
    out.backward(grad)
    assert x.grad.isfinite().all() and layer.weight.grad.isfinite().all()
    served = [c for c in range(70) if c not in (11, 14)]
    assert_close(layer.weight.grad[served], oracle.gradients(grad)["weight"][served], 1e-2)
    assert layer.weight.grad[[11, 14]].tolist() == [0, 0]

    with pytest.warns(UserWarning, match="at 'norm' had room to keep 2 channels.*but 5"):
        check_layer(layer, x)
    check_layer(layer, x)


def test_room_changes_only_between_steps():
    layer = with_bad_channels(8)
    capacity(layer(sample(SHAPE)))
    layer.weight.data.fill_(1)
    outs = [layer(sample(SHAPE)) for _ in range(3)]
    assert [capacity(out) for out in outs] == [12, 12, 12]
    assert capacity(layer(sample(SHAPE))) == 2


def test_counts_afresh_after_a_batch_that_is_not_finite():
    layer = with_bad_channels(8)
    capacity(layer(sample(SHAPE)))
    capacity(layer(sample(SHAPE) * torch.inf))
    assert capacity(layer(sample(SHAPE))) == 8


def test_loading_and_copying_count_afresh():
    layer = with_bad_channels(0)
    layer(sample(SHAPE))
    twin = copy.deepcopy(layer)
    twin.weight.data.zero_()
    layer.load_state_dict(twin.state_dict())
    assert capacity(layer(sample(SHAPE))) == capacity(twin(sample(SHAPE))) == 70


def test_functional_form_remembers_by_its_weight():
    layer = with_bad_channels(8)
    assert [capacity(inplace_abn(sample(SHAPE), layer.weight, layer.bias)) for _ in range(2)] == [
        8,
        12,
    ]


def test_recomputation_saves_what_the_checkpoint_did():
    layer, x = with_bad_channels(8), sample(SHAPE).requires_grad_()
    oracle, out = Oracle(layer, x), checkpoint(layer, x, use_reentrant=False)
    for _ in range(2):  # it changes in between
        capacity(layer(sample(SHAPE)))
    layer.weight.grad = None
    grad = oracle.cotangent(out)
    out.backward(grad)
    assert_close(layer.weight.grad, oracle.gradients(grad)["weight"], 1e-4)
