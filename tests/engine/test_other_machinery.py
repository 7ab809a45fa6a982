"""The engine beside the rest of PyTorch, and the replays that are not bit for bit."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader

import abnkit
from abnkit.jit.errors import BuildError
from abnkit.remat import engine
from abnkit.remat.passes import stock_peak_of
from tests.oracle import error
from tests.remat.budget.models import assert_steps_agree, batch, outcome, replays, twins
from tests.rewrite.same import (
    Parts,
    assert_close,
    assert_same,
    blocks,
    conv,
    fused,
    held,
    images,
    network,
    pair,
    step,
)


class Unit(Parts):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.conv2(self.function(self.bn(self.conv(x)).relu()))


def units(function, count=3):
    return nn.Sequential(*(Unit(function) for _ in range(count)))


def through_conjugates(y):
    z = torch.complex(y, y.sin())
    return ((z.conj() * z.flip(0)).imag * torch._neg_view(y)).tanh()


def through_a_sparse_matrix(y):
    mixing = torch.eye(len(y), dtype=y.dtype).roll(1, 0).to_sparse()
    return torch.sparse.mm(mixing, y.flatten(1)).view_as(y).sin()


def through_a_nested_tensor(y):
    nested = torch.nested.as_nested_tensor(list(y.flatten(2).transpose(1, 2)), layout=torch.jagged)
    return nested.sin().values().view(len(y), -1, 4).transpose(1, 2).reshape_as(y)


def through_dual_tensors(y):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(forward_ad.make_dual(y, y.cos()).sin()).tangent


def through_cond(y):
    return torch.cond(y.sum() > 0, torch.sin, torch.cos, (y,))


def through_a_function_transform(y):
    return torch.func.grad(lambda y: y.sin().sum())(y)


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize(
    "function",
    [
        *(through_conjugates, through_a_sparse_matrix, through_a_nested_tensor),
        *(through_dual_tensors, through_a_function_transform),
        pytest.param(through_cond, marks=pytest.mark.slow),
    ],
)
def test_tensors_and_ops_of_other_kinds(function, budget):
    assert_steps_agree(*twins(units(function), budget))


def test_a_dual_residual_is_not_fused():
    def forward(self, x):
        y = self.bn(x)
        with forward_ad.dual_level():
            return forward_ad.unpack_dual((y + forward_ad.make_dual(x, x.cos())).relu()).tangent * y

    assert_same(*pair(network(forward)))


REDUCTIONS = {
    "amax": lambda y: y.amax((2, 3), keepdim=True),
    "amin": lambda y: (-y).amin(1, keepdim=True),
    "max": torch.max,
    "median": lambda y: (y + 1).median(),
    "norm": lambda y: torch.linalg.vector_norm(y, torch.inf, 1, keepdim=True),
    "scatter": lambda y: y[:1].scatter_reduce(0, torch.zeros_like(y).long(), y, "amax"),
}


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("budget", [None, "min"])
def test_a_backward_that_compares_gets_exact_values_beside_8_bits(best, reduction, budget):
    model = units(lambda y: y * REDUCTIONS[reduction](y).sigmoid())
    models, x = twins(model, budget, bits=8), batch(4, 4, 16, 16).float()
    for _ in range(2):
        theirs, ours = (outcome(model.float(), x)[1][0] for model in models)
        assert 0 < error(ours, theirs) < 0.1


def test_a_replay_runs_under_forwards_flags():
    class Switching(nn.Sequential):
        def forward(self, x):
            with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
                return super().forward(x)

    layers = (m for _ in range(6) for m in (nn.Conv2d(16, 16, 3, padding=1), nn.Tanh()))
    models, x = twins(Switching(*layers)), batch(4, 16, 32, 32).float()
    for _ in range(2):
        torch.testing.assert_close(*(outcome(m.float(), x) for m in models), rtol=0, atol=0)
    assert replays(models[1]) and torch.backends.mkldnn.enabled


def test_a_batch_from_another_device_is_not_copied():
    class Moving(nn.Sequential):
        def forward(self, x):
            return super().forward(x.to("meta"))

    with torch.device("meta"):
        model = abnkit.convert(Moving(conv(), nn.Tanh(), conv(), nn.Tanh()), budget="min")
    x = torch.from_numpy(torch.randn(16, 4, 32, 32).numpy())
    with torch.profiler.profile(record_shapes=True) as profile:
        model(x).sum().backward()
    copies = [event.input_shapes[0] for event in profile.events() if event.name == "aten::clone"]
    assert all(np.prod(shape) < x.numel() for shape in copies)


def with_no_source():
    names = {"F": F}
    exec("def forward(self, x):\n return self.conv2(F.silu(self.bn(self.conv(x))))", names)
    return network(names["forward"])


def in_a_try_block(self, x):
    try:
        return self.conv2(F.silu(self.bn(self.conv(x))))
    finally:
        pass


def in_a_comprehension(self, x):
    return sum(self.conv2(y) for y in [F.silu(self.bn(self.conv(part))) for part in (x,)])


def hooked():
    model = with_no_source()
    model.bn.register_forward_hook(lambda _, __, out: out.mean() is None or None)
    return model


def unfused(self, x):
    y = F.gelu(self.bn(self.conv(x)) * 2, approximate="tanh")
    return self.conv2(F.silu(y + 1, inplace=True))


@pytest.mark.parametrize(
    "make",
    [
        with_no_source,
        hooked,
        *(lambda f=f: network(f) for f in (in_a_try_block, in_a_comprehension, unfused)),
    ],
)
def test_any_code_gets_the_whole_saving(make):
    (stock, converted), x = pair(make()), images()
    assert_same(stock, converted)
    assert held(converted, x) == 2 * x.nbytes  # the inputs of the model and of the norm


@pytest.mark.slow
def test_a_long_chain_of_recipes_does_not_overflow_the_stack():
    def forward():
        x = torch.ones(2)
        for _ in range(100_000):
            x = x + 1
        return x

    engine.load()
    out, _ = stock_peak_of(forward, torch.device("cpu"))
    assert out.tolist() == [100_001] * 2


@pytest.fixture
def no_engine(monkeypatch):
    def fail():
        raise BuildError("no compiler")

    fresh = {"library": None, "failure": None, "current_tape": type(None), "_has_warned": False}
    for name, value in (fresh | {"_import": fail}).items():
        monkeypatch.setattr(engine, name, value)


def test_with_no_compiler_it_is_right_and_says_so_once(no_engine):
    stock, converted = pair(blocks().append(nn.GroupNorm(2, 4)), bits=8)
    with pytest.warns(UserWarning, match="save no memory here.*no compiler") as caught:
        assert_same(stock, converted)
    assert len(caught) == 1 and not any(fused(converted).values())


def test_with_no_compiler_a_budget_is_an_error(no_engine):
    with pytest.raises(RuntimeError, match=r"no compiler.*Install a C\+\+20 compiler"):
        abnkit.convert(model := blocks(), budget=0.5)
    assert not fused(model)


@pytest.mark.filterwarnings("ignore:abnkit.convert and abnkit.recompute save no memory")
def test_with_no_compiler_it_still_synchronises(no_engine):
    stock, converted = pair(blocks(), sync=True)
    x = images(6, 4, 3, 3)
    replicated = abnkit.DataParallel(converted, ["cpu"] * 2)
    assert_close(step(converted, x, lambda _, x: replicated(x)), step(stock, x))


@pytest.mark.slow
def test_compiled_code_may_still_ask_for_a_storage():
    engine.load()
    function = torch.compile(
        lambda x: x * x.untyped_storage().size(), backend="eager", fullgraph=True
    )
    assert function(torch.ones(2)).tolist() == [8, 8]


def test_outputs_that_a_loop_collects_do_not_keep_their_inputs():
    layer, inputs, outs = abnkit.ABN(4, activation="relu").double(), [], []
    with abnkit.recompute():
        for _ in range(3):
            x = images().requires_grad_() * 2
            inputs.append(StorageWeakRef(x.untyped_storage()))
            (out := layer(x)).square().sum().backward()
            outs.append(out.detach())
        assert inputs[0].expired()


class Recorded(torch.utils.data.IterableDataset):
    def __iter__(self):
        yield engine.current_tape() is not None


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers_are_not_recorded():
    with abnkit.recompute(budget="min"):
        assert list(Recorded()) == [True]
        loader = DataLoader(Recorded(), None, num_workers=1, multiprocessing_context="fork")
        assert list(loader) == [False]
