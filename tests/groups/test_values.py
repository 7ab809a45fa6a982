"""The layers against float64 GroupNorm, on every backend."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from abnkit import GroupNormAct, InstanceNormAct
from abnkit.ops import groups
from abnkit.ops.activations import CODES
from tests.groups.oracle import check_layer, randomised
from tests.oracle import (
    ACTIVATIONS,
    DTYPES,
    HALVES,
    LAYOUTS,
    TOLERANCES,
    assert_close,
    exact,
    in_layout,
    sample,
)

layouts = pytest.mark.parametrize("layout", LAYOUTS)


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_activation(backend, dtype, layout):
    for index, activation in enumerate(ACTIVATIONS):
        layer = randomised(GroupNormAct(2, 6, activation=activation, dtype=dtype))
        x = sample((2, 6, 3, 7), dtype, layout, mean=1, std=2)
        residual = sample(x.shape, dtype, layout) if index % 2 == (layout == "planar") else None
        assert check_layer(layer, x, residual).stride() == x.stride()


@layouts
@pytest.mark.parametrize(
    ("shape", "count"),
    [
        ((3, 12), 3),
        ((3, 12, 1, 1), 2),
        ((2, 320, 3, 3), 32),
        ((2, 300, 5), 1),
        ((3, 5, 67), 5),
        ((2, 1, 9, 9), 1),
        ((1, 6, 5, 4, 3), 2),
        ((2, 4, 2, 3, 2, 3), 2),
        ((1, 3, 70, 71), 3),
        ((3, 10, 8, 8), 5),
        ((2, 3, 24, 24), 1),
    ],
)
def test_shapes(backend, shape, count, layout):
    layer = randomised(GroupNormAct(count, shape[1]))
    # Samples and channels that differ show any that is mistaken for another.
    offsets = sample(shape[:2] + (1,) * (len(shape) - 2))
    check_layer(layer, in_layout(sample(shape) * offsets.exp() + 3 * offsets, layout))


@layouts
@pytest.mark.parametrize("count", [1, 2, 6])
@pytest.mark.parametrize("shape", [(1, 6, 150, 251), (3, 6, 80, 81), (16, 6, 31, 33), (1, 996, 70)])
def test_any_number_of_threads_gives_right_and_repeatable_results(
    best, threads, shape, count, layout
):
    threads(4)
    layer, x = randomised(GroupNormAct(count, shape[1])), sample(shape, layout=layout, mean=2)
    assert torch.equal(check_layer(layer, x), layer(x))


@layouts
@pytest.mark.parametrize("affine", [False, True])
@pytest.mark.parametrize("dims", [1, 2, 3])
def test_instance_norm_is_stocks(best_or_gpu, dims, affine, layout):
    stock = randomised(getattr(nn, f"InstanceNorm{dims}d")(5, affine=affine)).double()
    layer = InstanceNormAct(5, affine=affine, dtype=torch.float64)
    layer.load_state_dict(stock.state_dict())
    stock.load_state_dict(layer.state_dict())
    x = sample((2, 5, *[4] * dims), torch.float64, layout)
    assert_close(check_layer(layer, x), F.leaky_relu(stock(x)), 1e-12)
    assert torch.equal(abnkit.functional.instance_norm_act(x, layer.weight, layer.bias), layer(x))


def test_group_norm_is_stocks(best_or_gpu):
    stock, layer = randomised(nn.GroupNorm(3, 6, eps=0.1)), GroupNormAct(3, 6, eps=0.1)
    layer.load_state_dict(stock.state_dict())
    stock.load_state_dict(layer.state_dict())
    x, residual = sample((2, 6, 5, 5)), sample((2, 6, 5, 5))
    assert_close(layer(x, residual), F.silu(stock(x) + residual), 1e-5)
    out = abnkit.functional.group_norm_act(x, 3, layer.weight, layer.bias, 0.1, residual=residual)
    assert torch.equal(out, layer(x, residual))


@layouts
@pytest.mark.parametrize(("mean", "std"), [(3, 1), (0, 1000), (2e4, 4e3)])
def test_float16_whose_sum_or_squares_would_overflow(hardware, mean, std, layout):
    x = sample((1, 4, 257, 257), torch.float16, layout, mean, std)
    check_layer(randomised(GroupNormAct(2, 4)).half(), x, grad=lambda grad: grad * 8)


@layouts
def test_float16_overflow_on_the_emulated_card(emulated, layout):
    x = sample((1, 4, 65, 65), torch.float16, layout, mean=2e4, std=4e3)
    check_layer(randomised(GroupNormAct(2, 4)), x, grad=lambda grad: grad * 64)


@layouts
def test_a_large_mean_costs_no_digits(backend, layout):
    check_layer(randomised(GroupNormAct(2, 6)), sample((2, 6, 23, 23), layout=layout, mean=1e4))


@layouts
@pytest.mark.parametrize("bad", [math.inf, math.nan])
def test_a_non_finite_value_spoils_its_own_group_alone(backend, bad, layout):
    x = sample((2, 6, 5, 5), layout=layout)
    x[1, 4, 2, 3] = bad
    expected = torch.zeros_like(x, dtype=torch.bool)
    expected[1, 3:] = True
    for activation in ("silu", "relu"):
        assert torch.equal(GroupNormAct(2, 6, activation=activation)(x).isnan(), expected)


@layouts
def test_a_constant_group_gives_the_bias(backend, layout):
    layer = randomised(GroupNormAct(2, 4, activation="identity"))
    out = layer(in_layout(torch.full((2, 4, 3, 3), 7.1), layout))
    assert_close(out, layer.bias.view(4, 1, 1).expand_as(out), 1e-4)


def test_silu_over_the_whole_range_of_float32(native):
    y = torch.cat([torch.linspace(-80, 100, 5001), torch.tensor([-1e30, -200, 1e30])]).view(
        1, 1, -1
    )
    layer = GroupNormAct(1, 1)
    nn.init.zeros_(layer.weight)
    residual = y.clone().requires_grad_()
    out = layer(torch.randn_like(y), residual)
    out.sum().backward()
    truth = F.silu(wide := exact(y).requires_grad_())
    truth.sum().backward()
    torch.testing.assert_close(exact(out), truth.detach(), rtol=4e-7, atol=1e-37)
    torch.testing.assert_close(exact(residual.grad), wide.grad, rtol=2e-6, atol=2e-7)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("affine", [False, True])
def test_autocast_keeps_the_inputs_dtype(best_or_gpu, dtype, affine):
    x = sample((2, 8, 5, 5), dtype, "interleaved")
    with torch.autocast(x.device.type, dtype):
        check_layer(randomised(GroupNormAct(2, 8, affine=affine)), x)


@layouts
def test_operands_in_other_layouts(backend, layout):
    other = LAYOUTS[layout == "planar"]
    layer, x = randomised(GroupNormAct(2, 6)), sample((2, 6, 5, 4), layout=layout)
    check_layer(layer, x, sample(x.shape, layout=other), grad=lambda g: in_layout(g, other))
    check_layer(layer, x, x[:1].expand_as(x), grad=lambda g: g.new_ones(()).expand_as(g))
    for view in (x[:, :, 1:, :3], x.transpose(2, 3), x[:1].expand_as(x)):
        check_layer(layer, view)
    unaligned = torch.empty(x.numel() + 1)[1:].as_strided(x.shape, x.stride()).copy_(x)
    check_layer(layer, unaligned)


@layouts
@pytest.mark.parametrize("wanted", ["x", "residual", "weight", "bias"])
def test_one_gradient_alone(backend, wanted, layout):
    layer, shape = randomised(GroupNormAct(2, 4)), (2, 4, 3, 5)
    x, residual = (sample(shape, layout=layout).requires_grad_() for _ in range(2))
    tensors = {"x": x, "residual": residual, **dict(layer.named_parameters())}
    [truth] = torch.autograd.grad(layer(x, residual).sum(), tensors[wanted])
    for name, tensor in tensors.items():
        tensor.requires_grad_(name == wanted)
    [alone] = torch.autograd.grad(layer(x, residual).sum(), tensors[wanted])
    assert torch.equal(alone, truth)


@pytest.mark.parametrize("shape", [(0, 4, 3, 3), (2, 4, 0, 3)])
def test_an_empty_input(backend, shape):
    layer, x = GroupNormAct(2, 4), torch.empty(shape, requires_grad=True)
    layer(x).sum().backward()
    assert x.grad.shape == shape
    assert layer.weight.grad.tolist() == layer.bias.grad.tolist() == [0] * 4


@layouts
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("statistics", ["sample", "batch", "constant"])
def test_the_ops_prelu(backend, statistics, dtype, layout):
    x, residual, grad = (sample((3, 6, 5, 7), dtype, layout) for _ in range(3))
    parameters = [torch.linspace(-1, 1.5, 6, dtype=torch.float64) + k / 7 for k in range(3)]
    exacts = [exact(tensor).requires_grad_() for tensor in (x, residual, *parameters)]
    kernels, activation = groups.group_kernels_for(x), (CODES["leaky_relu"], 0.5)
    out, *tables = kernels.forward(x, residual, *parameters, 2, 0.1, *activation, True)
    y = F.group_norm(exacts[0].contiguous(), 2, *exacts[2:4], 0.1)
    if statistics != "sample":
        var, mean = torch.var_mean(exact(x), (0, 2, 3), correction=0)
        tables[0] = torch.stack([mean, (var + 0.1).rsqrt()]).view(2, 1, 6).to(x.device)
        out = kernels.rebuild(x, residual, *tables, *activation)
        y = F.batch_norm(exacts[0], mean, var, *exacts[2:4], statistics == "batch", eps=0.1)
    truth = F.prelu(y + exacts[1], exacts[4])
    settings = statistics != "constant", [True] * 2, *[torch.float64] * 3
    found = kernels.backward(grad, x, residual, *tables, None, *activation, *settings)
    assert_close(out, truth, TOLERANCES[dtype][0])
    for value, expected in zip(found, torch.autograd.grad(truth, exacts, exact(grad)), strict=True):
        assert_close(value, expected, TOLERANCES[dtype][1])
