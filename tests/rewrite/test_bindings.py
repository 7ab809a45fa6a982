"""A module that calls norms keeps its class, and its new forward behaves as a method does."""

import copy
import functools
import gc
import inspect
import pickle
import types
import weakref

import pytest
import torch
from torch import fx, nn

import abnkit
from tests.rewrite.same import Block, assert_close, assert_same, blocks, fused, images, pair, step


class Dispatching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Block(), OldStyle()])

    def forward(self, x):
        for layer in self.layers:
            x = layer(x) * 2 if type(layer) is Block else layer(x)
        return x


class OldStyle(Block):
    def forward(self, x):
        return super(type(self), self).forward(x) * self.conv.groups


def test_classes_stay():
    stock, converted = pair(Dispatching())
    assert_same(stock, converted)
    assert fused(converted)["layers.1.bn2"] == "add relu"


class Scaled(Block):
    scale = 1

    def forward(self, x):
        return super().forward(x) * self.scale


def _delegating(block):
    wrapper = nn.Module()
    wrapper.inner, wrapper.forward = block, block.forward
    return wrapper


def _shallow_copy(block):
    twin = copy.copy(block)
    twin.scale = 3
    return twin


class Reclassed(Block):
    def __init__(self, block):
        vars(self).update(vars(block))

    def forward(self, x):
        return -super().forward(x)


def _wrapped(block):
    block.forward = functools.wraps(inner := block.forward)(lambda x: inner(x) + 1)
    return block


def _function_bound_again(block):
    block.forward = types.MethodType(torch.enable_grad()(block.forward.__func__), block)
    return block


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "change", [_delegating, _shallow_copy, Reclassed, _wrapped, _function_bound_again]
)
def test_forward_passed_around(change, nested):
    models = pair(nn.Sequential(Scaled()))
    for model in models:
        model[0] = change(model[0])
    assert_same(*(model if nested else model[0] for model in models))
    assert "add relu" in fused(models[1]).values()


@pytest.mark.parametrize("change", [_shallow_copy, Reclassed])
def test_copy_of_a_shallow_copy(change):
    models = pair(Scaled())
    assert_same(*(copy.deepcopy(change(model)) for model in models))


def test_shallow_copy_has_its_own_forward():
    assert_same(*map(_shallow_copy, pair(Scaled())), run=lambda model, x: model.forward(x))


def test_replica_calls_its_own_forward():
    model = abnkit.convert(Scaled())
    replica = model._replicate_for_data_parallel()
    replica.scale = 0
    assert not replica.forward(images().float()).any()


def test_freed_without_the_collector_unless_its_forward_is_kept():
    stock, converted = pair(blocks())
    converted(images())
    converted.load_state_dict(stock.state_dict())
    forward, weight = converted.forward, weakref.ref(converted[0].conv.weight)
    gc.disable()
    try:
        del converted
        assert_close(forward(x := images()), stock(x))
        del forward
        assert weight() is None
    finally:
        gc.enable()


def test_looks_like_the_method():
    block = abnkit.convert(Block())
    assert inspect.signature(block.forward) == inspect.signature(Block().forward)
    assert block.forward.__self__ is block and block.forward.__name__ == "forward"
    assert block.forward.__code__ is Block.forward.__code__


@pytest.mark.parametrize(
    "change",
    [
        lambda m: (m.recompile(), m)[1],
        copy.deepcopy,
        lambda m: pickle.loads(pickle.dumps(m)),
    ],
)
def test_graph_module(change):
    stock, converted = pair(fx.symbolic_trace(blocks()))
    assert_same(stock, converted := change(converted))
    assert fused(converted)["1.bn2"] == "add relu"


def test_edited_graph_takes_effect():
    models = pair(fx.symbolic_trace(blocks()))
    assert_same(*models)
    for model in models:
        next(n for n in model.graph.nodes if n.target == "0.leaky").target = "0.relu"
        model.recompile()
    assert_same(*models)
    assert fused(models[1])["0.bn"] == "relu"


def test_more_classes_than_the_compilers_limit():
    torch.compiler.reset()
    for model in (Block(), Scaled()):
        stock, converted = pair(model)
        compiled = torch.compile(converted, backend="eager", fullgraph=True)
        with torch._dynamo.config.patch(recompile_limit=1):
            assert_close(step(compiled, x := images())["outputs"], step(stock, x)["outputs"])


def test_compiled_part_of_a_converted_model():
    stock, converted = pair(blocks())
    converted[1].compile(backend="aot_eager", fullgraph=True)
    assert_close(step(converted, x := images()), step(stock, x))
    assert fused(converted)["0.bn2"] == "add relu"
