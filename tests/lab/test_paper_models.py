"""The networks of the In-Place ABN paper, and its authors' layer as a method."""

import copy
import functools
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from abnkit.lab.common.errors import InputError
from abnkit.lab.models import build_model
from abnkit.lab.models.building import MODELS
from abnkit.lab.models.deeplab import DeepLab
from abnkit.lab.models.preactivation import WiderBlock, densenet
from abnkit.lab.models.resnets import BasicBlock, Bottleneck, ResNet
from abnkit.lab.workload.methods import apply_method, wrapped_by


@functools.cache
def on_meta(name, **options):
    with torch.device("meta"):
        return build_model(name, **options)


def size_of(model):
    return sum(parameter.numel() for parameter in model.parameters())


def test_resnext101_loads_torchvisions_weights_and_computes_the_same():
    theirs = pytest.importorskip("torchvision").models.resnext101_64x4d().double()
    ours, x = build_model("resnext101").double(), torch.randn(2, 3, 33, 33).double()
    ours.load_state_dict(theirs.state_dict())
    torch.testing.assert_close(ours(x), theirs(x))


def test_the_sizes_are_those_of_torchvisions_models():
    assert size_of(on_meta("resnext101")) == 83_455_272  # resnext101_64x4d
    with torch.device("meta"):
        assert size_of(densenet((6, 12, 48, 32))) == 20_013_928  # densenet201


@pytest.mark.parametrize(
    ("name", "depth"),
    [("resnext101", 101), ("resnext152", 152), ("wider_resnet38", 38), ("densenet264", 265)],
)
def test_the_depth_is_that_of_the_name(name, depth):
    """Projections do not count. Nor, for its name, does one of DenseNet-264's layers."""
    model = on_meta(name)
    layers = [n for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
    assert sum("downsample" not in n and "projection" not in n for n in layers) == depth


@pytest.mark.parametrize("name", ["resnext101", "wider_resnet38", "densenet264"])
def test_it_scores_each_class(name):
    """It builds one block in each stage, which is much quicker."""
    with torch.device("meta"):
        model = MODELS[name].func(*MODELS[name].args[:-1], [1] * len(MODELS[name].args[-1]))
        assert model(torch.empty(2, 3, 64, 64)).shape == (2, 1000)


@pytest.mark.parametrize("backbone", ["resnet18", "resnext101", "wider_resnet38", "densenet264"])
def test_deeplab_scores_each_pixel_from_features_at_an_eighth(backbone):
    model, x = on_meta(f"deeplab_{backbone}", classes=5), torch.empty(2, 3, 64, 96, device="meta")
    sides = []
    with model.head.register_forward_pre_hook(lambda _, args: sides.append(args[0].shape[2:])):
        assert model.eval()(x).shape == (2, 5, 64, 96) and sides == [(8, 12)]
    assert b"abnkit.lab" not in pickle.dumps(model)


@pytest.mark.parametrize("block", [BasicBlock, Bottleneck])
def test_a_dilated_backbone_computes_the_strided_ones_features_and_those_between(block):
    build = functools.partial(ResNet, block, (2, 2, 2, 2), width=4)
    strided, dilated = build(), DeepLab(build).backbone
    dilated.load_state_dict({k: v for k, v in strided.state_dict().items() if k[:2] != "fc"})
    strided, x = nn.Sequential(*list(strided.children())[:-2]), torch.randn(1, 3, 64, 64).double()
    exact = strided.double().eval()(x)
    torch.testing.assert_close(dilated.double().eval()(x)[..., ::4, ::4], exact)


@pytest.mark.parametrize(
    ("name", "blocks"),
    [
        ("densenet264", "130 DenseLayer"),
        ("deeplab_wider_resnet38", "15 WiderBlock (backbone.layer1.0 to backbone.layer4.2), 2 Seq"),
        ("bn_act_conv", "the whole model"),
    ],
)
def test_checkpoints_go_around_the_blocks(name, blocks):
    assert blocks in wrapped_by("checkpoint", on_meta(name))


class StandIn(nn.BatchNorm2d):
    """Has the interface of the package's layer, and overwrites its input as that does."""

    def __init__(self, *arguments, activation, activation_param):
        super().__init__(*arguments)
        self.slope = activation_param

    def forward(self, x):
        out = F.leaky_relu(super().forward(x.clone()), self.slope)
        x.data.copy_(out)
        return out


def test_the_authors_layer_replaces_each_norm_and_its_activation(monkeypatch):
    monkeypatch.setitem(sys.modules, "inplace_abn", SimpleNamespace(InPlaceABN=StandIn))
    for stock, replaced in ((build_model("resnet8"), 4), (WiderBlock(3, (3, 3)), 2)):
        for name, module in list(stock.named_modules()):
            if isinstance(module, nn.ReLU):
                stock.set_submodule(name, nn.LeakyReLU(0.3, inplace=True))
        model = apply_method(copy.deepcopy(stock.double()), "inplace_abn")
        assert sum(isinstance(module, StandIn) for module in model.modules()) == replaced
        assert model.state_dict().keys() == stock.state_dict().keys()
        x = torch.randn(2, 3, 8, 8, dtype=torch.float64)
        torch.testing.assert_close(model(x.clone()), stock(x))
    with pytest.raises(InputError, match="leaky_relu"):
        apply_method(build_model("resnet8"), "inplace_abn")
    monkeypatch.setitem(sys.modules, "inplace_abn", None)
    with pytest.raises(InputError, match="not installed"):
        apply_method(stock, "inplace_abn")
