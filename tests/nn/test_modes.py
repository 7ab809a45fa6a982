"""The modes and edge shapes of nn.BatchNorm2d."""

import contextlib
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from abnkit import ABN
from tests.oracle import (
    LAYOUTS,
    Oracle,
    OverwritingABN,
    assert_close,
    check_layer,
    randomise,
    sample,
)
from tests.saved import bytes_held

both = pytest.mark.parametrize("kind", [ABN, OverwritingABN])
SHAPE = (4, 5, 6, 7)


@both
@pytest.mark.parametrize("momentum", [None, 0, 0.3])
@pytest.mark.parametrize("tracks", [True, False, "no longer"])
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_follows_batchnorm(backend, kind, momentum, tracks, mode):
    arguments = {"momentum": momentum, "track_running_stats": bool(tracks)}
    layer, stock = kind(5, **arguments), nn.BatchNorm2d(5, **arguments).double()
    if tracks == "no longer":
        layer.track_running_stats = stock.track_running_stats = False
    for step, training in enumerate([True, True, False, True, False]):
        with mode():
            x = sample(SHAPE, mean=step, std=step + 1)
            expected = F.leaky_relu(stock.train(training)(x.double()))
            assert_close(layer.train(training)(x), expected, 1e-5)
    assert list(layer.state_dict()) == list(stock.state_dict())
    for key, value in stock.state_dict().items():
        assert_close(layer.state_dict()[key], value, 1e-6, key)


@both
@pytest.mark.parametrize("shape", [(0, 5), (0, 5, 9, 9), (3, 5, 0, 4)])
@pytest.mark.parametrize("training", [True, False])
def test_empty_batch(backend, kind, shape, training):
    layer = kind(5).train(training)
    layer.weight.data[0] = 0
    x, residual = (torch.empty(shape, requires_grad=True) for _ in range(2))
    out = layer(x.clone(), residual)
    out.sum().backward()
    assert out.shape == x.grad.shape == residual.grad.shape == shape
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0] * 5
    assert layer.running_mean.tolist() == [0] * 5
    assert layer.running_var.tolist() == [1] * 5
    assert layer.num_batches_tracked == layer.skipped_batches == 0


@both
def test_one_value_a_channel_in_eval(backend, kind):
    check_layer(randomise(kind(50)).eval(), sample((1, 50, 1, 1)))


@both
def test_retain_graph(backend, kind):
    x, grad = sample(SHAPE).requires_grad_(), sample(SHAPE)
    out = kind(5)(x.clone())
    first, second = (torch.autograd.grad(out, x, grad, retain_graph=True)[0] for _ in range(2))
    assert torch.equal(first, second)


@both
def test_backward_in_eval_after_the_statistics_moved(backend, kind):
    layer, x = randomise(kind(5)).eval(), sample(SHAPE).requires_grad_()
    oracle, out = Oracle(layer, x), layer(x)
    layer.train()(sample(SHAPE, std=30))
    grad = oracle.cotangent(out)
    out.backward(grad)
    assert_close(x.grad, oracle.gradients(grad)["x"], 1e-4)


@both
def test_activation_changed_after_construction(backend, kind):
    layer = randomise(kind(5))
    for layer.activation, layer.activation_param in [("elu", None), ("leaky_relu", 0.3)]:
        check_layer(layer, sample(SHAPE))


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_meta_device(kind, layout):
    layer = kind(5, device="meta").half()
    leaf = sample(SHAPE, torch.float16, layout).to("meta").requires_grad_()
    out = layer(leaf.clone(), leaf)
    out.sum().backward()
    assert (out.device.type, out.dtype, out.stride()) == ("meta", torch.float16, leaf.stride())
    assert leaf.grad.shape == SHAPE
    assert layer.weight.grad.dtype == torch.float16
    per_channel = 4 * 8 + 4 * (kind is OverwritingABN)  # the table, and a slot
    assert bytes_held(layer, lambda: layer(leaf * 2)) == leaf.nbytes + 5 * per_channel


@pytest.mark.skipif(
    os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 16 << 30, reason="needs 16 GiB"
)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_over_two_to_the_31_elements(best_or_gpu, layout):
    """Copies of one sample have that sample's statistics, so it serves as the oracle."""
    layer, copies = randomise(OverwritingABN(8, track_running_stats=False)), 4100
    layer.weight.data[7] = 0
    one = sample((1, 8, 256, 256), torch.float16, layout)
    oracle = Oracle(layer, one)
    grad = oracle.cotangent(one)
    truth = oracle.gradients(grad)

    class Repeat(torch.autograd.Function):
        forward = staticmethod(
            lambda ctx, one: one.new_empty_strided(
                (copies, 8, 256, 256), (one.numel(), *one.stride()[1:])
            ).copy_(one)
        )
        backward = staticmethod(lambda ctx, grad: grad[-1:].clone())

    out = layer(Repeat.apply(one.requires_grad_()))
    assert out.numel() > 2**31
    assert_close(out[-1:], oracle.out, 2e-3)
    out.backward(grad.expand_as(out))
    assert_close(one.grad, truth["x"], 1e-2)
    assert_close(layer.weight.grad, copies * truth["weight"], 1e-2)
