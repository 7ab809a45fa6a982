"""The tracer changes no result and keeps nothing alive."""

import contextlib
import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.models import build_model
from abnkit.lab.workload.methods import apply_method
from abnkit.precision import Policy
from tests.precision.models import Apply, half


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(8, 8)
        self.rnn = nn.GRU(8, 8, batch_first=True)
        self.encoder = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, x):
        tokens = self.embedding(x.argmax(1)[:, 0])
        mask = nn.Transformer.generate_square_subsequent_mask(8, dtype=tokens.dtype)
        return self.encoder(self.rnn(tokens)[0], mask)


def convolutions():
    return nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout(0.3)),
        *(
            nn.Conv2d(4, 4, 3),
            abnkit.InPlaceABN(4, inplace=True),
            nn.MaxPool2d(2),
            nn.GroupNorm(2, 4),
        ),
    ).to(memory_format=torch.channels_last)


def trained(model, policy, trace):
    torch.manual_seed(1)
    model = policy.prepare(copy.deepcopy(model))
    stepper = policy.stepper(torch.optim.Adam(model.parameters()), loss_scale=64)
    with abnkit.trace_precision(model) if trace else contextlib.nullcontext() as report:
        for _ in range(2):
            with policy.context("cpu"):
                loss = model(torch.randn(4, 3, 8, 8)).float().sin().mean()
            stepper.backward(loss)
            stepper.step()
        with torch.no_grad(), policy.context("cpu"):
            out = model.eval()(torch.randn(4, 3, 8, 8))
    return [loss, out, *model.state_dict().values(), torch.get_rng_state()], report


@pytest.mark.parametrize("level", ["O0", "O1", "O2"])
@pytest.mark.parametrize("build", [convolutions, Sequences])
def test_training_is_the_same_bit_for_bit(build, level):
    model = build()
    (plain, _), (seen, report) = (trained(model, Policy(level), trace) for trace in (False, True))
    assert all(map(torch.equal, plain, seen))
    assert report.first is None and len(report.layers) > 10


@pytest.mark.parametrize("method", ["checkpoint", "inplace", "recompute", "recompute8"])
def test_memory_methods_give_the_forecast_of_the_stock_model(method):
    stock = build_model("resnet8", activation="leaky_relu")
    model = apply_method(copy.deepcopy(stock), method)
    (plain, _), (seen, report) = (trained(model, Policy("O0"), trace) for trace in (False, True))
    assert all(map(torch.equal, plain, seen))
    expected = trained(stock, Policy("O0"), True)[1]
    assert report.safe_loss_scales[1] == expected.safe_loss_scales[1]
    assert "layer1.0.bn1" in {x.module for x in report.layers if x.quantity == "activation"}


@pytest.mark.parametrize("faulty", [False, True])
def test_keeps_no_activation_alive(faulty):
    storages = []

    def chain(x):
        for _ in range(3):
            x = x + (40_000 if faulty else 1)
            storages.append(weakref.ref(x.untyped_storage()))
            assert [ref() is not None for ref in storages].count(True) == 1
        return x.exp()

    model = nn.Sequential(Apply(chain))
    gc.disable()
    try:
        with abnkit.trace_precision(model) as report:
            out = model(half(1, 2, grad=True))
            storages.append(weakref.ref(out.untyped_storage()))
            out.sum().backward()
            del out
            assert not any(ref() for ref in storages)
    finally:
        gc.enable()
    assert (report.first is not None) == faulty


def test_leaves_nothing_behind():
    model = nn.Linear(2, 2)
    with abnkit.trace_precision(model) as report:
        loss = model(torch.ones(2)).sum()
        loss.backward(retain_graph=True)
    rows, alive = report.rows(), weakref.ref(model)
    (loss * torch.inf).backward()
    assert report.rows() == rows == pickle.loads(pickle.dumps(report)).rows()
    assert report.first is None
    del model, loss
    gc.collect()
    assert alive() is None


def test_a_compiled_model_runs_eagerly_and_compiles_again_afterwards():
    graphs = []
    model = nn.Sequential(Apply(torch.exp))
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    with abnkit.trace_precision(model) as report:
        compiled(half(12))
    assert report.first.module == "0" and not graphs
    compiled(half(12))
    assert graphs


def test_double_backward_and_function_transforms():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Tanh()), torch.randn(3, 2, requires_grad=True)

    def results():
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        penalty = torch.autograd.grad(slope.square().sum(), model[0].weight)
        return *penalty, torch.vmap(torch.func.jacrev(model))(x)

    with abnkit.trace_precision(model) as report:
        seen = results()
    assert all(map(torch.equal, seen, results())) and report.first is None


def test_tensors_without_plain_values_pass_through():
    sparse, meta = nn.Embedding(4, 2, sparse=True), nn.Linear(2, 2, device="meta")
    with abnkit.trace_precision(nn.ModuleList([sparse, meta])) as report:
        sparse(torch.arange(2)).sum().backward()
        sparse(torch.arange(0)).sum().backward()
        meta(torch.ones(2, device="meta")).sum().backward()
    assert report.first is None and sparse.weight.grad.is_sparse


def test_refuses_what_is_not_a_model():
    with pytest.raises(TypeError, match=r"nn\.Module"), abnkit.trace_precision(torch.exp):
        pass


@torch.library.custom_op("precision_tests::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.T


@pytest.mark.parametrize("enabled", [False, True])
@pytest.mark.parametrize(
    "function", [gram, lambda x: nn.functional.affine_grid(x[None], [1, 1, 4, 4], False)]
)
def test_autocast_still_reaches_inside_an_op(function, enabled):
    model, x = Apply(function), torch.randn(2, 3)
    with torch.autocast("cpu", torch.bfloat16, enabled):
        with abnkit.trace_precision(model):
            seen = model(x)
        plain = model(x)
    assert seen.dtype == plain.dtype and torch.equal(seen, plain)
