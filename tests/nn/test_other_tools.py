"""The layers and converted norms survive what loaders, pruners and wrappers do to BatchNorm."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from tests.oracle import randomise

KINDS = {
    "ABN": lambda **options: abnkit.ABN(4, activation="identity", scale="signed", **options),
    "InPlaceABNSync": lambda **options: abnkit.InPlaceABNSync(
        4, activation="identity", scale="signed", **options
    ),
    "converted": lambda **options: abnkit.convert(nn.BatchNorm2d(4, **options)),
}


@pytest.fixture(params=KINDS)
def make(request, best):
    return KINDS[request.param]


def twins(make, **options):
    stock, layer = randomise(nn.BatchNorm2d(4, **options)).double(), make(**options).double()
    layer.load_state_dict(stock.state_dict())
    return stock, layer


def assert_same(stock, layer, run=lambda layer, x: layer(x), channels=4):
    for training in (True, True, False):
        x = torch.randn(5, channels, 3, 3, dtype=torch.float64, requires_grad=True)
        results = []
        for each in (stock, layer):
            out = run(each.train(training), x)
            gradients = torch.autograd.grad(out.sin().sum(), [x, *each.parameters()])
            results.append([out, gradients, dict(each.named_buffers())])
        torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def test_loaded_key_by_key_onto_the_meta_device(make):
    stock = twins(make)[0]
    with torch.device("meta"):
        layer = make()
    for key, value in copy.deepcopy(stock.state_dict()).items():
        setattr(layer, key, nn.Parameter(value) if key in ("weight", "bias") else value)
    assert_same(stock, layer)
    layer.train()(torch.full((2, 4, 1, 1), torch.nan, dtype=torch.float64))
    assert layer.skipped_batches == 1


def test_loading_keeps_the_buffers_also_under_inference_mode(make):
    stock, layer = twins(make)
    layer(torch.full((2, 4, 1, 1), torch.nan, dtype=torch.float64))
    before = [*layer.buffers(), layer._skipped]
    with torch.inference_mode():
        layer.load_state_dict(stock.state_dict())
    assert all(a is b for a, b in zip(before, [*layer.buffers(), layer._skipped], strict=True))
    assert layer.skipped_batches == 0
    for each in (stock, layer):
        each.reset_running_stats()
    assert_same(stock, layer)


@pytest.mark.parametrize("through_data", [False, True])
def test_pruned(make, through_data):
    models = twins(make)
    for each in models:
        for key in ("weight", "bias", "running_mean", "running_var"):
            kept = getattr(each, key).data[[0, 2, 3]]
            if through_data:
                getattr(each, key).data = kept
            else:
                setattr(each, key, nn.Parameter(kept) if key in ("weight", "bias") else kept)
    assert_same(*models, channels=3)


@pytest.mark.parametrize("deleted", [False, True])
def test_statistics_dropped(make, deleted):
    stock, layer = twins(make)
    stock.running_mean = stock.running_var = layer.running_mean = layer.running_var = None
    if deleted:
        del layer.running_mean, layer.running_var
    layer = copy.deepcopy(layer).float().double()
    if isinstance(layer, abnkit.ABN):  # a BatchNorm, converted or not, refuses this
        layer.reset_parameters()
    layer.load_state_dict(stock.state_dict())
    stock.num_batches_tracked = layer.num_batches_tracked = None
    assert_same(stock, layer)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_buffers_cast_behind_its_back(make, dtype):
    layer, x = make(), 1000 * torch.randn(9, 4, 3, 3)
    buffers = layer.running_mean, layer.running_var
    for buffer in buffers:
        buffer.data = buffer.to(dtype)
    torch.testing.assert_close(layer.eval()(x), x / (1 + layer.eps) ** 0.5)
    layer.train()(x)
    assert layer.running_var is buffers[1]
    torch.testing.assert_close(layer.running_var, 0.9 + 0.1 * x.var((0, 2, 3)))


def _untracked(layer, x):
    layer.track_running_stats = False
    out = layer(x)
    layer.track_running_stats = True
    return out


def test_tracking_switched_between_calls(make):
    assert_same(*twins(make, momentum=None), lambda layer, x: layer(_untracked(layer, x) * x))


@pytest.mark.parametrize("tracks_first", [False, True])
def test_checkpoint_that_tracks_only_one_pass(make, tracks_first):
    stock, layer = twins(make)
    for each in (stock, layer):

        def segment(x, each=each):
            return each(x) if torch.is_grad_enabled() != tracks_first else _untracked(each, x)

        torch.manual_seed(0)
        for _ in range(2):
            x = torch.randn(5, 4, 3, 3, dtype=torch.float64, requires_grad=True)
            checkpoint(segment, x, use_reentrant=True).sum().backward()
    assert layer.num_batches_tracked == 2
    torch.testing.assert_close(layer.state_dict(), stock.state_dict(), rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("kind", ["ABN", "InPlaceABN", "ABNSync", "InPlaceABNSync", "converted"])
def test_without_a_bias(best, kind):
    stock = randomise(nn.BatchNorm2d(4)).double()
    stock.bias = None  # what bias=False does, where torch has it
    if kind == "converted":
        layer = abnkit.convert(copy.deepcopy(stock))
    else:
        layer = getattr(abnkit, kind)(4, activation="identity", scale="signed", bias=False).double()
        assert "bias=False" in repr(layer)
    layer.load_state_dict(stock.state_dict())
    assert_same(stock, layer, lambda layer, x: layer(x.clone()))
    assert_same(stock, abnkit.revert(layer))
