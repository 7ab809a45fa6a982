"""A converted model under `torch.compile`."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.compile_fx import partition_fn
from torch._inductor.decomposition import select_decomp_table
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.remat import compiled
from tests.remat.budget.models import assert_steps_agree, batch, outcome, peak_bytes, residual
from tests.rewrite.same import Block, Parts, assert_close, conv, held, pair

# Inductor's passes and partitioner, without the time that it takes to generate code.
PARTITIONED = aot_autograd(
    fw_compiler=lambda graph, _: graph,
    partition_fn=partition_fn,
    decompositions=select_decomp_table,
    keep_inference_input_mutations=True,
)
pytestmark = pytest.mark.filterwarnings("ignore:.*boxed")


@pytest.fixture(autouse=True)
def _afresh():
    torch.compiler.reset()
    compiled._warn_once.cache_clear()


class NormAct(nn.BatchNorm2d):
    def forward(self, x):
        state = self.running_mean, self.running_var, self.weight, self.bias
        return F.relu(F.batch_norm(x, *state, self.training))


def chain(*kinds):
    return nn.Sequential(*(make() for _ in range(3) for make in (conv, *kinds)), conv())


@pytest.mark.parametrize(
    "make",
    [
        lambda: residual(2),
        lambda: chain(lambda: nn.GroupNorm(2, 4), nn.SiLU),
        lambda: chain(lambda: NormAct(4)),
    ],
    ids=["batch norms", "group norms", "norms with their own forward"],
)
def test_compiled_backward_rebuilds_the_outputs(make):
    stock, converted = pair(make())
    converted.compile(backend=PARTITIONED, fullgraph=True)
    assert_steps_agree(stock, converted, shapes=[(4, 4, 16, 16)])
    x = batch(4, 4, 16, 16).requires_grad_()
    convolutions = sum(isinstance(module, nn.Conv2d) for module in stock.modules())
    assert held(converted, x) < (convolutions + 0.5) * x.nbytes < 0.7 * held(stock, x)


class Awkward(Parts):
    """A buffer that changes after it is read, views, a gate, a checkpoint and a norm's norm."""

    def __init__(self):
        super().__init__()
        self.block = Block().eval()
        self.register_buffer("shift", torch.randn(4, 1, 1))

    def forward(self, x):
        y = self.conv2((self.bn(self.conv(x)) + self.shift).sin())
        self.shift.mul_(-2)
        y = self.bn2(self.bn2(y).transpose(2, 3).tanh())
        y = y * y.mean((2, 3), keepdim=True).sigmoid()
        return self.conv(checkpoint(self.block, y, use_reentrant=False))


def test_compiled_with_dynamic_shapes():
    stock, converted = pair(Awkward())
    converted.compile(backend=PARTITIONED, fullgraph=True, dynamic=True)
    assert_steps_agree(stock, converted, shapes=[(3, 4, 6, 8), (5, 4, 7, 9)])


def test_compiled_by_inductor_it_has_a_lower_peak():
    stock, converted = pair(nn.Sequential(*(residual(2) for _ in range(3))).float())
    stock, converted = (m.float().to(memory_format=torch.channels_last) for m in (stock, converted))
    converted.compile(fullgraph=True)
    x = batch(8, 4, 32, 32).float().contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(*(outcome(m, x) for m in (converted, stock)), rtol=1e-3, atol=1e-2)
    assert peak_bytes(converted, x.requires_grad_()) < 0.8 * peak_bytes(stock, x)


def test_another_compiler_is_right_and_warns_once():
    stock, converted = pair(residual(1))
    converted.compile(backend="aot_eager", fullgraph=True)
    with pytest.warns(UserWarning, match="saves no memory as it is compiled") as caught:
        assert_steps_agree(stock, converted)
    assert len(caught) == 1


def test_a_compiled_budget_warns_once():
    stock, planned = pair(residual(1), budget=0.5)
    planned.compile(backend=PARTITIONED, fullgraph=True)
    with pytest.warns(UserWarning, match="budget is off under torch.compile") as caught:
        assert_steps_agree(stock, planned)
    assert sum("budget" in str(warning.message) for warning in caught) == 1


def test_a_budget_replays_the_ops_around_a_compiled_part():
    stock, planned = pair(residual(), budget="min")
    planned[1].compile(backend=PARTITIONED)
    assert_steps_agree(stock, planned)
    assert any(part.replays for part in abnkit.summary(planned).plan.modules if "2." in part.module)


@pytest.mark.parametrize("fullgraph", [True, False])
def test_a_budget_does_not_break_a_compiled_parts_graph(fullgraph):
    graphs = []
    layers = (m for _ in range(2) for m in (conv(), nn.Tanh()))
    stock, planned = pair(nn.Sequential(conv(), nn.Sequential(*layers), conv()), budget="min")
    planned[1] = torch.compile(
        planned[1],
        backend=lambda graph, _: graphs.append(graph) or graph.forward,
        fullgraph=fullgraph,
    )
    assert_steps_agree(stock, planned)
    assert graphs and all(graph.code.count("torch.tanh(") == 2 for graph in graphs)


def test_export_sees_no_mark():
    converted = abnkit.convert(copy.deepcopy(stock := residual(1).double().eval()), budget=0.5)
    program = torch.export.export(converted, (x := batch(),))
    assert "abnkit" not in program.graph_module.code
    assert_close(program.module()(x), stock(x))
