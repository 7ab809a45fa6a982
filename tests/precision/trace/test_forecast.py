import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.common.measure import relative_error
from abnkit.precision import Policy
from abnkit.reports.figures import png_bytes
from tests.precision.models import Apply, traced


def network():
    return nn.Sequential(
        *(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.Tanh(), nn.Linear(32, 32)),
        *(abnkit.InPlaceABN(32, inplace=True), nn.Linear(32, 4)),
    )


def by_name(report):
    return {(layer.module, layer.quantity): layer for layer in report.layers}


def forecast(model, x, loss=lambda out: out.square().mean()):
    with abnkit.trace_precision(model) as report:
        loss(model(x)).backward()
    return report


def test_largest_values_are_exact(backend):
    model, x = network(), torch.randn(256, 16)
    twin, outputs = copy.deepcopy(model), {}
    twin[4].inplace = False
    hidden = x
    for name, module in twin.named_children():
        hidden = outputs[name] = module(hidden)
        hidden.retain_grad()
    hidden.square().mean().backward()
    layers = by_name(forecast(model, x))
    for name, out in outputs.items():
        assert layers[name, "activation"].largest == out.abs().max()
    for name in "012345":
        assert layers[name, "gradient"].largest == outputs[name].grad.abs().max()
    for name in "01345":
        largest = max(p.grad.abs().max() for p in twin[int(name)].parameters())
        assert layers[name, "weight gradient"].largest == largest


@pytest.mark.parametrize("channels_last", [False, True])
def test_flushed_share_is_that_of_a_real_cast(channels_last):
    x = torch.randn(8, 16, 32, 32) * torch.logspace(-11, -4, 16)[:, None, None]
    x[:, :, ::2] = 0
    x = x.contiguous(memory_format=torch.channels_last) if channels_last else x
    (layer,) = traced(torch.clone, x).layers
    real = ((x.half() == 0) & (x != 0)).sum() / (x != 0).sum()
    assert layer.flushed() == pytest.approx(real.item(), abs=0.03)
    real_error = relative_error([x.half()], [x.double()])
    assert layer.underflow_error() == pytest.approx(real_error, rel=0.3)


@pytest.mark.parametrize(
    ("size", "verdict"),
    [(65519, "fits"), (65520, "overflows"), (1e-4, "fits"), (1e-7, "underflows")],
)
def test_verdict_agrees_with_a_real_cast(size, verdict):
    x = torch.full((4,), float(size))
    assert traced(torch.clone, x).layers[0].verdict() == verdict
    assert (relative_error([x.half()], [x]) < 0.01) == (verdict == "fits")


def test_predicts_the_module_that_then_overflows():
    model, x = network(), torch.randn(64, 16)
    model[3].weight.data *= 2e5
    report = forecast(model, x)
    assert report.first is None and "first overflow in the activation of 3" in str(report)
    assert report.shown_rows()[0]["module"] == "3"
    real = forecast(Policy("O2").prepare(model), x)
    assert real.first.module == "3" and real.safe_loss_scales is None


@pytest.mark.parametrize("weight", [1e-6, 1, 1e4])
@pytest.mark.parametrize("reduce", [lambda out: out.square().mean(), lambda out: out[:, 0].sum()])
def test_safe_scales_hold_in_float16_and_are_tight(weight, reduce):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 4))
    x = torch.randn(64, 16)
    low, high = forecast(model, x, lambda out: reduce(out) * weight).safe_loss_scales

    def error(scale):
        twin = Policy("O2").prepare(copy.deepcopy(model))
        twin.zero_grad()
        (reduce(twin(x)) * weight * scale).backward()
        grads = [p.grad.float() / scale for p in twin.parameters()]
        return relative_error(grads, [p.grad for p in model.parameters()])

    assert error(low) < 0.01 and error(high) < 0.01
    assert not math.isfinite(error(high * 2))
    assert error(low / 64) > 0.01


def test_the_gradient_that_enters_the_model_counts():
    x = torch.ones(2, requires_grad=True)
    report = traced(lambda: x * 1e-3, backward=True)
    assert report.safe_loss_scales[1] == 2**15


def test_factors_in_a_derivative_are_not_gradients():
    x = torch.full((2,), 100.0, requires_grad=True)
    assert traced(lambda: x**2 * 1e-6, backward=True).safe_loss_scales[1] == 2**15


def test_a_scaler_or_a_checkpoint_changes_no_forecast():
    model, x = network(), torch.randn(64, 16)
    plain = forecast(copy.deepcopy(model), x)
    scaled = forecast(
        copy.deepcopy(model), x, lambda out: torch.amp.GradScaler("cpu").scale(out.square().mean())
    )
    assert scaled.rows() == plain.rows()
    with abnkit.trace_precision(model) as report:
        checkpoint(model, x, use_reentrant=False).square().mean().backward()
    assert report.safe_loss_scales == plain.safe_loss_scales


def test_no_scale_is_safe():
    model = nn.Sequential(nn.Linear(2, 2), Apply(lambda x: x * 1e-14), nn.Linear(2, 2))
    report = forecast(model, torch.randn(8, 2))
    assert report.safe_loss_scales is None and "No loss scale is safe" in str(report)


@pytest.mark.parametrize(
    ("fill", "overflows"), [(-math.inf, False), (torch.finfo().min, False), (-1e9, True)]
)
def test_only_a_mask_that_ignores_the_dtype_is_predicted_to_overflow(fill, overflows):
    report = traced(lambda x: x.masked_fill(x > 0, fill).softmax(0), torch.randn(64))
    assert report.layers[0].overflows() == overflows


def rms_norm(upcast):
    def norm(x):
        wide = x.float() if upcast else x
        return (wide * wide.pow(2).mean(-1, keepdim=True).rsqrt()).to(x.dtype)

    return norm


@pytest.mark.parametrize(
    ("function", "overflows"),
    [(rms_norm(True), False), (rms_norm(False), True), (lambda x: x * (x**3).tanh(), False)],
)
def test_an_overflow_is_predicted_only_where_float16_goes_wrong(function, overflows):
    model, x = nn.Sequential(nn.Linear(16, 16), Apply(function)), 300 * torch.randn(8, 16)
    assert any(layer.overflows() for layer in forecast(model, x).layers) == overflows
    exact = copy.deepcopy(model).double()(x.double())
    assert (relative_error([model.half()(x.half())], [exact]) > 0.01) == overflows


def test_plot_and_html_keep_names_as_text():
    model = nn.Sequential()
    model.add_module("<b>$\\x$", nn.Linear(2, 2))
    report = forecast(model, torch.full((1, 2), 1e6))
    figure = report.plot()
    assert png_bytes(figure).startswith(b"\x89PNG") and len(figure.axes) == 2
    assert 65504 in [line.get_ydata()[0] for line in figure.axes[0].lines]
    assert "<b>" not in report._repr_html_() and "&lt;b&gt;" in report._repr_html_()


def test_a_block_that_never_calls_the_model():
    with abnkit.trace_precision(nn.Linear(2, 2)) as report:
        F.relu(torch.ones(2))
    assert "No op of the model" in str(report) and png_bytes(report.plot())


def test_a_large_gradient_does_not_hide_a_small_one_of_the_same_module():
    def bottleneck(x):
        small = x * 1e3
        return small * 1e-5

    x = torch.randn(64, requires_grad=True)
    low, _ = traced(bottleneck, x, backward=True).safe_loss_scales
    y = x.detach().half().requires_grad_()
    (bottleneck(y).float().sum() * low).backward()
    assert relative_error([y.grad.float() / low], [x.grad]) < 0.02


def test_rounding_noise_does_not_raise_the_least_scale():
    def shifted_softmax(x):
        shifted = x - x.amax(1, keepdim=True)  # the true gradient of the maximum is 0
        return shifted.softmax(1)[:, 0]

    x = torch.randn(64, 8, requires_grad=True)
    assert traced(shifted_softmax, x, backward=True).safe_loss_scales[0] < 1
