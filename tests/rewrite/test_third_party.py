"""Models that others wrote. These run in `make test-full`."""

import copy
import importlib.util

import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.workload.methods import apply_method
from tests.processes import ROOT
from tests.rewrite.same import images, scrambled, step

for _package in ("torchvision", "timm", "transformers", "diffusers", "monai"):
    pytest.importorskip(_package)

_spec = importlib.util.spec_from_file_location("zoo", ROOT / "experiments/converted_models.py")
_spec.loader.exec_module(zoo := importlib.util.module_from_spec(_spec))

# The most bytes held, as a share of stock's, and the norms that fold has to leave.
EXPECTED = {
    "torchvision resnet50": (0.57, 0),
    "torchvision resnext50_32x4d": (0.57, 0),
    "torchvision densenet121": (0.57, 120),
    "torchvision mobilenet_v2": (0.4, 0),
    "torchvision efficientnet_b0": (0.6, 0),
    "torchvision deeplabv3_resnet50": (0.57, 0),
    "timm resnet50": (0.57, 0),
    "timm regnetx_032 (BatchNormAct2d)": (0.57, 0),
    "transformers ResNet-50": (0.57, 0),
}
# Settings that make each model narrow, a small input, and the most that it peaks at in full size.
SMALL_BATCH = {
    "diffusers UNet2DModel": ({"block_out_channels": (32,) * 6}, (2, 3, 32, 32), 0.5),
    "diffusers AutoencoderKL": ({"block_out_channels": (32, 32, 64, 64)}, (2, 3, 16, 16), 0.45),
    "MONAI BasicUNet": ({"features": (4,) * 6}, (1, 1, 32, 16, 16), 0.76),
    "MONAI DynUNet": ({"filters": (4, 4, 8, 8, 8)}, (2, 1, 32, 16, 16), 0.65),
    "MONAI SegResNet": ({}, (1, 1, 16, 16, 16), 0.65),
    "MONAI UNet (PReLU)": ({}, (2, 1, 16, 16, 16), 0.65),
}


def assert_same_step(stock, converted, x):
    """Relative to each group's norm: a gradient that should be 0 is only rounding."""
    for training in (True, False):
        got, expected = (step(model.train(training), x) for model in (converted, stock))
        for part in ("outputs", "input gradient", "gradients", "buffers"):
            a, b = (_as_vector(result[part]) for result in (got, expected))
            assert (a - b).norm() <= 1e-9 * b.norm(), part


def _as_vector(tree):
    leaves = [leaf.flatten() for leaf in torch.utils._pytree.tree_leaves(tree) if leaf is not None]
    return torch.cat([torch.zeros(1), *leaves])


@pytest.mark.parametrize("name", zoo.MODELS)
def test_same_function(name):
    stock, x = scrambled(zoo.MODELS[name]()), images(3, 3, 64, 48)
    converted = abnkit.convert(copy.deepcopy(stock))
    assert_same_step(stock, converted, x)

    folded = abnkit.fold(converted)
    got, exact = (_as_vector(step(m, x, backward=False)["outputs"]) for m in (folded, stock))
    assert (got - exact).norm() <= 1e-9 * exact.norm()
    assert sum(isinstance(m, nn.BatchNorm2d) for m in folded.modules()) == EXPECTED[name][1]


@pytest.mark.parametrize("name", zoo.MODELS)
def test_saving(name):
    assert zoo.measure(name, batch=32, resolution=224)["held"] <= EXPECTED[name][0]


@pytest.mark.parametrize("name", SMALL_BATCH)
def test_group_and_instance_norms(name):
    settings, shape, most = SMALL_BATCH[name]
    stock = scrambled(zoo.SMALL_BATCH_MODELS[name][0](**settings))
    converted = abnkit.convert(copy.deepcopy(stock))
    assert_same_step(stock, converted, images(*shape))
    row = zoo.measure_small_batch(name)
    assert row["peak"] <= most and row["fused"] >= 0.65 * row["norms"]


def test_checkpointed_hrnet_peaks_no_higher():
    import timm

    with torch.device("meta"):
        stock, x = timm.create_model("hrnet_w18"), torch.empty(4, 3, 512, 512)
    models = abnkit.convert(copy.deepcopy(stock)), stock
    ours, theirs = (abnkit.profile_memory(apply_method(m, "checkpoint"), x) for m in models)
    assert ours.peak_bytes <= theirs.peak_bytes


def test_feature_extractor():
    from torchvision.models import feature_extraction, resnet18

    stock = feature_extraction.create_feature_extractor(scrambled(resnet18()), ["layer2"])
    assert_same_step(stock, abnkit.convert(copy.deepcopy(stock)), images(2, 3, 32, 32))


def test_pretrained_weights():
    import timm

    from abnkit.lab.data.photos import crop_batch, sample_photos

    stock = timm.create_model("hf_hub:timm/resnet50.a1_in1k", pretrained=True).double()
    x = crop_batch(sample_photos(), 3, 96)[0].double()
    assert_same_step(stock, abnkit.convert(copy.deepcopy(stock)), x)
