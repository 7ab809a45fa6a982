"""`recompute(bits=8)`: an exact forward, and gradients within the rounding to 127 steps."""

import copy
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit import ABN, ABNSync, DataParallel, convert, recompute
from tests.oracle import (
    ACTIVATIONS,
    HALVES,
    LAYOUTS,
    Oracle,
    assert_close,
    error,
    in_layout,
    randomise,
    sample,
)
from tests.remat.networks import Stage, rebuilt, saved_dtypes, stock_gradients
from tests.saved import bytes_held

# The largest of 8 normal values is 1.8 deviations, so 63 steps to it are off by 0.009 (rms).
# A weight's gradient is a sum over few channels here, so it scatters around that.
APPROXIMATE = 0.02
SHAPES = [(2, 5, 7, 7), (2, 3, 23, 23), (300, 9), (3, 43, 17), (1, 530, 4, 4), (2, 1, 3, 3, 32)]


def check_packed(layer, x, residual=None):
    inputs = {"x": x, "residual": residual, "weight": layer.weight, "bias": layer.bias}
    inputs = {name: t.requires_grad_() for name, t in inputs.items() if t is not None}
    oracle = Oracle(layer, x, residual)
    with saved_dtypes() as dtypes, recompute(bits=8):
        out = layer(x, residual)
    assert dtypes[0] == torch.uint8
    grad = oracle.cotangent(out)
    gradients = torch.autograd.grad(out, list(inputs.values()), grad, retain_graph=True)
    for (name, truth), value in zip(oracle.gradients(grad).items(), gradients, strict=True):
        if name in ("weight", "bias"):  # by the size of its terms, which may happen to cancel
            assert (value.cpu() - truth).norm() <= APPROXIMATE * grad.float().norm(), name
        else:
            assert_close(value, truth, APPROXIMATE, name)
    assert_close(layer.running_var, oracle.var, 1e-5)
    return out, oracle


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_shapes_and_dtypes(backend, layout, shape, dtype):
    layer = randomise(ABN(shape[1], activation="relu"))
    x, residual = sample(shape, dtype, layout, mean=5), sample(shape, dtype, layout)
    out, _ = check_packed(layer, x, residual)
    assert out.stride() == x.stride() and layer.num_batches_tracked == 1


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("training", [True, False])
def test_activations(backend, layout, activation, training):
    shape = (3, 11, 9, 9)
    layer = randomise(
        ABN(
            11,
            activation=activation,
            activation_param=0.3 if activation in ("elu", "leaky_relu") else None,
        )
    ).train(training)
    x, residual = sample(shape, layout=layout), sample(shape, std=4)
    out, oracle = check_packed(layer, x, residual)
    assert_close(out, oracle.out, 1e-5)
    out, again = rebuilt(lambda: layer(x, residual), bits=8)
    assert 0 < (again - out).norm() < APPROXIMATE * out.norm()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("activation", ["relu", "relu6", "leaky_relu"])
def test_the_side_of_each_kink_is_exact(backend, layout, activation):
    layer, gradients = randomise(ABN(11, activation=activation)).eval(), []
    x = sample((3, 11, 9, 9), layout=layout, std=5).requires_grad_()
    outs = [layer(x)]
    with recompute(bits=8):
        outs.append(layer(x))
    gradients = [torch.autograd.grad(out.sum(), x)[0] for out in outs]
    assert torch.equal(*outs)
    assert_close(*gradients, 1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_channel_is_as_exact_whatever_its_size(backend, layout):
    x = sample((3, 4, 20, 20), layout=layout)
    x[:, 0] *= 1e4
    x[:, 1] = x[:, 1] / 50 + 300
    out, again = rebuilt(lambda: ABN(4, activation="identity")(x), bits=8)
    assert not torch.equal(out, again)
    assert ((again - out).square().mean((0, 2, 3)).sqrt() < 0.005).all()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("training", [True, False])
def test_values_that_are_not_finite_reach_the_gradients(backend, layout, value, training):
    layer, x = ABN(4, activation="relu").train(training), sample((2, 4, 7, 7), layout=layout)
    x[1, 2, 6, 6] = value
    with recompute(bits=8):
        layer(x).backward(torch.ones_like(x))
    assert layer.weight.grad.isfinite().tolist() == [True, True, False, True]
    assert layer.skipped_batches == training


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((4, 6, 5, 5), torch.float64), ((9, 6, 3), torch.float32), ((0, 6, 9, 9), torch.float32)],
)
def test_float64_and_tiny_planes_stay_exact(best, shape, dtype):
    with saved_dtypes() as dtypes, recompute(bits=8):
        ABN(6)(sample(shape, dtype))
    assert dtypes == [dtype]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_holds_nine_bits(device):
    stage, x = Stage(4, 8).to(device), sample((2, 8, 32, 32)).to(device)

    def forward():
        with recompute(bits=8):
            return stage(x)

    each = x.numel() * 9 // 8
    assert bytes_held(stage, forward) == x.nbytes + 4 * each


def test_a_chain_under_a_checkpoint(best):
    stage, x, grad = Stage(4, 16), sample((4, 16, 9, 9)).requires_grad_(), sample((4, 16, 9, 9))

    def forward(x):
        with recompute(bits=8):
            return stage(x)

    out = checkpoint(forward, x, use_reentrant=False)
    gradients = torch.autograd.grad(out, [x, *stage.parameters()], grad)
    for value, truth in zip(gradients, stock_gradients(stage, x, grad), strict=True):
        assert_close(value, truth, APPROXIMATE)
    assert stage.norms[0].num_batches_tracked == 1


def test_replicas_that_share_their_statistics_stay_exact(best):
    layer, x = randomise(ABNSync(5, activation="relu")), sample((5, 5, 7, 7)).requires_grad_()
    oracle = Oracle(layer, x)
    with recompute(bits=8):
        out = DataParallel(layer, ["cpu"] * 2)(x)
    grad = oracle.cotangent(out)
    assert_close(torch.autograd.grad(out, x, grad)[0], oracle.gradients(grad)["x"], 1e-4)


def test_double_backward_is_refused(best):
    x = sample((2, 5, 7, 7)).requires_grad_()
    with recompute(bits=8), pytest.raises(RuntimeError, match=r"saved 8 bits.*bits=None"):
        torch.autograd.grad(ABN(5)(x).sum(), x, create_graph=True)


@pytest.mark.skipif(not find_spec("timm"), reason="needs timm")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_gradient_of_a_pretrained_resnet50(best, layout):
    import timm

    from abnkit.lab.data.photos import crop_batch, sample_photos

    stock = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True)
    x, labels, _ = crop_batch(sample_photos(), 4, 160)
    gradients = []
    for bits in (8, None):
        model = convert(copy.deepcopy(stock), bits=bits)
        F.cross_entropy(model(in_layout(x, layout)), labels).backward()
        gradients.append(torch.cat([weight.grad.flatten() for weight in model.parameters()]))
    assert 0 < error(*gradients) < 0.02


@pytest.mark.parametrize("budget", [None, 1])
@pytest.mark.parametrize("activation", [nn.ReLU, nn.LeakyReLU])
def test_an_activation_that_is_not_fused_keeps_its_side(activation, budget, best):
    stock = nn.Sequential(nn.BatchNorm2d(4), activation())
    stock[0].bias.data.fill_(0.3)
    stock[0].register_forward_hook(lambda *given: given[2].sum().item() and None)
    x, grad = torch.randn(2, 8, 4, 32, 32)
    packed = abnkit.convert(copy.deepcopy(stock), bits=8, budget=budget)
    for model in (stock, packed):
        model(x.clone().requires_grad_() * 1).backward(grad)
    torch.testing.assert_close(packed[0].bias.grad, stock[0].bias.grad, rtol=1e-4, atol=1e-3)
