import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.common.errors import InputError
from abnkit.lab.models import build_model
from abnkit.lab.studies import inversion
from abnkit.reports.figures import png_bytes
from tests.lab.studies.helpers import outcomes_of

SMALL = {"batch": 2, "resolution": 16, "dtypes": "fp16"}


def by_method(**arguments):
    return {outcome.method: outcome for outcome in outcomes_of(inversion.run(**arguments))}


@pytest.mark.parametrize(("dtype", "roundoff"), [("fp16", 2**-11), ("bf16", 2**-8)])
def test_the_error_grows_with_the_ratio_unless_channels_are_kept(best, dtype, roundoff):
    easy, hard = (by_method(dtypes=dtype, slopes=0.01, ratios=ratio) for ratio in (4, 100))
    assert [outcome.verdict for outcome in easy.values()] == ["right"] * 3
    assert (easy["inplace"].kept_share, hard["inplace"].kept_share) == (0, 1)
    assert hard["invert-all"].kept_share == 0
    assert 25 * roundoff < hard["invert-all"].weight_error < 100 * roundoff
    assert [outcome.verdict for outcome in hard.values()] == ["right", "inaccurate", "right"]


@pytest.mark.parametrize(
    "arguments", [{"slopes": 1e-6, "ratios": 8}, {"activation": "elu", "ratios": 0.02}]
)
def test_underflow_and_saturation(best, arguments):
    found = by_method(dtypes="fp16", biases="negative", **arguments)
    assert found["invert-all"].verdict != "right"
    assert (found["inplace"].verdict, found["inplace"].kept_share) == ("right", 1)


def test_inplace_is_what_the_layer_computes(best):
    layer = abnkit.InPlaceABN(4, activation_param=0.2)
    layer.weight.data, layer.bias.data = torch.tensor([1, 0.1, 1e-3, -1]), torch.ones(4)
    x, grad = torch.randn(2, 4, 4, 5, 5).half()
    operands = inversion.LayerCase(x, layer.weight.data, layer.bias.data, 1e-5, "leaky_relu", 0.2)
    found = inversion.METHODS["inplace"](operands, grad)
    leaf = x.clone().requires_grad_()
    layer(leaf.clone()).backward(grad)
    assert torch.equal(found.x, leaf.grad) and torch.equal(found.weight, layer.weight.grad)
    assert found.kept_share == 0.25


def test_finds_the_layer_of_a_checkpoint_that_cannot_be_inverted(best, tmp_path):
    model = build_model("resnet8", classes=3)
    model.layer2[0].bn1.weight.data[:8] = 1e-3
    model.layer2[0].bn1.bias.data[:8] = 1
    torch.save(model.state_dict(), tmp_path / "$x^$.pt")
    state = torch.get_rng_state()
    report = inversion.run(model="resnet8", weights=tmp_path / "$x^$.pt", classes=3, **SMALL)
    assert torch.equal(state, torch.get_rng_state())
    assert len(report.rows()) == 9 * 3
    wrong = [(o.layer, o.method, o.ratio) for o in outcomes_of(report) if o.verdict != "right"]
    assert wrong == [("layer2.0.bn1", "invert-all", 1000)]
    assert {o.layer: o.kept_share for o in outcomes_of(report) if o.kept_share} == {
        "layer2.0.bn1": 0.25
    }
    assert report.shown_rows()[1]["worst layer"] == "layer2.0.bn1"
    assert report.notes()[-1].endswith("misses the tolerance at layer2.0.bn1")
    assert png_bytes(report.plot(), dpi=20)  # the file's name is no formula


def mixed_norms():
    shared = nn.BatchNorm2d(3, affine=False)
    model = nn.Sequential(shared, abnkit.InPlaceABN(3, scale="abs"), nn.BatchNorm2d(3), shared)
    nn.init.zeros_(model[2].weight)
    return model.to(memory_format=torch.channels_last)


def test_norms_of_other_kinds(best):
    report = inversion.run(model=f"{__name__}:mixed_norms", **SMALL)
    ours = [
        (o.layer, o.verdict, o.kept_share) for o in outcomes_of(report) if o.method == "inplace"
    ]
    assert ours == [("0", "right", 0), ("1", "right", 0), ("2", "right", 1)]


def test_a_safetensors_file_from_timm(tmp_path):
    timm, files = pytest.importorskip("timm"), pytest.importorskip("safetensors.torch")
    files.save_file(timm.create_model("resnet18").state_dict(), tmp_path / "model.safetensors")
    report = inversion.run(model="resnet18", weights=tmp_path / "model.safetensors", **SMALL)
    assert len(report.rows()) == 20 * 3


def for_grey_images():
    return nn.Conv2d(1, 1, 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weights": "model.pt"}, "need a model"),
        ({"model": "resnet8", "weights": "missing.pt"}, "no file of weights"),
        ({"model": "torch.nn:Identity"}, "no BatchNorm"),
        ({"model": f"{__name__}:for_grey_images"}, r"fails on images of shape \(2, 3, 16, 16\)"),
        ({"slopes": 0}, "slopes must be from"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(InputError, match=message):
        inversion.run(**SMALL, **arguments)
