"""Channels that cannot be inverted, and activations that cannot."""

import copy

import pytest
import torch
from torch import nn

from abnkit import ABN, InPlaceABN
from abnkit.functional import abn
from abnkit.functional import kept_channels as planning
from tests.oracle import (
    ACTIVATIONS,
    DTYPES,
    LAYOUTS,
    Oracle,
    activate,
    assert_close,
    check_layer,
    exact,
    kept_channels,
    randomise,
    sample,
)

pytestmark = pytest.mark.usefixtures("backend")

SHAPE = (4, 6, 12, 12)


def with_parameters(weight, bias, channels=6, **arguments):
    layer = InPlaceABN(channels, inplace=True, **arguments)
    layer.weight.data[:] = torch.as_tensor(weight)
    layer.bias.data[:] = torch.as_tensor(bias)
    return layer


def kept_by(layer, x, residual=None):
    return kept_channels(copy.deepcopy(layer)(x.clone(), residual))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
class TestKeptChannels:
    def test_small_weight_beside_a_bias(self, dtype, layout):
        layer = with_parameters([0, 1, 1e-4, -1e-4, -1, 0], [0.5, 0, 0.5, -5, 0, 5], dtype=dtype)
        x = sample(SHAPE, dtype, layout)
        assert kept_by(layer, x) == [0, 2, 3, 5]
        check_layer(layer, x)
        check_layer(layer.eval(), x)

    def test_zero_initialised_weights(self, dtype, layout):
        layer = with_parameters(0, 0, dtype=dtype)
        x = sample(SHAPE, dtype, layout)
        check_layer(layer, x)
        check_layer(layer, x, sample(SHAPE, dtype, layout))

    def test_large_residual(self, dtype, layout):
        layer = with_parameters(0.01, 0, dtype=dtype)
        x, residual = sample(SHAPE, dtype, layout), sample(SHAPE, dtype, layout, std=0.01)
        residual[:, 2] *= 1e4
        assert kept_by(layer, x, residual) == [2]
        check_layer(layer, x, residual)

    @pytest.mark.parametrize("weight", [1, 1.5, 2, 5, 30])
    def test_elu_near_saturation(self, dtype, layout, weight):
        layer = with_parameters(weight, 0, activation="elu", dtype=dtype)
        x = sample(SHAPE, dtype, layout)
        # A gradient that follows the input leans hardest on the inverted values.
        check_layer(layer, x, grad=lambda grad: grad + x * (grad != 0))
        if weight == 1:
            assert kept_by(layer, x) == []

    def test_variance_far_below_eps(self, dtype, layout):
        check_layer(
            with_parameters(1, 0.5, eps=1, dtype=dtype), sample(SHAPE, dtype, layout, std=1e-3)
        )

    @pytest.mark.parametrize("bias", [1.0, -1.0, 1.4, 14.0])
    def test_all_channels_just_under_the_limit(self, dtype, layout, bias):
        # Just above a power of two, a bias has the coarsest rounding for its size.
        bias *= 1.2
        limit = planning.keep_limit_for(dtype)
        wide = torch.promote_types(dtype, torch.float32)
        layer = with_parameters(abs(bias) / (0.97 * limit), bias, channels=128, dtype=wide)
        x = sample((2, 128, 14, 14), dtype, layout)
        assert kept_by(layer, x) == []
        check_layer(layer, x)
        layer.weight.data *= 0.9
        assert len(kept_by(layer, x)) == 128


def test_without_kept_channels_the_gradient_would_be_wrong(monkeypatch):
    monkeypatch.setattr(planning, "keep_limit_for", lambda dtype: float("inf"))
    with pytest.raises(AssertionError, match="gradient of"):
        check_layer(with_parameters(1e-3, 5), sample(SHAPE, torch.float16))


def test_fp16_output_that_underflows():
    layer = with_parameters(1e-3, -1e-3, activation_param=1e-3)
    check_layer(layer, sample(SHAPE, torch.float16))


def test_three_values_a_channel():
    check_layer(randomise(InPlaceABN(64)), sample((3, 64), torch.bfloat16))


def test_overflowed_batch_keeps_nothing():
    assert kept_by(InPlaceABN(6), torch.full(SHAPE, torch.inf)) == []


@pytest.mark.parametrize(
    ("activation", "param"), [("leaky_relu", 0), ("elu", 0), *((a, None) for a in ACTIVATIONS[3:])]
)
def test_activation_without_inverse_keeps_the_input(activation, param):
    layer = randomise(InPlaceABN(6, activation=activation, activation_param=param))
    with pytest.warns(UserWarning, match="abnkit.convert") as warned:
        [check_layer(layer, sample(SHAPE)) for _ in range(2)]
    assert len(warned) == 1


@pytest.mark.parametrize("kind", [ABN, InPlaceABN])
def test_absolute_scale(kind):
    layer = randomise(kind(6, scale="abs"))
    check_layer(layer, sample(SHAPE))
    layer = kind(6, scale="abs")
    layer.weight.data.zero_()
    layer(sample(SHAPE)).backward(sample(SHAPE))
    assert layer.weight.grad.abs().min() > 0


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_gradient_penalty(activation, training):
    layer = randomise(ABN(3, activation=activation)).train(training)
    stock = nn.BatchNorm1d(3, device="cpu").double().train(training)
    stock.load_state_dict(layer.state_dict())

    def penalty_gradients(function, x, weight):
        (grad,) = torch.autograd.grad(function(x).pow(3).sum(), x, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), [x, weight])

    x = sample((5, 3, 7))
    # The residual depends on x, which must not be counted twice.
    ours = penalty_gradients(lambda x: layer(x, x.sin()), x.requires_grad_(), layer.weight)
    truth = penalty_gradients(
        lambda x: activate(stock(x) + x.sin(), activation), exact(x).requires_grad_(), stock.weight
    )
    for value, expected in zip(ours, truth, strict=True):
        assert_close(value, expected, 1e-4)
    assert layer.num_batches_tracked == training


def test_gradgradcheck():
    inputs = [torch.randn(s, dtype=torch.float64, requires_grad=True) for s in ((5, 2), 2, 2)]
    assert torch.autograd.gradgradcheck(lambda *a: abn(*a, activation="silu"), inputs)


def test_in_place_layer_refuses_double_backward():
    layer, x = InPlaceABN(6), sample(SHAPE).requires_grad_()
    oracle, out = Oracle(layer, x), layer(x)
    assert_close(out, oracle.out, 1e-5)
    with pytest.raises(RuntimeError, match=r"InPlaceABN\(6\).*double backward.*Use ABN"):
        torch.autograd.grad(out.sum(), x, create_graph=True)
