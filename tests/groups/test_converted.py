"""`convert` on GroupNorm, InstanceNorm and PReLU, against the stock model in float64."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.models.unet import UNet
from abnkit.memory.meta_autocast import MetaAutocast
from tests import oracle
from tests.rewrite.same import assert_close, assert_same, conv, fused, held, images, step

NORMS = {
    "group": lambda: nn.GroupNorm(2, 4),
    "instance": lambda: nn.InstanceNorm2d(4, affine=True),
    "plain instance": lambda: nn.InstanceNorm2d(4),
    "batch": lambda: nn.BatchNorm2d(4),
}
FORMATS = [torch.contiguous_format, torch.channels_last]


def pair(model, dtype=torch.float64, **settings):
    """No weight of a norm is 1, no bias 0, and slopes have both signs."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.uniform_(0.5, 1.5).mul_(torch.randn_like(parameter).sign())
    return model.to(dtype), abnkit.convert(copy.deepcopy(model), **settings)


class Block(nn.Module):
    def __init__(self, norm, act):
        super().__init__()
        self.conv, self.norm, self.act = conv(), norm(), act()
        self.conv2, self.norm2, self.act2 = conv(), norm(), act()
        self.conv3, self.norm3 = conv(), norm()

    def forward(self, x):
        out = self.norm2(self.conv2(self.act(self.norm(self.conv(x)))))
        out += self.norm3(self.conv3(x))
        return self.act2(out)


def network(forward, norm):
    model = type("Network", (nn.Module,), {"forward": forward})()
    model.conv, model.norm, model.conv2, model.prelu = conv(), norm, conv(), nn.PReLU(4)
    return model


def patterns(model):
    return [site.pattern for site in abnkit.summary(model).sites]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("name", "act"),
    [
        ("silu", nn.SiLU),
        ("leaky_relu", lambda: nn.LeakyReLU(inplace=True)),
        ("prelu", nn.PReLU),
        ("prelu", lambda: nn.PReLU(4)),
    ],
)
def test_same_function_and_one_tensor_held_for_each_norm(norm, name, act):
    stock, converted = pair(nn.Sequential(Block(NORMS[norm], act), conv()))
    expected = [f"norm + {name}", f"norm + add + {name}", "norm"]
    assert_same(stock, converted)
    assert patterns(converted) == expected
    x = images(2, 4, 32, 32)
    assert held(converted, x) <= 3.02 * x.nbytes + held(conv().double(), x) < held(stock, x)


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_on_every_backend(backend, norm):
    stock, converted = pair(Block(NORMS[norm], lambda: nn.PReLU(4)), strategy="inplace")
    x = images()
    assert_close(step(converted, x), step(stock, x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("norm", ["group", "instance", "batch"])
@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize("shape", [(2, 4, 5, 6), (1, 4, 5, 6), (2, 4, 1, 6), (2, 4, 1, 1)])
def test_every_tensor_that_the_model_sees_has_stocks_strides(norm, weights, shape):
    def forward(self, x):
        planar = x.contiguous()
        read = self.conv2(F.silu(self.norm(x)))
        return (
            self.norm(x),
            read,
            x + self.norm(x),
            self.norm(x) + x,
            self.norm(planar) + x,
            planar + self.norm(x),
        )

    if shape[2:] == (1, 1) and norm != "group":
        norm = "group"
    models = pair(network(forward, NORMS[norm]()).to(memory_format=weights), torch.float32)
    x = torch.randn(shape).to(memory_format=torch.channels_last)
    for given in (x, x.contiguous(), x.transpose(2, 3), x.repeat(1, 1, 1, 2)[..., ::2]):
        for theirs, ours in zip(*(model(given) for model in models), strict=True):
            oracle.assert_close(ours, theirs, 1e-4)
            assert ours.is_contiguous() == theirs.is_contiguous()
            assert 1 in shape or ours.stride() == theirs.stride()
    assert models[1].norm(x).stride() == models[0].norm(x).stride()


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_under_autocast(norm, dtype):
    def forward(self, x):
        return self.conv2(F.silu(self.norm(x))), F.silu(self.norm(x)), self.prelu(self.norm(x))

    stock, converted = pair(network(forward, NORMS[norm]()), torch.float32)
    x = torch.randn(2, 4, 5, 6).to(dtype)

    def run(model, x):
        with torch.autocast(x.device.type, torch.bfloat16):
            return model(x)

    ours, truth = step(converted, x, run), step(copy.deepcopy(stock).double(), x.double())
    assert [out.dtype for out in ours["outputs"]] == [out.dtype for out in run(stock, x)]
    for part in ("outputs", "input gradient", "gradients"):
        leaves = (torch.utils._pytree.tree_leaves(result[part]) for result in (ours, truth))
        for value, expected in zip(*leaves, strict=True):
            assert value is expected is None or oracle.error(value, expected) < 3e-2


def test_under_a_gpus_autocast_it_holds_the_16_bit_input_alone():
    def forward(self, x):
        x = x * 2
        return self.conv2(F.silu(self.norm(x))), F.silu(self.norm(x))

    with torch.device("meta"):
        stock = network(forward, NORMS["group"]())
        x = torch.empty(2, 4, 32, 32, dtype=torch.bfloat16, requires_grad=True)
    converted = abnkit.convert(copy.deepcopy(stock))
    with MetaAutocast(torch.bfloat16):
        assert [out.dtype for out in converted(x)] == [out.dtype for out in stock(x)]
        assert converted(x)[1].dtype == torch.float32
        assert held(converted, x) < 1.1 * x.nbytes < held(stock, x) / 8
    for key, widens in (("AutocastCUDA", True), ("AutocastCPU", False)):
        has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
        assert has_rule("aten::group_norm", key) == widens and not has_rule(
            "aten::instance_norm", key
        )


class GroupNorm32(nn.GroupNorm):
    def forward(self, x):
        return super().forward(x.float()).type(x.dtype)


class WithActivation(nn.GroupNorm):
    def forward(self, x):
        return F.group_norm(x, self.num_groups, self.weight, bias=self.bias, eps=0.1).relu()


class FunctionalInstance(nn.InstanceNorm2d):
    def forward(self, x):
        return F.instance_norm(x, weight=self.weight, bias=self.bias).type_as(x)


class OneGroup(nn.GroupNorm):
    def __init__(self, channels):
        super().__init__(1, channels)


@pytest.mark.parametrize(
    ("make", "pattern"),
    [
        (lambda: OneGroup(4), "silu"),
        (lambda: WithActivation(2, 4), "relu"),
        (lambda: FunctionalInstance(4, affine=True), "silu"),
    ],
)
def test_subclasses(best, make, pattern):
    stock, converted = pair(nn.Sequential(conv(), make(), nn.SiLU(), conv()))
    assert_same(stock, converted)
    assert fused(converted) == {"1": pattern} and type(converted[1]) is type(stock[1])


@pytest.mark.parametrize(
    ("dtype", "pattern"),
    [(torch.float16, "identity"), (torch.float32, "silu"), (torch.float64, "identity")],
)
def test_a_subclass_that_computes_in_float32(best, dtype, pattern):
    stock, converted = pair(nn.Sequential(GroupNorm32(2, 4), nn.SiLU()), torch.float32)
    x = images().to(dtype)
    ours, theirs = (step(model, x) for model in (converted, stock))
    assert ours["outputs"][0].dtype == dtype and fused(converted) == {"0": pattern}
    tolerance = 2e-3 if dtype == torch.float16 else 1e-5
    oracle.assert_close(ours["outputs"][0], theirs["outputs"][0], tolerance)
    oracle.assert_close(ours["input gradient"], theirs["input gradient"], tolerance)


def test_the_casts_round_such_a_subclass_are_made_again():
    model = nn.Sequential(nn.ReLU(), GroupNorm32(2, 4), nn.SiLU(), nn.AvgPool2d(2), nn.Tanh())
    x = images(2, 4, 16, 16).half().requires_grad_()
    assert held(abnkit.convert(model), x) == x.nbytes + x.nbytes // 4


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.InstanceNorm1d(4, affine=True), (4, 4)),
        (nn.InstanceNorm1d(4), (2, 4, 7)),
        (nn.InstanceNorm2d(4), (4, 4, 5)),
        (nn.InstanceNorm3d(4, affine=True), (4, 4, 3, 2)),
        (nn.InstanceNorm3d(4), (1, 4, 2, 3, 2)),
        (nn.GroupNorm(2, 4), (5, 4)),
    ],
)
@pytest.mark.parametrize("slopes", [1, 4])
def test_any_rank_with_or_without_a_batch(best, norm, shape, slopes):
    stock, converted = pair(nn.Sequential(norm, nn.PReLU(slopes)))
    assert_same(stock, converted, images(*shape))


def test_what_stock_takes_and_the_kernels_do_not():
    stock, converted = pair(nn.Sequential(nn.GroupNorm(4, 4), nn.SiLU()))
    assert_same(stock, converted, images(3, 4, 1, 1))
    assert "does not take" in abnkit.summary(converted).sites[0].reason
    assert converted(images(0, 4, 2, 2)).shape == (0, 4, 2, 2)
    stock, converted = pair(nn.Sequential(nn.InstanceNorm2d(3), nn.SiLU()))
    with pytest.warns(UserWarning, match="does not match num_features"):
        assert_same(stock, converted)


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        ([nn.GroupNorm(2, 4)], (2, 6, 3)),
        ([nn.GroupNorm(2, 4)], (4,)),
        ([nn.InstanceNorm2d(4)], (2, 4, 1, 1)),
        ([nn.InstanceNorm2d(4)], (2, 4)),
        ([nn.GroupNorm(2, 4), nn.PReLU(3)], (2, 4, 3)),
        ([nn.BatchNorm1d(4), nn.PReLU(3)], (2, 4, 3)),
    ],
)
def test_stocks_errors(layers, shape):
    messages = []
    for model in pair(nn.Sequential(*layers)):
        with pytest.raises((RuntimeError, ValueError)) as caught:
            model(images(*shape))
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


class Shifted(nn.InstanceNorm2d):
    def _apply_instance_norm(self, input):
        return super()._apply_instance_norm(input) + 1


@pytest.mark.parametrize(
    ("norm", "reason"),
    [
        (
            nn.InstanceNorm2d(4, track_running_stats=True),
            "left alone: it tracks running statistics",
        ),
        (Shifted(4), "what comes next is add"),
    ],
)
def test_unfused_with_the_reason(norm, reason):
    stock, converted = pair(nn.Sequential(nn.GroupNorm(2, 4), conv(), norm, nn.ReLU()))
    assert_same(stock, converted)
    assert abnkit.summary(converted).sites[1].reason == reason


def test_statistics_that_are_tracked_only_after_convert():
    models = pair(nn.Sequential(nn.InstanceNorm2d(4), nn.ReLU()))
    for [norm, _] in models:
        norm.track_running_stats = True
        norm.running_mean, norm.running_var = torch.zeros(4).double(), torch.ones(4).double()
    assert_same(*models)


def test_hooks_see_stocks_values(best):
    models, seen = pair(Block(NORMS["group"], nn.SiLU)), []
    for model in models:
        for norm in (model.norm, model.norm2):
            norm.register_forward_hook(lambda _, args, out: seen.append(out.detach().clone()))
    x = images()
    assert_close(*(step(model, x) for model in models))
    assert_close(seen[:2], seen[2:])


@pytest.mark.parametrize("norm", ["group", "batch"])
def test_backward_reads_no_parameter(best, norm):
    stock, converted = pair(nn.Sequential(NORMS[norm](), nn.PReLU(4), conv()))

    def run(model, x):
        out = model(x)
        for parameter in model[:2].parameters() if model is converted else ():
            parameter.data.zero_()
        return out

    x = images()
    assert_close(step(converted, x, run), step(stock, x, run))


@pytest.mark.parametrize("norm", ["group", "instance"])
@pytest.mark.parametrize("write", ["output", "output's data", "input", "residual"])
def test_later_writes(best, norm, write):
    def forward(self, x):
        y, skip = self.conv(x), x * 2
        out = (
            F.silu(self.norm(y) + skip * 1) if write == "output" else F.relu(self.norm(y) + skip[:])
        )
        if write == "output":
            out.mul_(2)
        if write == "residual":
            skip.add_(1)
        result = self.conv2(out)
        if write == "output's data":
            out.data.sub_(0.5)
        return result, (y + 1).mul_(2) if write == "input" else y

    assert_same(*pair(network(forward, NORMS[norm]())))


@pytest.mark.parametrize("norm", ["group", "batch"])
@pytest.mark.parametrize("slopes", [1, 4])
@pytest.mark.parametrize("training", [True, False])
def test_a_gradient_penalty(best, norm, slopes, training):
    def run(model, x):
        return torch.autograd.grad(model(x).square().sum(), x, create_graph=True)

    models, x = pair(Block(NORMS[norm], lambda: nn.PReLU(slopes)).train(training)), images()
    assert_close(*(step(model, x, run) for model in models))


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("norm", ["group", "batch"])
def test_in_a_checkpoint(norm, reentrant):
    (stock, converted), x = pair(Block(NORMS[norm], nn.PReLU)), images()
    ours = step(converted, x, lambda model, x: checkpoint(model, x, use_reentrant=reentrant))
    assert_close(ours, step(stock, x))


def test_a_norm_that_synchronises_leaves_its_prelu_to_stock():
    stock, converted = pair(nn.Sequential(nn.BatchNorm2d(4), nn.PReLU()), sync=True)
    replicated = abnkit.DataParallel(converted, ["cpu"] * 2)
    assert_close(step(replicated, x := images())["outputs"], step(stock, x)["outputs"])
    assert fused(converted) == {"0": "identity"}


def test_copies_and_revert(best):
    stock, converted = pair(Block(NORMS["instance"], nn.PReLU))
    for other in (copy.deepcopy(converted), pickle.loads(pickle.dumps(converted))):
        assert_same(stock, other)
        assert fused(other)["norm"] == "prelu"
    assert_same(stock, abnkit.revert(converted))
    assert b"abnkit" not in pickle.dumps(converted)


def test_fold_goes_round_them():
    _, converted = pair(nn.Sequential(conv(), nn.BatchNorm2d(4), conv(), nn.GroupNorm(2, 4)))
    folded, x = abnkit.fold(converted), images()
    assert [type(layer) for layer in folded[1::2]] == [nn.Identity, nn.GroupNorm]
    assert_close(folded(x), converted.eval()(x))


def test_a_model_of_abnkits_own_layers(best):
    layers = abnkit.GroupNormAct(2, 4), abnkit.InstanceNormAct(4, activation="elu")
    plain, converted = pair(nn.Sequential(conv(), layers[0], conv(), layers[1], conv()))
    assert patterns(converted) == ["GroupNormAct (silu)", "InstanceNormAct (elu)"]
    x = images(2, 4, 16, 16)
    assert held(converted, x) == 3 * x.nbytes < held(plain, x) - 2 * x.nbytes
    assert_same(plain, converted)
    assert_same(plain, pickle.loads(pickle.dumps(abnkit.revert(converted))))
    assert not abnkit.summary(converted).sites


@pytest.mark.slow
def test_a_unet_peaks_at_about_half():
    with torch.device("meta"):
        model, x = UNet(), torch.empty(8, 3, 64, 64)
    stock = abnkit.profile_memory(model, x).peak_bytes
    assert abnkit.profile_memory(abnkit.convert(model), x).peak_bytes <= 0.55 * stock


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize("act", [nn.SiLU, lambda: nn.PReLU(4)])
def test_within_a_budget(norm, act):
    model = nn.Sequential(*(Block(NORMS[norm], act) for _ in range(4)))
    (stock, converted), x = pair(model, budget="min"), images(2, 4, 16, 16)
    for _ in range(2):
        assert_close(step(converted, x), step(stock, x))
    assert held(converted, x) < 0.6 * held(abnkit.convert(stock), x)


@pytest.mark.parametrize("norm", ["group", "instance"])
def test_excluded_after_it_was_converted(best, norm):
    stock, converted = pair(nn.Sequential(*(Block(NORMS[norm], nn.SiLU) for _ in range(2))))
    abnkit.convert(converted, exclude=["0", "1.norm"])
    assert_same(stock, converted)
    assert fused(converted) == {"1.norm2": "add silu", "1.norm3": "identity"}
    assert [site.reason for site in abnkit.summary(converted).sites[:4]] == ["excluded"] * 4
