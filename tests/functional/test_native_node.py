"""The C++ node takes the ordinary calls, and does just what the Python one does."""

import copy
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn

from abnkit import ABN, InPlaceABN, InPlaceABNSync
from abnkit.functional import abn
from abnkit.jit.errors import BuildError
from abnkit.ops import backends, node
from tests.oracle import LAYOUTS, OverwritingABN, randomise, sample
from tests.rewrite.same import assert_close, images, step

SHAPE = (4, 6, 5, 3)


def is_native(out):
    return "CppNode<abnkit::ActivatedBatchNorm>" in out.grad_fn.name()


def results(layer, layout, adds, dtype):
    torch.manual_seed(1)
    layer = copy.deepcopy(layer)
    x, residual = (sample(SHAPE, dtype, layout).requires_grad_() for _ in range(2))
    layer(x.clone())  # which sets up the counters
    out = layer(x.clone(), residual if adds else None)
    leaves = [x, *layer.parameters(), *[residual] * adds]
    gradients = torch.autograd.grad(out, leaves, sample(SHAPE, dtype))
    return is_native(out), [out, *gradients, *layer.buffers()]


@pytest.mark.parametrize("kind", [ABN, OverwritingABN, InPlaceABNSync])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("options", "adds", "dtype"),
    [
        ({}, False, torch.float32),
        ({"activation": "identity", "momentum": None}, True, torch.float16),
        ({"activation": "elu", "affine": False}, True, torch.float64),
        ({"scale": "abs"}, True, torch.bfloat16),
        ({"track_running_stats": False}, False, torch.float32),
    ],
)
def test_both_nodes_agree_bit_for_bit(
    best_or_gpu, monkeypatch, kind, layout, training, options, adds, dtype
):
    layer = randomise(kind(6, **options)).train(training)
    native, ours = results(layer, layout, adds, dtype)
    device = ours[0].device
    monkeypatch.setitem(
        backends.chosen, device, dataclasses.replace(backends.chosen[device], node=None)
    )
    python, theirs = results(layer, layout, adds, dtype)
    assert (native, python) == (True, False)
    assert all(map(torch.equal, ours, theirs))


def test_functions_take_it(best):
    x = sample(SHAPE).requires_grad_()
    assert is_native(abn(x, torch.ones(6)))


def test_hooks_see_every_saved_tensor(best):
    layer, seen = ABN(6), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        assert not is_native(layer(sample(SHAPE)))
    assert any(tensor is layer.weight for tensor in seen)


def test_a_layer_that_keeps_its_output_is_freed(best):
    layer = ABN(6)
    layer.latest = layer(sample(SHAPE))
    found = weakref.ref(layer.latest.untyped_storage())
    gc.disable()
    try:
        del layer
        assert found() is None
    finally:
        gc.enable()


def test_error_outlives_the_layer(best):
    out = InPlaceABN(6)(sample(SHAPE))
    with pytest.raises(RuntimeError, match="InPlaceABN needs its output"):
        out.add_(1).sum().backward()


@pytest.mark.slow
def test_compiled_autograd(best):
    model = nn.Sequential(randomise(ABN(4)), randomise(OverwritingABN(4))).double()
    x, expected = images(), copy.deepcopy(model)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        got = step(model, x)
    assert_close(got, step(expected, x))


def test_layers_work_if_it_cannot_be_built(monkeypatch):
    def fail(spec):
        raise BuildError("no room")

    monkeypatch.setattr(node.loader, "load", fail)
    monkeypatch.setattr(node, "_is_loaded", node._is_loaded.__wrapped__)
    with pytest.warns(UserWarning, match="more time on the host.*no room"):
        assert node.node_for("abnkit_generic") is None
