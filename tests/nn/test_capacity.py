"""Tests the room for kept channels on a device that the host must not wait for."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from abnkit import InPlaceABN
from abnkit.functional import inplace_abn
from abnkit.functional import kept_channels as planning
from abnkit.ops.schemas import GAIN_MARGIN
from tests.oracle import (
    DTYPES,
    LAYOUTS,
    Oracle,
    assert_close,
    check_layer,
    kept_channels,
    randomise,
    room_for_kept_channels,
    sample,
)

pytestmark = pytest.mark.usefixtures("asynchronous")

SHAPE = (4, 70, 5, 5)
NODES = {"C++": nullcontext, "Python": lambda: saved_tensors_hooks(torch.detach, lambda t: t)}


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
    assert [capacity(layer(sample(SHAPE, dtype, layout))) for _ in range(2)] == [17 + 12, 2]


CHANGES = {
    "zero weights": lambda layer: layer.weight.data[5:45].zero_(),
    "small weights": lambda layer: layer.weight.data.mul_(1e-4),
    "large biases": lambda layer: layer.bias.data[::2].add_(900),
    "large weights": lambda layer: layer.weight.data.mul_(30),  # which saturate the ELU
    "new data": lambda layer: setattr(layer.weight, "data", torch.zeros_like(layer.weight)),
    "new parameter": lambda layer: setattr(layer, "weight", nn.Parameter(layer.weight * 1e-4)),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("training", [True, False])
def test_parameters_set_by_hand(change, dtype, training):
    layer = randomise(InPlaceABN(70, activation="elu", inplace=True)).train(training)
    for _ in range(2):
        check_layer(layer, sample(SHAPE, dtype))
    CHANGES[change](layer)
    check_layer(layer, sample(SHAPE, dtype))


@pytest.mark.parametrize("node", NODES)
def test_weights_set_after_a_forward_with_no_backward(node):
    layer = with_bad_channels(0)
    with NODES[node]():
        for zeros in (0, 20, 60):
            layer.weight.data[:zeros] = 0
            assert kept_channels(layer(sample(SHAPE))) == [*range(zeros)]


def test_a_step_reads_all_layers_parameters_at_once(monkeypatch):
    model, reads = nn.Sequential(*(with_bad_channels(0) for _ in range(4))), []
    model(sample(SHAPE)).sum().backward()
    stacked = planning._stacked
    monkeypatch.setattr(planning, "_stacked", lambda pairs: reads.append(0) or stacked(pairs))
    model[2].weight.data[:30] = 0
    outs = [sample(SHAPE)]
    for layer in (*model, model[0]):
        outs.append(layer(outs[-1]))
    assert [*map(room_for_kept_channels, outs[1:])] == [2, 2, 32, 2, 2] and len(reads) == 1


def test_parameters_that_are_freed_or_pruned_are_not_read():
    freed, pruned, layer = (with_bad_channels(0) for _ in range(3))
    for each in (freed, pruned, layer):
        capacity(each(sample(SHAPE)))
    freed.weight.untyped_storage().resize_(0)  # as FSDP does between steps
    for tensor in (pruned.weight, pruned.bias, pruned.running_mean, pruned.running_var):
        tensor.data = tensor.data[:1].clone()
    layer.weight.data.zero_()
    check_layer(layer, sample(SHAPE))
    check_layer(pruned, sample((4, 1, 5, 5)))


def after_an_ordinary_step(dtype, layout):
    """Returns a layer with room for 2 channels, and an input and residual that need none."""
    layer = randomise(InPlaceABN(70, inplace=True))
    x, residual = sample(SHAPE, dtype, layout), sample(SHAPE, dtype, layout)
    check_layer(layer, x, residual)
    layer.zero_grad()
    return layer, x, residual


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_data_that_needs_more_room_fails_its_own_backward(node, layout):
    layer, x, residual = after_an_ordinary_step(torch.float16, layout)
    model, large = nn.ModuleDict({"norm": layer}), residual.clone()
    large[:, 10:15] *= torch.tensor([100, 100, 900, 900, 100]).view(5, 1, 1)
    with NODES[node]():
        bad, good = model["norm"](x.clone(), large), layer(x.clone(), residual)
    assert kept_channels(bad) == [12, 13]  # the worst
    with pytest.raises(RuntimeError, match=r"at 'norm' has to keep the input of 5 channels"):
        bad.sum().backward()
    assert layer.weight.grad is None
    good.sum().backward()
    check_layer(layer, x, large)


def test_an_overflowed_step_is_left_to_the_loss_scaler():
    layer, x, residual = after_an_ordinary_step(torch.float16, "planar")
    residual[0] = torch.inf
    layer(x, residual).square().sum().backward()
    assert not layer.weight.grad.isfinite().any()


@pytest.mark.parametrize("activation", ["leaky_relu", "elu"])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [0, 3])
def test_a_blank_batch_needs_no_room(activation, layout, value):
    layer = randomise(InPlaceABN(70, activation=activation, inplace=True))
    x = sample(SHAPE, layout=layout)
    check_layer(layer, x)
    oracle, x = Oracle(layer, x.fill_(value)), x.requires_grad_()
    out = layer(x.clone())
    grad = oracle.cotangent(out)
    found, truth = torch.autograd.grad(out, [x, layer.weight], grad), oracle.gradients(grad)
    assert_close(out, oracle.out, 1e-5)
    assert_close(found[0], truth["x"], 1e-4)
    assert not found[1].any() and truth["weight"].abs().max() < 1e-9
    assert capacity(layer(sample(SHAPE))) == 2


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("bias", [1.2, -1.2, 16.8])
def test_channels_left_out_within_the_margin_meet_the_tolerance(dtype, bias):
    """With a large eps, the gain goes with the input's deviation, which no forecast sees."""
    limit = planning.keep_limit_for(dtype)
    layer = InPlaceABN(128, eps=1e4, dtype=torch.promote_types(dtype, torch.float32))
    layer.bias.data.fill_(bias)
    layer.weight.data.fill_(100 * abs(bias) / limit)
    x = sample((2, 128, 14, 14), torch.float64)
    x = x / x.std((0, 2, 3), keepdim=True) + 0.3
    assert capacity(layer((2 * x).to(dtype))) == 0
    check_layer(layer, (x / (0.97 * GAIN_MARGIN)).to(dtype))
    assert capacity(layer((2 * x).to(dtype))) == 128
    with pytest.raises(RuntimeError, match="had no room"):
        layer((x / (1.05 * GAIN_MARGIN)).to(dtype)).sum().backward()


def test_room_changes_only_between_steps():
    layer = with_bad_channels(8)
    capacity(layer(sample(SHAPE)))
    layer.weight.data.fill_(1)
    outs = [layer(sample(SHAPE)) for _ in range(3)]
    assert [capacity(out) for out in outs] == [12 + 8] * 3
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
