"""A function that takes only float32, in models that do not."""

import collections
import dataclasses
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit

HALVES = [torch.float16, torch.bfloat16]


class Product(torch.autograd.Function):
    """`x @ weight`. It fails on 16-bit tensors and under autocast, in either direction."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return float32_product(x, weight)

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return float32_product(grad, weight.T), float32_product(x.T, grad)


def float32_product(a, b):
    return torch.zeros(len(a), b.size(1)).index_add(0, torch.arange(len(a)), a @ b)


class Network(nn.Module):
    def __init__(self, product):
        super().__init__()
        self.first, self.last = nn.Linear(3, 4), nn.Linear(4, 2)
        self.weight, self.product = nn.Parameter(torch.randn(4, 4)), product

    def forward(self, x):
        return self.last(self.product(self.first(x), self.weight))


def gradients(network, x, autocast=None, backward_inside=False):
    def context(enabled):
        return torch.autocast(x.device.type, autocast, enabled=bool(autocast) and enabled)

    with context(True):
        loss = network(x).float().square().sum()
    with context(backward_inside):
        found = torch.autograd.grad(loss, list(network.parameters()))
        assert torch.is_autocast_enabled(x.device.type) == (bool(autocast) and backward_inside)
    assert [grad.dtype for grad in found] == [p.dtype for p in network.parameters()]
    return torch.cat([grad.double().flatten() for grad in found])


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("way", ["cast", "autocast", "backward under autocast"])
@pytest.mark.parametrize("run", ["eager", "checkpointed", "compiled"])
def test_network_trains(dtype, way, run):
    network, x = Network(torch.matmul), torch.randn(8, 3)
    exact = gradients(network.double(), x.double())
    stored = dtype if way == "cast" else torch.float32
    arguments = (x.to(stored), None if way == "cast" else dtype, way == "backward under autocast")
    network.to(stored).product = Product.apply
    with pytest.raises(RuntimeError, match="Float"):
        gradients(network, *arguments)

    wrapped = network.product = abnkit.float32_op(Product.apply)
    if run == "checkpointed":
        network.product = lambda *given: checkpoint(wrapped, *given, use_reentrant=False)
    elif run == "compiled":
        torch.compiler.reset()
        network.compile(backend="aot_eager")
    error = (gradients(network, *arguments) - exact).norm() / exact.norm()
    assert error < {torch.float16: 1e-2, torch.bfloat16: 3e-2}[dtype]


def test_only_the_functions_own_backward_is_spared_autocast():
    seen = {}

    def noted(name, tensor):
        node = tensor.grad_fn
        node.register_hook(lambda *_: seen.update({name: torch.is_autocast_enabled("cpu")}))
        return tensor

    inner = abnkit.float32_op(lambda x: noted("second", noted("first", x.sin()).cos()))
    with torch.autocast("cpu"):
        before = noted("before", torch.ones(2, requires_grad=True).exp())
        noted("after", inner(before).sum()).backward()
    assert seen == {"before": True, "first": False, "second": False, "after": True}


@pytest.mark.parametrize("dtype", HALVES)
def test_result_has_the_dtype_of_the_first_16_bit_argument(dtype):
    product = abnkit.float32_op(Product)
    x, weight = torch.randn(5, 4).to(dtype), torch.randn(4, 4)
    assert torch.equal(product(x, weight), (x.float() @ weight).to(dtype))
    assert product(weight, x.T).dtype == product(x, weight.half()).dtype == dtype
    with torch.autocast("cpu", dtype):
        kept_wide = product(x.float(), weight)
    assert torch.equal(kept_wide, x.float() @ weight)


def test_containers_and_other_values():
    Pair = collections.namedtuple("Pair", ["first", "second"])

    @dataclasses.dataclass(frozen=True)
    class Sparse:
        features: torch.Tensor
        places: torch.Tensor

    @abnkit.float32_op
    def function(pair, sparse, cache, *, table):
        """Its own words."""
        assert pair.first is pair.second[0] is sparse.features is table["x"]
        assert pair.first.dtype == torch.float32 and table["wide"].dtype == torch.float64
        cache["filled"] = True
        twice = 2 * pair.first
        return {"sparse": Sparse(twice, sparse.places), "max": twice.max(0), "rest": [table, "a"]}

    x, places, cache = torch.ones(2).half(), torch.ones(2), {}
    table = {"x": x, "wide": x.double()}
    out = function(Pair(x, [x]), Sparse(x, places), cache, table=table)
    assert out["sparse"].features.dtype == out["max"].values.dtype == torch.float16
    assert out["sparse"].places is places and out["max"].indices.dtype == torch.int64
    assert out["rest"][0]["x"] is table["x"] is x and out["rest"][0]["wide"] is table["wide"]
    assert cache == {"filled": True}
    assert (function.__name__, function.__doc__) == ("function", "Its own words.")


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_writes_to_an_argument_reach_the_caller(mode):
    doubling = abnkit.float32_op(lambda x, out: out.add_(x, alpha=2))
    x = torch.ones(3, dtype=torch.float16, requires_grad=True)
    with mode():
        out = torch.ones(3, dtype=torch.float16)
        assert doubling(x, out) is out
    assert out.tolist() == [3, 3, 3] and x._version == 0
    if mode is torch.enable_grad:
        assert torch.autograd.grad(out.sum(), x)[0].tolist() == [2, 2, 2]


def test_autocast_is_restored_after_an_error():
    with torch.autocast("cpu"):
        with pytest.raises(ZeroDivisionError):
            abnkit.float32_op(lambda x: 1 / 0)(torch.ones(1))
        assert torch.is_autocast_enabled("cpu")


def test_nothing_outlives_the_result():
    copies = []

    @abnkit.float32_op
    def function(x):
        copies.append(weakref.ref(x))
        return x.sin()

    gc.disable()
    try:
        with torch.autocast("cpu"):
            out = function(torch.ones(3, dtype=torch.float16, requires_grad=True))
        del out
        assert copies[0]() is None
    finally:
        gc.enable()


def test_float32_model_compiles_to_one_graph():
    torch.compiler.reset()
    network, x = Network(abnkit.float32_op(torch.matmul)), torch.randn(8, 3)
    assert torch.equal(torch.compile(network, backend="eager", fullgraph=True)(x), network(x))


def test_other_tracers_and_transforms():
    network, x = Network(abnkit.float32_op(torch.matmul)).half(), torch.randn(8, 3).half()
    assert torch.equal(torch.export.export(network, (x,)).module()(x), network(x))
    sine = abnkit.float32_op(torch.sin)
    with torch.autocast("cpu"):
        slopes = torch.vmap(torch.func.grad(sine))(x[:, 0])
    assert torch.equal(slopes, x[:, 0].float().cos().half())
    assert network.to("meta")(x.to("meta")).dtype == torch.float16


@pytest.mark.parametrize(
    ("given", "words"), [(nn.Linear(2, 2), "hide the parameters"), (3, "takes a function, got int")]
)
def test_refuses_what_it_cannot_wrap(given, words):
    with pytest.raises(TypeError, match=words):
        abnkit.float32_op(given)
