"""Outputs, gradients and statistics against the oracle, over everything that a call can vary."""

from functools import partial

import pytest
import torch

from abnkit import ABN, InPlaceABN
from abnkit.functional import abn, inplace_abn
from tests.oracle import (
    ACTIVATIONS,
    DTYPES,
    INVERTIBLE,
    LAYOUTS,
    Oracle,
    OverwritingABN,
    assert_close,
    check_layer,
    in_layout,
    randomise,
    sample,
)

pytestmark = pytest.mark.usefixtures("backend")

LAYERS = [(ABN, name) for name in ACTIVATIONS] + [
    (kind, name) for kind in (InPlaceABN, OverwritingABN) for name in INVERTIBLE
]


@pytest.mark.parametrize(("kind", "activation"), LAYERS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_activation(kind, activation, dtype, layout):
    shape = (3, 11, 5, 7)
    for training in (True, False):
        for residual in (None, sample(shape, dtype, layout, std=3)):
            layer = randomise(kind(11, activation=activation, dtype=dtype)).train(training)
            x = sample(shape, dtype, layout, mean=0.3)
            assert check_layer(layer, x, residual).stride() == x.stride()


@pytest.mark.parametrize(
    "shape",
    [
        (5003, 3),
        (70, 1031),
        (1, 1, 70001),
        (3, 3, 111, 113),
        (33, 5, 41, 40),
        (999, 7, 3),
        (9, 301, 7, 7),
    ],
)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_work_split_over_threads(shape, layout, count, threads):
    threads(count)
    layer = randomise(OverwritingABN(shape[1]))
    layer.weight.data[1::4] = 0
    x, residual, grad = (sample(shape, layout=layout, mean=0.5) for _ in range(3))
    check_layer(layer, x, residual)

    def run():
        leaf = x.clone().requires_grad_()
        out = layer(leaf.clone(), residual)
        return out, *torch.autograd.grad(out, [leaf, *layer.parameters()], grad)

    assert all(map(torch.equal, run(), run()))


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activations_far_from_zero(activation):
    layer = ABN(4, activation=activation)
    layer.weight.data[:] = torch.tensor([40.0, 200, -40, 10])
    check_layer(layer, sample((50, 4, 9)))


@pytest.mark.parametrize("activation", ["leaky_relu", "elu"])
@pytest.mark.parametrize("param", [1e-3, 0.2, 1, 2.5])
@pytest.mark.parametrize("dtype", DTYPES)
def test_activation_param(activation, param, dtype):
    layer = InPlaceABN(8, activation=activation, activation_param=param, dtype=dtype)
    check_layer(randomise(layer), sample((6, 8, 9, 9), dtype))


@pytest.mark.parametrize("function", [abn, inplace_abn])
@pytest.mark.parametrize("activation", INVERTIBLE)
@pytest.mark.parametrize("training", [True, False])
def test_gradcheck(function, activation, training):
    x, residual = (sample((3, 3, 4), torch.float64).requires_grad_() for _ in range(2))
    weight = torch.tensor([1.2, 0, -0.7], dtype=torch.float64, requires_grad=True)
    bias = torch.randn(3, dtype=torch.float64, requires_grad=True)

    def run(x, residual, weight, bias):
        statistics = torch.full((3,), 0.2), torch.full((3,), 1.5)
        return function(
            x.clone(), weight, bias, *statistics, training, activation=activation, residual=residual
        )

    assert torch.autograd.gradcheck(run, (x, residual, weight, bias), check_batched_grad=False)


@pytest.mark.parametrize("kind", [ABN, OverwritingABN])
@pytest.mark.parametrize("name", ["x", "residual", "weight", "bias"])
@pytest.mark.parametrize("training", [True, False])
def test_only_one_gradient_wanted(kind, name, training):
    layer = randomise(kind(5)).train(training).requires_grad_(False)
    x, residual = sample((4, 5, 6, 6)), sample((4, 5, 6, 6), layout="interleaved")
    oracle = Oracle(layer, x, residual)
    target = {"x": x, "residual": residual, "weight": layer.weight, "bias": layer.bias}[name]
    target.requires_grad_()
    out = layer(x.clone(), residual)
    grad = in_layout(oracle.cotangent(out), "interleaved")
    out.backward(grad)
    assert_close(target.grad, oracle.gradients(grad)[name], 1e-4)


@pytest.mark.parametrize("function", [abn, inplace_abn, partial(inplace_abn, inplace=True)])
def test_functional_forms_update_running_statistics(function):
    layer = randomise(ABN(5, eps=1e-3, momentum=0.3, activation="elu", activation_param=0.5))
    state = layer.weight, layer.bias, layer.running_mean, layer.running_var
    check_layer(
        layer,
        *(sample((4, 5, 6)), sample((4, 5, 6))),
        call=lambda x, r: function(x.clone(), *state, True, 0.3, 1e-3, "elu", 0.5, residual=r),
    )
