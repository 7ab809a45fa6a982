"""What is overwritten, what is saved, and what happens when either would be unsafe."""

import contextlib
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.profiler import profile
from torch.utils.checkpoint import checkpoint

from abnkit import ABN, InPlaceABN, InPlaceABNSync
from abnkit.functional import inplace_abn
from abnkit.ops.backends import backend_for
from tests.emulation.card import CARDS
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

SHAPE = (4, 6, 10, 10)
every_kind = pytest.mark.parametrize("kind", [ABN, InPlaceABN, OverwritingABN])


def bytes_allocated(run, device):
    """Returns the bytes that `run` allocates, by the allocator's own count."""
    if device.type == "cuda":
        before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
        run()
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"] - before
    with profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as trace:
        run()
    return sum(max(0, event.self_cpu_memory_usage) for event in trace.events())


def held(layer, layout="planar"):
    """Returns which tensors the graph keeps alive, and whether the layer wrote over its input."""
    x, residual = (sample(SHAPE, layout=layout).requires_grad_() + 0 for _ in range(2))
    before, out = x.detach().clone(), layer(x, residual)
    overwrote, loss = out is x and not torch.equal(x, before), out.sum()
    tensors = {"x": x, "residual": residual, "out": out}
    storages = {name: weakref.ref(tensor.untyped_storage()) for name, tensor in tensors.items()}
    del x, residual, out, tensors
    names = {name for name, storage in storages.items() if storage() is not None}
    loss.backward()
    assert not any(storage() is not None for storage in storages.values())
    return names, overwrote


@pytest.mark.parametrize("layout", LAYOUTS)
def test_in_place_layer_overwrites_and_saves_its_output(backend, layout):
    assert held(InPlaceABN(6, inplace=True), layout) == ({"x", "out", "residual"}, True)


def test_abn_saves_its_input_and_not_its_output(backend):
    x, residual = sample(SHAPE), sample(SHAPE)
    before = x.clone()
    out = ABN(6)(x, residual)
    assert torch.equal(x, before)
    assert held(ABN(6, activation="silu")) == ({"x", "residual"}, False)
    sides_serve = backend in ("cuda", *CARDS)  # a bit for each value, in place of the residual
    assert held(ABN(6)) == ({"x"} if sides_serve else {"x", "residual"}, False)
    out.mul_(2).sum().backward()


def test_the_default_spares_the_input_and_holds_as_little(backend):
    layer, conv = InPlaceABN(6), nn.Conv2d(6, 6, 1)
    x = sample(SHAPE)
    before = x.clone()
    held = bytes_held(nn.ModuleList([layer, conv]), lambda: conv(layer(x)) + x)
    assert torch.equal(x, before)
    assert x.nbytes <= held < 1.05 * x.nbytes
    check_layer(randomise(layer), x)


@pytest.mark.parametrize("form", ["InPlaceABN", "InPlaceABNSync", "inplace_abn"])
def test_pre_activation_block_with_default_arguments(backend, form):
    layer = randomise((InPlaceABNSync if form == "InPlaceABNSync" else InPlaceABN)(6)).double()
    weight, bias, leaf = layer.weight, layer.bias, sample(SHAPE, torch.float64).requires_grad_()
    ours = partial(inplace_abn, weight=weight, bias=bias) if form == "inplace_abn" else layer

    def stock(x):
        return F.leaky_relu(F.batch_norm(x, None, None, weight, bias, training=True))

    def results(norm):
        x = leaf * 2
        out = norm(x).sin() + x
        return out, *torch.autograd.grad(out.square().sum(), [leaf, weight, bias])

    for found, truth in zip(results(ours), results(stock), strict=True):
        assert_close(found, truth, 1e-10)


@pytest.mark.parametrize("layout", LAYOUTS)
@every_kind
@pytest.mark.parametrize("with_residual", [False, True])
def test_backward_allocates_only_its_gradients(native, layout, kind, with_residual):
    layer = kind(16)
    layer.weight.data[3] = 0
    x = sample((4, 16, 20, 20), layout=layout).requires_grad_()
    inputs = [x, sample(x.shape).requires_grad_()] if with_residual else [x]
    loss = layer(x.clone(), *inputs[1:]).sum()  # whose gradient is an expanded scalar
    allocated = bytes_allocated(
        lambda: torch.autograd.grad(loss, [*inputs, layer.weight]), x.device
    )
    assert len(inputs) <= allocated / x.nbytes < len(inputs) + 0.1


def saved_on_cpu(block, x):
    with torch.autograd.graph.save_on_cpu():
        return block(x)


HOOKS = {
    "plain": lambda block, x: block(x),
    "checkpoint": lambda block, x: checkpoint(block, x, use_reentrant=False),
    "reentrant": lambda block, x: checkpoint(block, x, use_reentrant=True),
    "save_on_cpu": saved_on_cpu,
}


@pytest.mark.parametrize("how", HOOKS)
def test_modified_output_is_an_error_that_names_the_layer(backend, how):
    model = nn.ModuleDict({"stem": nn.Sequential(nn.Conv2d(6, 6, 1), InPlaceABN(6, inplace=True))})

    def block(x):
        out = model["stem"](x)
        out += x
        return out.sin()

    x = sample(SHAPE).requires_grad_()
    loss = HOOKS[how](block, x).sum()
    if backend_for(x.device).asynchronous and how in ("checkpoint", "reentrant"):
        # There the layer saves its input, so its output is free to change.
        loss.backward()
        (expected,) = torch.autograd.grad((model["stem"](x) + x).sin().sum(), x)
        assert_close(x.grad, expected, 1e-4)
        return
    with pytest.raises(RuntimeError, match=r"InPlaceABN\(6\) at 'stem.1'.*residual="):
        loss.backward()


@pytest.mark.parametrize(
    "view",
    [
        lambda base: base,
        lambda base: base[:1].expand(SHAPE),
        lambda base: base[:, :, 2:, 1:-1],
        lambda base: base[1:3],
        lambda base: base.chunk(2)[0],
        lambda base: base.transpose(2, 3),
    ],
    ids=["leaf", "expanded", "cropped", "batch slice", "chunk", "transposed"],
)
def test_leaves_and_views_are_not_overwritten(backend, view):
    layer = randomise(InPlaceABN(6, inplace=True))
    base = sample(SHAPE).requires_grad_()
    before = base.detach().clone()
    x = view(base)
    oracle, out = Oracle(layer, x), layer(x)
    grad = oracle.cotangent(out)
    assert torch.equal(base, before)
    assert_close(out, oracle.out, 1e-5)
    assert_close(torch.autograd.grad(out, x, grad)[0], oracle.gradients(grad)["x"], 1e-4)


def test_part_of_a_tensor_is_not_overwritten_in_inference_mode(backend):
    with torch.inference_mode():
        base = sample(SHAPE)
        before = base.clone()
        InPlaceABN(6, inplace=True).eval()(base[:2])
    assert torch.equal(base, before)


def test_inference_tensor_outside_inference_mode(backend):
    with torch.inference_mode():
        x = sample(SHAPE)
    with torch.no_grad():
        assert InPlaceABN(6, inplace=True)(x) is not x


@pytest.mark.parametrize("alias", [lambda x: x, lambda x: x.transpose(2, 3)])
def test_residual_that_overlaps_the_input(backend, alias):
    layer, leaf = randomise(InPlaceABN(6, inplace=True)), sample(SHAPE).requires_grad_()
    x = leaf.clone()
    oracle, out = Oracle(layer, x, alias(x)), layer(x, alias(x))
    grad = oracle.cotangent(out)
    out.backward(grad)
    truth = oracle.gradients(grad)
    assert_close(out, oracle.out, 1e-5)
    assert_close(leaf.grad, truth["x"] + alias(truth["residual"]), 1e-4)


def test_no_grad_spares_a_tensor_that_requires_grad(backend):
    x = sample(SHAPE).requires_grad_().clone()
    with torch.no_grad():
        assert InPlaceABN(6, inplace=True)(x) is not x


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("training", [True, False])
def test_overwriting_is_seen_by_whoever_saved_the_input(backend, mode, training):
    x = sample(SHAPE)
    loss = nn.Conv2d(6, 1, 1)(x).sum()
    layer = InPlaceABN(6, inplace=True).train(training).requires_grad_(False)
    with mode():
        assert layer(x) is x
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@every_kind
@pytest.mark.parametrize("reentrant", [True, False])
def test_first_in_a_checkpointed_segment(backend, kind, reentrant):
    layer = randomise(kind(6))
    layer.weight.data[1] = 0
    check_layer(
        layer,
        *(sample(SHAPE), sample(SHAPE)),
        call=lambda x, residual: checkpoint(layer, x.clone(), residual, use_reentrant=reentrant),
    )
    assert layer.num_batches_tracked == 1


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_segment_that_closes_over_data(backend, reentrant):
    layer, data, residual = (
        randomise(InPlaceABN(6, inplace=True)),
        sample(SHAPE),
        sample(SHAPE).requires_grad_(),
    )
    oracle = Oracle(layer, data, residual)
    out = checkpoint(lambda residual: layer(data, residual), residual, use_reentrant=reentrant)
    grad = oracle.cotangent(out)
    out.backward(grad)
    assert_close(layer.weight.grad, oracle.gradients(grad)["weight"], 1e-4)


def test_checkpoint_still_frees_the_output(backend):
    layer, storages = InPlaceABN(6, inplace=True), []

    def block(x):
        out = layer(x * 2)
        storages.append(weakref.ref(out.untyped_storage()))
        return out.sum()

    loss = checkpoint(block, sample(SHAPE).requires_grad_(), use_reentrant=False)
    assert storages[0]() is None
    loss.backward()


@every_kind
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_of_a_sum(backend, kind, layout):
    layer, x = randomise(kind(6)), sample((2, 6, 5, 5), layout=layout)
    check_layer(layer, x, grad=lambda grad: grad.new_ones(()).expand_as(grad))
