"""The checkpoints of the baseline are where a careful user would put them."""

import copy

import pytest
import torch
from torch import nn

from abnkit import profile_memory
from abnkit.cli import main
from abnkit.lab.common.errors import InputError
from abnkit.lab.models import build_model
from abnkit.lab.workload.blocks import named_blocks, usual_blocks
from abnkit.lab.workload.methods import apply_method, wrapped_by
from abnkit.memory._private import has_compiled_parts
from tests.memory.models import flat, unit


class Up(nn.Module):
    def __init__(self):
        super().__init__()
        self.grow, self.convs = (
            nn.ConvTranspose2d(4, 4, 2, 2),
            nn.Sequential(unit(8, 4), unit(4, 4)),
        )

    def forward(self, x, skip):
        return self.convs(torch.cat([self.grow(x), skip], 1))


class Named(nn.Module):
    """Its blocks are attributes, in no list."""

    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(unit(3, 4), unit(4, 4))
        self.down = nn.Sequential(nn.MaxPool2d(2), nn.Sequential(unit(4, 4), unit(4, 4)))
        self.up, self.head = Up(), nn.Sequential(nn.ELU(inplace=True), nn.Conv2d(4, 2, 1))

    def forward(self, x):
        skip = self.first(x)
        return self.head(self.up(self.down(skip), skip) - 1)


def chain():
    return nn.Sequential(nn.ELU(inplace=True), *(m for i in (3, 4, 4, 4, 4) for m in unit(i, 4)))


@pytest.mark.parametrize(
    ("make", "wrapped"),
    [
        (Named, "2 Sequential (first, down), 1 Up (up)"),
        (chain, "3 segments of the model"),
        (flat, "the whole model"),
    ],
)
def test_it_says_what_it_wraps_and_keeps_the_gradients(make, wrapped):
    stock, x = make().double(), torch.randn(2, 3, 8, 8, dtype=torch.float64)
    model = copy.deepcopy(apply_method(copy.deepcopy(stock), "checkpoint"))
    assert wrapped_by("checkpoint", stock) == wrapped
    assert profile_memory(model, x).saved_bytes < 0.45 * profile_memory(stock, x).saved_bytes
    for each in (stock, model):
        each(x.clone()).sin().sum().backward()
    torch.testing.assert_close(*([p.grad for p in m.parameters()] for m in (model, stock)))


def test_stacks_are_opened():
    with torch.device("meta"):
        resnet, unet = build_model("resnet50"), build_model("unet")
    assert wrapped_by("checkpoint", resnet) == "16 Bottleneck (layer1.0 to layer4.2)"
    assert {type(block).__name__ for block in usual_blocks(unet).values()} == {"GroupNormBlock"}
    assert list(named_blocks(unet, ["decoder", "decoder.0.*", "st?m"])) == [
        *("stem", "decoder.0", "decoder.1")
    ]
    with pytest.raises(InputError, match="Did you mean 'Bottleneck'"):
        named_blocks(resnet, ["bottleneck"])


def test_the_compiler_takes_blocks_too_and_compiles_them_all():
    with torch._dynamo.config.patch(recompile_limit=8):
        model = apply_method(Named(), "compile", blocks=["Up"])
        assert torch._dynamo.config.recompile_limit > 100
    assert has_compiled_parts(model.up) and not has_compiled_parts(model.first)
    assert wrapped_by("compile", model) == "the whole model"


@pytest.mark.parametrize("command", ["memory", "compare"])
def test_the_commands_take_a_list(command, tmp_path, capsys):
    arguments = [command, "--model", f"{__name__}:Named", "--method", "checkpoint", "--size", "8"]
    arguments += ["--device", "meta", "--out", str(tmp_path), "--blocks"]
    assert main([*arguments, "first,up.convs"]) == 0
    assert "checkpoint wraps 2 Sequential (first, up.convs)." in capsys.readouterr().out
    assert main([*arguments, "frist"]) == 2


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "arguments", "by_hand"),
    [
        ("BasicUNet", (2,), ["conv_0", "down_?", "upcat_?"]),
        ("DynUNet", (2, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3), ["UnetBasicBlock", "UnetUpBlock"]),
    ],
)
def test_as_good_as_by_hand_in_monai(name, arguments, by_hand):
    stock = getattr(pytest.importorskip("monai.networks.nets"), name)(*arguments).to("meta")
    x = torch.empty(4, 1, 128, 128, device="meta")
    found, placed = (
        profile_memory(apply_method(copy.deepcopy(stock), "checkpoint", blocks=blocks), x)
        for blocks in ((), by_hand)
    )
    assert found.peak_bytes <= placed.peak_bytes and found.saved_bytes <= placed.saved_bytes
    assert found.saved_bytes < 0.2 * profile_memory(stock, x).saved_bytes
