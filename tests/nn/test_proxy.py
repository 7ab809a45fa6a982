"""Tools that look for `_BatchNorm` treat the layers as they treat BatchNorm."""

import copy
import pickle
import weakref
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch
from torch import fx, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.optim.swa_utils import update_bn

import abnkit
from tests.oracle import randomise

KINDS = [abnkit.ABN, abnkit.InPlaceABN, abnkit.InPlaceABNSync, abnkit.compat.ABN]


def twins(kind=abnkit.InPlaceABN):
    stock = nn.Sequential(nn.Conv2d(3, 4, 1), randomise(nn.BatchNorm2d(4)), nn.LeakyReLU())
    ours = nn.Sequential(nn.Conv2d(3, 4, 1), kind(4), nn.Identity())
    ours[1].scale = "signed"
    ours.load_state_dict(stock.state_dict())
    return ours.double(), stock.double()


def images():
    return torch.randn(6, 3, 4, 4, dtype=torch.float64) + 5


def norms(model):
    return [module for module in model.modules() if isinstance(module, _BatchNorm)]


def assert_same_step(*models):
    x, results = images(), []
    for model in models:
        (out := model(x)).sin().sum().backward()
        gradients = {name: weight.grad for name, weight in model.named_parameters()}
        results.append([out, gradients, model.state_dict()])
    torch.testing.assert_close(*results, rtol=1e-9, atol=1e-9)


def each_norm(change):
    return lambda model: [*map(change, norms(model))]


def freeze_parameters(norm):
    for parameter in norm.parameters():
        parameter.requires_grad = False


TOOLS = {
    "update_bn": lambda model: update_bn([images() for _ in range(3)], model),
    "eval": each_norm(lambda norm: norm.eval()),
    "training": each_norm(lambda norm: setattr(norm, "training", False)),
    "apply": lambda model: model.apply(lambda m: isinstance(m, _BatchNorm) and m.eval()),
    "parameters": each_norm(freeze_parameters),
    "requires_grad_": each_norm(lambda norm: norm.requires_grad_(False)),
    "weight": each_norm(lambda norm: nn.init.constant_(norm.weight, 0.3)),
    "momentum": each_norm(lambda norm: setattr(norm, "momentum", 0.7)),
    "reset_parameters": each_norm(lambda norm: norm.reset_parameters()),
    "no statistics": torch.func.replace_all_batch_norm_modules_,
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("tool", TOOLS)
def test_tool_has_the_same_effect(best, kind, tool):
    models = twins(kind)
    for model in models:
        torch.manual_seed(1)
        TOOLS[tool](model)
    assert_same_step(*models)
    assert_same_step(*(model.train() for model in models))


@pytest.mark.parametrize("kind", KINDS)
def test_convert_sync_batchnorm_keeps_the_layer(best, kind):
    ours, stock = twins(kind)
    layer = ours[1]
    assert nn.SyncBatchNorm.convert_sync_batchnorm(ours)[1] is layer and type(layer) is kind
    assert not any(isinstance(module, nn.SyncBatchNorm) for module in ours.modules())
    assert_same_step(pickle.loads(pickle.dumps(ours)), stock)


def test_a_walk_over_modules_meets_each_parameter_once():
    def found(model):
        owners = [(m, p) for m in model.modules() for p in m.parameters(recurse=False)]
        assert [id(p) for _, p in owners] == [*map(id, model.parameters())]
        named = [
            f"{path}.{name}"
            for path, module in model.named_modules()
            for name, _ in module.named_parameters(recurse=False)
        ]
        return [isinstance(m, _BatchNorm) for m, _ in owners], named

    ours, stock = twins()
    assert found(ours) == found(stock)


@pytest.mark.parametrize(
    "duplicate", [copy.copy, copy.deepcopy, lambda layer: pickle.loads(pickle.dumps(layer))]
)
def test_a_copy_has_its_own_proxy(duplicate):
    layer = abnkit.ABN(4)
    twin = duplicate(layer)
    norms(twin)[0].eval()
    norms(layer)[0].momentum = 0.5
    assert (layer.training, twin.training, layer.momentum, twin.momentum) == (True, False, 0.5, 0.1)


class FreezesInForward(nn.Sequential):
    def forward(self, x):
        TOOLS["eval"](self)
        return super().forward(x)


def test_a_replica_has_its_own_proxy(best):
    ours, stock = (FreezesInForward(*model) for model in twins())
    x = images()
    torch.testing.assert_close(abnkit.DataParallel(ours, ["cpu"] * 2)(x), stock(x))
    replica = ours[1]._replicate_for_data_parallel()
    replica.norm_proxy = ours[1].norm_proxy._replicate_for_data_parallel()  # as `replicate` does
    assert replica.norm_proxy.layer is replica and ours[1].training


def test_a_layer_prints_on_one_line_and_is_freed_at_once():
    layer = abnkit.ABN(4)
    assert "\n" not in repr(layer)
    with pytest.raises(RuntimeError, match="Call the layer"):
        norms(layer)[0](torch.ones(2, 4))
    found = weakref.ref(layer.weight)
    del layer
    assert found() is None


def test_fx_with_the_layer_as_a_leaf(best):
    class Tracer(fx.Tracer):
        def is_leaf_module(self, module, name):
            return isinstance(module, abnkit.ABN) or super().is_leaf_module(module, name)

    models = [copy.deepcopy(fx.GraphModule(model, Tracer().trace(model))) for model in twins()]
    for model in models:
        torch.manual_seed(1)
        TOOLS["update_bn"](model)
    assert_same_step(*models)


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")


@needs("lightning")
@pytest.mark.parametrize("train_bn", [True, False])
def test_lightnings_finetuning(best, train_bn):
    finetuning = import_module("lightning.pytorch.callbacks").BaseFinetuning
    models, counts = twins(), []
    for model in models:
        finetuning.freeze(model, train_bn)
        model[0].requires_grad_(True)
        counts.append([len([*finetuning.filter_params(model, bn)]) for bn in (True, False)])
    assert counts[0] == counts[1]
    assert_same_step(*models)


@needs("torchvision")
def test_torchvisions_weight_decay_groups():
    split = import_module("torchvision.ops._utils").split_normalization_params
    model = twins()[0]
    found = [[*map(id, group)] for group in split(model)]
    assert found == [[*map(id, model[index].parameters())] for index in (1, 0)]


@needs("timm")
def test_timms_conversion_keeps_the_activation(best):
    ours, stock = twins()
    import_module("timm.layers").convert_sync_batchnorm(ours)
    assert ours[1]._sync() is not None
    assert_same_step(ours, stock)
