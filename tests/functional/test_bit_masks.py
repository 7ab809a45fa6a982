"""On a GPU, a layer with a residual and a ReLU saves a bit mask in place of the residual."""

import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

from abnkit import ABN, ABNSync, DataParallel, recompute
from tests.conftest import CARDS, GPU, backend_fixture
from tests.oracle import LAYOUTS, Oracle, assert_close, check_layer, randomise, sample
from tests.remat.networks import Stage, stock_gradients
from tests.saved import bytes_held

card = backend_fixture(*CARDS, *GPU)
SHAPE = (4, 6, 7, 7)
NODES = {"C++": nullcontext, "Python": lambda: saved_tensors_hooks(lambda t: t, lambda t: t)}


@pytest.mark.parametrize("node", NODES)
def test_the_residual_is_not_held(card, node):
    layer, x, residual = ABN(6, activation="relu"), sample(SHAPE), sample(SHAPE)
    found = weakref.ref(residual.untyped_storage())
    with NODES[node]():
        out = layer(x, residual)
    del residual
    assert found() is None
    out.sum().backward()
    held = bytes_held(layer, lambda: layer(x, x + 1))
    assert held == x.nbytes + x.numel() // 8 + 4 * 6 * 8


@pytest.mark.parametrize("node", NODES)
@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
@pytest.mark.parametrize("training", [True, False])
def test_double_backward(card, node, activation, training):
    layer = randomise(ABN(6, activation=activation)).train(training)
    x, residual = sample(SHAPE).requires_grad_(), sample(SHAPE, std=4).requires_grad_()
    oracle = Oracle(layer, x, residual)

    def penalised(out, inputs):
        first = torch.autograd.grad(out.sin().sum(), inputs, create_graph=True)
        return torch.autograd.grad(sum(gradient.square().sum() for gradient in first), inputs)

    with NODES[node]():
        out = layer(x, residual)
    ours = penalised(out, [x, residual, layer.weight, layer.bias])
    for value, truth in zip(ours, penalised(oracle.out, [*oracle.inputs.values()]), strict=True):
        assert_close(value, truth, 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_hooks_may_change_the_layout(card, layout):
    def flipped(t):
        if t.dim() != 4:
            return t
        other = torch.channels_last if t.is_contiguous() else torch.contiguous_format
        return t.contiguous(memory_format=other)

    with saved_tensors_hooks(flipped, lambda t: t):
        layer = randomise(ABN(6, activation="relu"))
        check_layer(layer, sample(SHAPE, layout=layout), sample(SHAPE))


@pytest.mark.parametrize("way", ["recompute", "checkpoint", "reentrant checkpoint"])
def test_a_chain_of_blocks(card, way):
    stage, x, grad = Stage(), sample(SHAPE).requires_grad_(), sample(SHAPE)
    with torch.backends.cudnn.flags(allow_tf32=False), recompute():
        if way == "recompute":
            out = stage(x)
        else:
            out = checkpoint(stage, x, use_reentrant=way != "checkpoint")
        out.backward(grad)
    for leaf, truth in zip((x, *stage.parameters()), stock_gradients(stage, x, grad), strict=True):
        assert_close(leaf.grad, truth, 1e-4)


def test_replicas(card):
    layer, x = randomise(ABNSync(6, activation="relu")), sample(SHAPE)
    check_layer(layer, x, sample(SHAPE), call=DataParallel(layer, [x.device] * 2))


def test_vectorized_jacobian(card):
    layer, inputs = randomise(ABN(2, activation="relu")), (sample((2, 2, 9)), sample((2, 2, 9)))
    both = (torch.autograd.functional.jacobian(layer, inputs, vectorize=v) for v in (True, False))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-5)
