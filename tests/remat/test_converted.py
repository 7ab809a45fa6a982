"""Backward gives stock's gradients, whatever has happened to a tensor since forward."""

import copy
import ctypes

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.workload.methods import apply_method
from tests.oracle import error, randomise
from tests.remat.networks import Census
from tests.rewrite.same import (
    STRATEGIES,
    Parts,
    assert_close,
    assert_same,
    blocks,
    conv,
    fused,
    images,
    network,
    pair,
    scrambled,
    step,
)


def through_a_pointer(y):
    ctypes.memset(y.data_ptr(), 0, y[0].nbytes)


class Clamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        y.data.clamp_(max=0.4)
        return y.sum()

    @staticmethod
    def backward(ctx, grad):
        return None


def through_another_tensors_data(y):
    other = torch.empty(0, dtype=y.dtype)
    other.data = y
    other.neg_()


WRITES = {
    "data": lambda y: y.data.sign_(),
    "a view's data": lambda y: y[:, 1].data.fill_(0.25),
    "numpy": lambda y: y.detach().numpy()[:, 0].fill(0),
    "asarray": lambda y: np.asarray(y.detach()).__iadd__(0.3),
    "dlpack": lambda y: torch.from_dlpack(y.detach()).mul_(-2),
    "pointer": through_a_pointer,
    "function": Clamp.apply,
    "assigned data": through_another_tensors_data,
}
ACTIVATIONS = [nn.Identity(), nn.ReLU(), nn.LeakyReLU(0.2, True), nn.ELU(0.7, True), nn.SiLU()]


def before_its_reader(self, x):
    y = self.act(self.bn(self.conv(x)))
    self.write(y)
    return self.conv2(y)


def after_its_reader(self, x):
    y = self.act(self.bn(self.conv(x)))
    out = self.conv2(y)
    self.write(y)
    return out


def by_way_of_an_attribute(self, x):
    self.kept = {"y": self.act(self.bn(self.conv(x)))}
    [self.write(y) for y in self.kept.values()]
    return self.conv2(self.kept.pop("y"))


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("forward", [before_its_reader, after_its_reader, by_way_of_an_attribute])
@pytest.mark.parametrize("write", WRITES)
def test_unseen_write_to_an_output(best, write, forward, strategy):
    for act in ACTIVATIONS:
        model = network(forward)
        model.act, model.write = act, WRITES[write]
        assert_same(*pair(model, strategy=strategy))


def test_unseen_write_with_8_bits(best):
    model = network(before_its_reader)
    model.act, model.write = nn.ReLU(), WRITES["data"]
    x = images(3, 4, 8, 8).float()
    got, expected = (step(m.float(), x)["gradients"] for m in pair(model, bits=8)[::-1])
    torch.testing.assert_close(got["conv2.weight"], expected["conv2.weight"])


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("forward", [before_its_reader, after_its_reader])
def test_unseen_write_to_the_output_of_a_packed_layer(asynchronous, forward, bits):
    def with_residual(self, x):
        y = self.act(self.bn(self.conv(x)) + x)
        early = self.conv2(y) if forward is after_its_reader else 0
        self.write(y)
        return early + self.conv2(y)

    for act in (nn.ReLU(), nn.LeakyReLU(0.2, True), nn.ELU(0.7, True)):
        model, x = network(with_residual), images(3, 4, 8, 8).float()
        model.act, model.write = act, WRITES["data"]
        expected, got = (step(m.float(), x)["input gradient"] for m in pair(model, bits=bits))
        assert error(got, expected) < (0.02 if bits else 1e-5)


def test_unseen_write_in_a_hook_or_between_converted_parts():
    models = pair(blocks())
    for model in models:
        model[0].register_forward_hook(lambda _, __, y: WRITES["data"](y) is None or None)
    assert_same(*models)

    def in_parts(model, x):
        y = model[1](x)
        y.data.mul_(2)
        return model[0](y)

    assert_same(*pair(blocks()), run=in_parts)


@pytest.mark.parametrize("look", [lambda t: t.data.abs().max(), lambda t: t.new(2)])
def test_looking_at_a_tensor_copies_nothing(look):
    def forward(self, x):
        skip = [self.conv2(x)]
        out = F.relu(self.bn(self.conv(x)) + skip[0])
        self.look(skip[0]), self.look(out)
        return self.conv(out), skip

    model, x = pair(network(forward))[1], images(8, 4, 16, 16)
    model.look = lambda skip: None
    unseen = abnkit.profile_memory(model, x).saved_bytes
    model.look = look
    assert abnkit.profile_memory(model, x).saved_bytes == unseen


RESIDUAL_WRITES = {
    "iadd": lambda skip: skip.__iadd__(1),
    "setitem": lambda skip: skip.__setitem__(0, 2),
    "view": lambda skip: skip[1:].mul_(-1),
    "inplace": lambda skip: F.relu(skip, inplace=True),
    "aten": lambda skip: torch.ops.aten.neg_.default(skip),
    "foreach": lambda skip: torch._foreach_mul_([skip], -1),
    "data": WRITES["data"],
    "in-place layer": lambda skip: abnkit.functional.inplace_abn(skip, inplace=True),
}


@pytest.mark.parametrize("hooks", [None, "save_on_cpu", "checkpoint"])
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("write", RESIDUAL_WRITES)
def test_residual_written_later_in_forward(write, strategy, hooks):
    def forward(self, x):
        features = [x * 2]
        out = self.leaky(self.bn(self.conv(x)) + features[0])
        RESIDUAL_WRITES[write](features[0])
        return self.conv2(out) + features[0]

    def run(model, x):
        if hooks == "checkpoint":
            return checkpoint(model, x, use_reentrant=False)
        with torch.autograd.graph.save_on_cpu() if hooks else torch.enable_grad():
            return model(x)

    stock, converted = pair(network(forward), strategy=strategy)
    assert_same(stock.eval(), converted.eval(), run=lambda m, x: run(m.eval(), x))
    assert fused(converted)["bn"] == "add leaky_relu"


def test_residual_whose_numpy_alias_is_older():
    def forward(self, x):
        features = [x * 2]
        alias = features[0].detach().numpy()
        out = F.relu(self.bn(self.conv(x)) + features[0])
        alias *= -1
        return self.conv2(out)

    assert_same(*pair(network(forward)))


def test_weight_swapped_for_forward_only():
    def forward(self, x):
        full = self.conv2.weight.data
        self.conv2.weight.data = full.sign()
        out = self.conv2(F.relu(self.bn(self.conv(x))))
        self.conv2.weight.data = full
        return out

    assert_same(*pair(network(forward)))


@pytest.mark.parametrize(
    ("change", "create_graph"),
    [("fused Adam", False), ("fused Adam", True), ("data", False), ("freed", False)],
)
def test_parameters_changed_unseen_since_forward(backend, change, create_graph):
    stock, converted = pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), conv()))
    x = images().requires_grad_()
    expected = torch.autograd.grad(stock(x).square().sum(), [x, *stock.parameters()])
    loss = converted(x).square().sum()
    for parameter in converted[0].parameters():
        if change == "fused Adam":
            parameter.grad = torch.ones_like(parameter)
            torch.optim.Adam([parameter], 0.5, fused=True).step()
        elif change == "data":
            parameter.data.neg_()
        else:
            parameter.untyped_storage().resize_(0)
    got = torch.autograd.grad(loss, [x, *converted.parameters()], create_graph=create_graph)
    assert_close(got, expected)


def test_parameter_as_input_is_not_replayed():
    model = network(lambda self, x: self.conv(self.bn(self.constant)) * x)
    model.constant, x = nn.Parameter(images()), images()
    gradients = []
    for each in pair(model):
        loss = each(x).sum()
        each.constant.data.normal_()
        gradients.append(torch.autograd.grad(loss, each.conv.weight))
    assert_close(*gradients)


@pytest.mark.parametrize("victim", ["weight", "running_var", "x", "residual"])
def test_freed_operand_is_an_error(backend, victim):
    layer = abnkit.ABN(4).double()
    tensors = {"x": images(), "residual": images(), **layer.state_dict()}
    tensors[victim].untyped_storage().resize_(0)
    try:
        layer(tensors["x"], tensors["residual"])
    except RuntimeError as error:  # not pytest.raises: a failure would print the freed tensors
        message = str(error)
    assert "has been freed" in message


class Exchange(Parts):
    """Sums branches of two resolutions, as HRNet does."""

    def forward(self, x):
        y = F.relu(self.bn(self.conv(x)))
        for _ in range(4):
            coarse = F.interpolate(F.avg_pool2d(y, 2), scale_factor=2)
            y = self.bn2(self.conv2(y)) + coarse + F.interpolate(y[..., ::2, ::2], scale_factor=2)
        return F.relu(y)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("checkpointed", [False, True])
def test_sums_of_branches_hold_no_more_than_stock(checkpointed, strategy):
    with torch.device("meta"):
        stock, x = nn.Sequential(*(Exchange() for _ in range(6))), torch.empty(8, 4, 256, 256)
    models = abnkit.convert(copy.deepcopy(stock), strategy), stock
    method = "checkpoint" if checkpointed else "stock"
    ours, theirs = (abnkit.profile_memory(apply_method(m, method), x).peak_bytes for m in models)
    assert ours <= theirs * 1.001


def test_residual_that_nothing_needs_is_not_held():
    def forward(self, x):
        return (self.bn(self.conv(x)) + x * 2) * 3

    stock, converted = pair(network(forward))
    x = images(8, 4, 16, 16)
    ours, theirs = (abnkit.profile_memory(m, x).saved_bytes for m in (converted, stock))
    assert ours < theirs + x.nbytes / 10
    assert fused(converted)["bn"] == "add identity"


@pytest.mark.parametrize("settings", [{}, {"strategy": "inplace"}], ids=str)
def test_vectorized_jacobian_and_hessian(settings):
    x, models = images(2, 4, 2, 2), pair(blocks(1), **settings)
    assert_close(*(torch.autograd.functional.jacobian(m, x, vectorize=True) for m in models))
    if not settings:
        hessian = torch.autograd.functional.hessian
        assert_close(*(hessian(lambda x, m=m: m(x).sin().sum(), x, vectorize=True) for m in models))


def test_vectorized_jacobian_with_8_bits():
    model, x = abnkit.convert(scrambled(blocks(1)).float(), bits=8), images(1, 4, 3, 3).float()
    both = (torch.autograd.functional.jacobian(model, x, vectorize=v) for v in (True, False))
    torch.testing.assert_close(*both, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("bits", [None, 8])
def test_an_output_that_is_kept_holds_nothing_after_backward(best, bits):
    model = abnkit.convert(nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU()), bits=bits)
    x = images(3, 4, 11, 13).float()
    with Census(x.numel()) as census:
        out = model(x)
        assert census.alive == 2  # the output, and the norm's input or its codes
        out.sum().backward()
        assert census.alive == 1


@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("activation", ["relu", "identity", "silu"])
def test_it_gives_the_bits_of_the_layer_that_it_stands_for(native, activation, bits):
    layer = randomise(abnkit.ABN(4, activation=activation, scale="signed"))
    norm = nn.BatchNorm2d(4)
    norm.load_state_dict(layer.state_dict())
    stock = {"relu": F.relu, "identity": lambda y: y, "silu": F.silu}[activation]
    models = (
        network(lambda self, x: stock(self.bn(x) + x.cos())),
        network(lambda self, x: self.bn(x, x.cos())),
    )
    models[0].bn, models[1].bn, x = norm, layer, images().float()
    results = [step(abnkit.convert(model, bits=bits), x) for model in models]
    torch.testing.assert_close(*results, rtol=0, atol=0)
