"""Every layer takes a tensor subclass, runs its kernels, and returns what stock would."""

import copy
from functools import partial

import pytest
import torch
from torch import nn

import abnkit
from abnkit import functional
from tests.oracle import randomise, sample
from tests.remat.budget.models import peak_bytes
from tests.rewrite.same import assert_close, blocks, fused, held, images, pair, step


class Tagged(torch.Tensor):
    """It hands its tag on to every result, as MONAI's MetaTensor does its metadata."""

    tag = None

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        if isinstance(result, cls):
            result.tag = next((arg.tag for arg in args if isinstance(arg, cls)), None)
        return result


def tagged(x):
    x = x.as_subclass(Tagged)
    x.tag = "scan"
    return x


def untagged(model, x, *rest):
    out = model(tagged(x), *rest)
    assert type(out) is Tagged and out.tag == "scan"
    return out.as_subclass(torch.Tensor)


BATCH_NORMS = [abnkit.ABN, abnkit.InPlaceABN, abnkit.InPlaceABNSync, abnkit.compat.InPlaceABN]


@pytest.mark.parametrize("kind", [*BATCH_NORMS, partial(abnkit.InPlaceABN, inplace=True)])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("context", [torch.enable_grad, abnkit.recompute])
def test_batch_norm_layers(backend, kind, training, context):
    layer, x = randomise(kind(4)).double().train(training), images()
    expected = step(copy.deepcopy(layer), x, lambda layer, x: layer(x.clone()))
    with context():
        assert_close(step(layer, x, untagged), expected)


@pytest.mark.parametrize(
    "function",
    [
        functional.abn,
        functional.inplace_abn,
        partial(functional.group_norm_act, num_groups=2),
        functional.instance_norm_act,
    ],
)
@pytest.mark.parametrize("which", ["x", "residual"])
def test_functions(function, which):
    given = {name: sample((3, 4, 5, 6), torch.float64) for name in ("x", "residual")}
    given |= {"weight": torch.rand(4).double() + 1, "bias": torch.rand(4).double()}
    out = function(**given | {which: tagged(given[which])})
    assert type(out) is Tagged and out.tag == "scan"
    assert_close(out.as_subclass(torch.Tensor), function(**given))


def test_replicas(best):
    layer, x = randomise(abnkit.ABNSync(4)).double(), images()
    replicated = abnkit.DataParallel(copy.deepcopy(layer), ["cpu"] * 2)
    out = replicated(tagged(x))
    assert type(out) is Tagged
    assert_close(out.as_subclass(torch.Tensor), layer(x))


def test_the_traceable_op(best):
    x = tagged(images())
    settings = True, 0.1, 1e-5, 0, 1.0, None, None
    out = torch.ops.abnkit.pure_forward(x, *[None] * 8, *settings)[0]
    assert_close(out, nn.functional.batch_norm(x, None, None, training=True))


@pytest.mark.parametrize("settings", [{}, {"strategy": "inplace"}, {"budget": "min"}], ids=str)
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, partial(nn.GroupNorm, 2)])
def test_a_converted_model_saves_as_much(best, settings, norm):
    model = blocks()
    model[0].bn, model[0].bn2 = norm(4), norm(4)  # the other block keeps its BatchNorms
    (stock, converted), x = pair(model, **settings), images(4, 4, 16, 16)
    for _ in range(3):
        assert_close(step(converted, x, untagged), step(stock, x, untagged))
    assert set(fused(converted).values()) == {"leaky_relu", "add relu"}
    # A budget bounds the peak, and is free to hold more where that is quicker.
    size = peak_bytes if "budget" in settings else held
    assert size(converted, tagged(x)) <= 1.02 * size(converted, x)
    assert held(converted, x) < 0.7 * held(stock, x)
