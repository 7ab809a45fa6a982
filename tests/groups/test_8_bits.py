"""Group and instance norms that keep their input in 8 bits."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from abnkit import GroupNormAct
from tests.groups.oracle import randomised, stock
from tests.groups.test_converted import NORMS, Block, network, pair
from tests.oracle import ACTIVATIONS, LAYOUTS, TOLERANCES, assert_close, error, exact, sample
from tests.remat.networks import saved_dtypes
from tests.rewrite.same import conv, held, step

layouts = pytest.mark.parametrize("layout", LAYOUTS)
MOST_ERROR = 0.02  # a step of 1/63 of an octet's largest value is an error of about 0.8%


def check_coded(layer, x, residual=None):
    """The output is exact. It is read by a product, whose gradient is the rebuilt output."""
    factor = sample(x.shape, x.dtype)
    given = [x, factor, *layer.parameters(), *([] if residual is None else [residual])]
    given = [tensor.requires_grad_() for tensor in given]
    with saved_dtypes() as dtypes, abnkit.recompute(bits=8):
        out = layer(x, residual)
        product, out = out * factor, out.detach().clone()
    assert dtypes[0] == torch.uint8
    wide = [exact(tensor).requires_grad_() for tensor in given]
    truth, _ = stock(layer, wide[0], [*wide, None][4], *wide[2:4])
    assert_close(out, truth, TOLERANCES[x.dtype][0])
    found = torch.autograd.grad(product.sum(), given)
    truths = torch.autograd.grad((truth * wide[1]).sum(), wide)
    assert max(map(error, found, truths)) < MOST_ERROR


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_activation(backend, dtype, layout):
    for index, activation in enumerate(ACTIVATIONS):
        layer = randomised(GroupNormAct(4, 16, activation=activation))
        x = sample((3, 16, 5, 7), dtype, layout, mean=1, std=2)
        check_coded(layer, x, sample(x.shape, dtype) if index % 2 == (layout == "planar") else None)


@pytest.mark.parametrize(
    ("layout", "shape", "count"),
    [
        ("planar", (3, 6, 3, 3), 2),
        ("planar", (2, 6, 47, 49), 3),
        ("planar", (2, 12, 8, 8), 12),
        ("interleaved", (3, 6, 4, 5), 2),
        ("interleaved", (2, 80, 9, 9), 1),
    ],
)
def test_shapes(backend, layout, shape, count):
    x, offsets = sample(shape, layout=layout), sample((*shape[:2], 1, 1))
    check_coded(randomised(GroupNormAct(count, shape[1])), x.mul_(offsets.exp()).add_(offsets))


@pytest.mark.parametrize("shape", [(3, 6, 3, 3), (9, 8, 2, 2)])
def test_what_cannot_be_packed_stays_exact(best, shape):
    models, x = pair(nn.Sequential(nn.GroupNorm(2, shape[1])), torch.float32, bits=8), sample(shape)
    x = x.to(memory_format=torch.channels_last)
    torch.testing.assert_close(*(step(model, x) for model in models), rtol=1e-4, atol=1e-4)


def gradients(result):
    return torch.cat([g.flatten() for g in result["gradients"].values() if g is not None])


@pytest.mark.parametrize("norm", ["group", "instance"])
@pytest.mark.parametrize("budget", [None, "min"])
def test_converted(best, norm, budget):
    model = nn.Sequential(*(Block(NORMS[norm], nn.ReLU) for _ in range(3)), conv())
    (stock, converted), x = (
        pair(model, torch.float32, bits=8, budget=budget),
        sample((2, 4, 32, 32)),
    )
    for _ in range(2):
        ours, theirs = step(converted, x), step(stock, x)
        assert_close(ours["outputs"][0], theirs["outputs"][0], 1e-5)
        assert 1e-4 < error(gradients(ours), gradients(theirs)) < 2 * MOST_ERROR
    assert held(converted, x) < (1 + 9 * 0.3) * x.nbytes + 8000  # the input, and the weights


def test_with_a_prelu_it_stays_exact(best):
    x = sample((2, 4, 8, 8))
    converted = abnkit.convert(nn.Sequential(nn.GroupNorm(2, 4), nn.PReLU()), bits=8)
    with saved_dtypes() as dtypes:
        converted(x.requires_grad_())
    assert dtypes == [torch.float32]


@pytest.mark.parametrize("how", ["autocast", "offloaded", "written"])
def test_with_other_features(best, how):
    def forward(self, x):
        out = F.relu(self.norm(x))
        if how == "written":
            out.data.sub_(0.5)
        return self.conv2(out)

    def run(model, x):
        mixed = torch.autocast("cpu", torch.bfloat16, enabled=how == "autocast")
        with torch.autograd.graph.save_on_cpu(True) if how == "offloaded" else mixed:
            return model(x)

    models = pair(network(forward, NORMS["group"]()), torch.float32, bits=8)
    x = sample((2, 4, 16, 16), layout="interleaved")
    theirs, ours = (step(model, x, run) for model in models)
    assert 0 < error(ours["input gradient"], theirs["input gradient"]) < MOST_ERROR
    assert error(gradients(ours), gradients(theirs)) < MOST_ERROR


def test_no_double_backward(best):
    x = sample((2, 4, 4, 4)).requires_grad_()
    with abnkit.recompute(bits=8):
        out = (layer := GroupNormAct(2, 4))(x)
    with pytest.raises(RuntimeError, match=r"GroupNormAct\(4\) saved 8 bits.*bits=None"):
        torch.autograd.grad(out.sum(), [x, layer.weight], create_graph=True)
