"""Half precision, large means, and batches that are not finite."""

import pytest
import torch
from torch import nn

from abnkit import ABN
from tests.oracle import (
    ACTIVATIONS,
    DTYPES,
    HALVES,
    LAYOUTS,
    OverwritingABN,
    assert_close,
    check_layer,
    randomise,
    sample,
)

pytestmark = [
    pytest.mark.usefixtures("backend"),
    pytest.mark.parametrize("kind", [ABN, OverwritingABN]),
]


@pytest.mark.parametrize("dtype", HALVES)
def test_half_module_trains_then_evaluates(kind, dtype):
    layer = randomise(kind(6)).to(dtype)
    check_layer(layer, sample((4, 6, 9, 9), dtype))
    check_layer(layer.eval(), sample((4, 6, 9, 9), dtype))
    assert layer.weight.grad.dtype == dtype
    assert layer.running_mean.dtype == layer.running_var.dtype == torch.float32


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("affine", [True, False])
def test_autocast(kind, dtype, affine):
    layer = randomise(kind(6, affine=affine))
    with torch.autocast(layer.running_mean.device.type, dtype):
        x = nn.Linear(3, 6)(torch.randn(200, 3)).detach()
        assert x.dtype == dtype
        check_layer(layer, x)
        # A skip connection that autocast left in float32.
        check_layer(layer, x, sample(x.shape, dtype).float())
        check_layer(layer, x.float())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_half_a_million_fp16_values(kind, layout):
    x = sample((8, 2, 257, 257), torch.float16, layout, mean=3)
    assert x[:, 0].sum().isinf()
    check_layer(kind(2).half(), x)


def test_variance_beyond_fp16(kind):
    layer = kind(3).half()
    check_layer(layer, sample((8, 3, 20, 20), torch.float16, std=1000))
    assert layer.running_var.min() > torch.finfo(torch.float16).max


@pytest.mark.parametrize("shape", [(16, 3, 65, 65), (50_000, 5), (600, 4, 3)])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_large_mean(kind, shape, layout):
    check_layer(randomise(kind(shape[1], momentum=1)), sample(shape, layout=layout, mean=1e4))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_outliers_where_the_mean_is_sampled(kind, layout):
    x = sample((16, 2, 180, 180), layout=layout)
    for k in range(8):  # the places that the CPU kernels guess the mean from
        row, place = 16 * (2 * k + 1) // 16, 32400 * (6 * k % 17 + 1) // 18
        x[row, :, place // 180, place % 180] = 3e3
        x[row, :, 0, 0] = 3e3
    check_layer(kind(2, momentum=1), x)


def test_constant_channel(kind):
    x = sample((4, 3, 50))
    x[:, 1] = 7.3
    layer = randomise(kind(3, momentum=1))
    check_layer(layer, x)
    assert layer.running_var[1] == 0


@pytest.mark.parametrize("poison", [torch.inf, -torch.inf, torch.nan])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_non_finite_batch_is_skipped(kind, poison, dtype, layout):
    layer, healthy = kind(4, dtype=dtype), nn.BatchNorm2d(4, dtype=torch.float64)
    x = sample((3, 4, 5, 5), dtype, layout, mean=2)
    healthy(x.double())
    x[1, 1:3, 4, 4] = poison
    out = layer(x.requires_grad_().clone())
    out.sum().backward()

    bad, good = [1, 2], [0, 3]
    assert not out[:, bad].isfinite().any()
    assert not layer.weight.grad[bad].isfinite().any()
    assert out[:, good].isfinite().all()
    assert x.grad[:, good].isfinite().all()
    assert layer.running_mean[bad].tolist() == [0, 0]
    assert layer.running_var[bad].tolist() == [1, 1]
    assert_close(layer.running_var[good], healthy.running_var[good], 1e-6)
    assert layer.skipped_batches == 1
    check_layer(layer, sample((3, 4, 5, 5), dtype, layout))
    assert layer.skipped_batches == 1


@pytest.mark.filterwarnings("ignore:.*has no inverse")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_no_activation_hides_a_nan(kind, activation):
    x = sample((3, 2, 20))
    x[0, 0, 0] = torch.inf
    assert kind(2, activation=activation)(x)[:, 0].isnan().all()


def test_variance_beyond_float32_is_not_silent(kind):
    layer = kind(1)
    assert layer(sample((50, 1), std=1e25)).isnan().all()
    assert layer.skipped_batches == 1


def test_cumulative_average_leaves_out_skipped_batches(kind):
    layer, stock = kind(2, momentum=None), nn.BatchNorm1d(2, momentum=None)
    layer(torch.full((4, 2), torch.nan))
    for mean in (1, 5):
        x = sample((30, 2), mean=mean)
        stock(x)
        layer(x)
    assert_close(layer.running_mean, stock.running_mean, 1e-6)
    assert_close(layer.running_var, stock.running_var, 1e-6)
