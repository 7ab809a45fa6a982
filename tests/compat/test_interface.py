"""What code written for inplace_abn, or for an older copy of it, relies on."""

import copy
import importlib.util
import sys
import types
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

import abnkit
from abnkit import compat
from abnkit.compat.functions import inplace_abn, inplace_abn_sync
from tests.oracle import Oracle, assert_close, check_layer, randomise, sample
from tests.sync.joined import check_joined
from tests.sync.ranks import Ranks

KINDS = [compat.ABN, compat.InPlaceABN, compat.InPlaceABNSync]
every = pytest.mark.parametrize("kind", KINDS)
SHAPE = (4, 6, 5, 5)


def test_install(installed):
    compat.install()
    import inplace_abn.abn as layers
    from inplace_abn import ABN, InPlaceABN, InPlaceABNSync, active_group, functions
    from inplace_abn.functions import inplace_abn_sync as imported
    from inplace_abn.group import set_active_group

    assert [ABN, InPlaceABN, InPlaceABNSync] == KINDS and layers.ABN is ABN
    assert functions.inplace_abn is inplace_abn and imported is inplace_abn_sync
    assert (active_group, set_active_group) == (abnkit.active_group, abnkit.set_active_group)
    assert importlib.util.find_spec("inplace_abn") is not None


def test_install_after_the_real_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "inplace_abn", types.ModuleType("inplace_abn"))
    with pytest.raises(RuntimeError, match="before those imports"):
        compat.install()
    assert "inplace_abn.functions" not in sys.modules


@every
@pytest.mark.parametrize("activation", ["leaky_relu", "elu", "identity"])
@pytest.mark.parametrize("training", [True, False])
def test_only_in_place_layers_take_the_absolute_value(best, kind, activation, training):
    layer = randomise(kind(6, eps=0.01, activation=activation)).train(training)
    assert isinstance(layer, compat.ABN) and isinstance(layer, abnkit.ABN)
    assert layer.scale == ("signed" if kind is compat.ABN else "abs")
    assert layer.activation_param == 0.01  # ELU's alpha too
    check_layer(layer, sample(SHAPE))


@every
def test_only_in_place_layers_overwrite(best, kind):
    x = sample(SHAPE)
    assert (kind(6)(x).data_ptr() == x.data_ptr()) == (kind is not compat.ABN)
    assert isinstance(kind(6), compat.InPlaceABN) == (kind is compat.InPlaceABN)


def settings(layer):
    names = ("eps", "momentum", "affine", "track_running_stats", "activation", "activation_param")
    return [getattr(layer, name) for name in names]


@every
def test_arguments(kind):
    values = [1e-3, 0.2, False, False, "elu", 0.5]
    assert settings(kind(6, *values)) == values
    older = [1e-3, 0.2, False, True, "leaky_relu", 0.3]
    assert settings(kind(6, 1e-3, 0.2, False, "leaky_relu", 0.3)) == older
    assert settings(kind(6, 1e-3, 0.2, False, "leaky_relu", slope=0.3)) == older
    assert settings(kind(num_features=6, eps=1e-3, momentum=0.2, affine=False, slope=0.3)) == older
    assert kind(6, activation="elu", slope=0.01).activation_param == 1
    with pytest.raises(TypeError, match="activation_param or slope"):
        kind(6, activation_param=0.2, slope=0.3)
    with pytest.raises(ValueError, match="unknown activation 'tanh'"):
        kind(6, activation="tanh")


@every
def test_settings_changed_after_construction(best, kind):
    layer, x = randomise(kind(6)), sample(SHAPE)
    layer.slope = 0.2
    assert layer.activation_param == layer.slope == 0.2
    check_layer(layer, x)
    layer.activation, layer.activation_param = "elu", 1.0
    check_layer(layer, x)
    layer.activation = "identity"
    oracle = Oracle(layer, x)
    layer.activation = "none"
    assert_close(layer(x), oracle.out, 1e-5)
    assert kind(6, activation="none").activation == "none"


@every
@pytest.mark.parametrize("slope", [0.0, 1e-3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_small_slopes(best, kind, slope, dtype):
    with warnings.catch_warnings(record=True, action="always") as caught:
        check_layer(randomise(kind(6, activation_param=slope)), sample(SHAPE, dtype))
    assert len(caught) == (slope == 0 and kind is not compat.ABN)


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_weights_that_start_at_zero_get_their_gradient(best, kind, dtype):
    layer, x = randomise(kind(6, activation="identity")), sample(SHAPE, dtype)
    layer.weight.data.zero_()
    signed = abnkit.ABN(6, activation="identity")
    signed.weight.data.fill_(layer.eps)
    oracle, grad = Oracle(signed, x), sample(SHAPE, dtype)
    layer(x).backward(grad)
    assert_close(layer.weight.grad, oracle.gradients(grad)["weight"], 1e-4)


def positional(function, layer, *group):
    state = (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    options = (layer.momentum, layer.eps, layer.activation, layer.activation_param)
    return lambda x, residual: function(x.clone(), *state, layer.training, *options, *group)


@pytest.mark.parametrize("function", [inplace_abn, inplace_abn_sync])
@pytest.mark.parametrize("training", [True, False])
def test_functions(best, function, training):
    layer = randomise(compat.InPlaceABN(6, 0.01, 0.3, activation="elu", activation_param=0.7))
    check_layer(layer.train(training), sample(SHAPE), call=positional(function, layer))


def test_function_with_16_bit_running_statistics(best):
    layer, x = randomise(compat.InPlaceABN(6)).half().eval(), sample(SHAPE, torch.float16)
    layer.running_mean, layer.running_var = layer.running_mean.half(), layer.running_var.half()
    check_layer(layer, x, call=positional(inplace_abn, layer))
    with pytest.raises(TypeError, match="Keep it in float32"):
        positional(inplace_abn, layer.train())(x, None)


def across_ranks():
    pair, _ = dist.new_subgroups(2)
    torch.manual_seed(dist.get_rank() // 2)
    for layer in (
        compat.InPlaceABNSync(6, 1e-5, 0.1, True, True, "leaky_relu", 0.01, pair),
        compat.InPlaceABNSync(6, 1e-5, 0.1, True, "leaky_relu", 0.01, pair),
        copy.deepcopy(compat.InPlaceABNSync(6, group=pair)),
    ):
        check_joined(randomise(layer), sample(SHAPE), (1, 3), group=pair)
    call = positional(inplace_abn_sync, layer, pair)
    check_joined(layer, sample(SHAPE), (4, 0), call=call, group=pair)

    torch.manual_seed(0)
    call = positional(inplace_abn_sync, randomise(layer))
    check_joined(layer, sample(SHAPE), (1, 1, 1, 1), call=call)


def test_sync_across_ranks():
    with Ranks(4) as ranks:
        ranks.run(across_ranks)


def test_names_of_the_functions_module(best):
    from abnkit.compat import abn, functions

    assert abnkit.compat.__version__ == "1.1.0" and abn.inplace_abn is functions.inplace_abn
    x, weight, bias = (
        torch.randn(6, 3).double(),
        torch.tensor([0.5, -2, 1]).double(),
        torch.ones(3).double(),
    )
    expected = F.batch_norm(x, None, None, weight.abs() + 1e-5, bias, training=True)
    for function, extra in (
        (functions.InPlaceABN, ()),
        (functions.InPlaceABN, (None, 1)),
        (functions.InPlaceABN, (None, 2)),
        (functions.InPlaceABNSync, (True,)),
    ):
        settings = True, 0.1, 1e-5, functions.ACT_LEAKY_RELU, 0.2
        got = function.apply(x.clone(), weight, bias, None, None, *settings, *extra)
        torch.testing.assert_close(got, F.leaky_relu(expected, 0.2))
