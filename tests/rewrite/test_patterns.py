"""Ways to write a forward. Each must stay the same function, and fuse just what it says."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.rewrite.same import STRATEGIES, assert_same, conv, fused, images, network, pair

CASES = []


def fuses(bn, bn2=None, backward=True):
    def register(forward):
        expected = {"bn": bn, "bn2": bn2}
        CASES.append(pytest.param(forward, expected, backward, id=forward.__name__))
        return forward

    return register


@fuses("relu", "add relu")
def one_shared_relu_and_iadd(self, x):
    identity = x
    out = self.conv(x)
    out = self.bn(out)
    out = self.relu(out)
    out = self.bn2(self.conv2(out))
    out += identity
    out = self.relu(out)
    return out


@fuses("leaky_relu", "add elu")
def functions(self, x):
    y = F.leaky_relu(self.bn(self.conv(x)), negative_slope=0.3)
    return F.elu_(torch.add(x, self.bn2(self.conv2(y))), 0.7)


@fuses("relu", "add relu")
def tensor_methods(self, x):
    return self.bn2(self.conv2(self.bn(self.conv(x)).relu())).add_(x).relu_()


@fuses("add relu", "identity")
def projection_runs_between_norm_and_add(self, x):
    out = self.bn(self.conv(x))
    if self.conv2 is not None:
        x = self.bn2(self.conv2(x))
    return self.relu(out + x)


@fuses("add identity")
def residual_without_activation(self, x):
    return x + self.bn(self.conv(x))


@fuses("identity")
def added_into_a_private_tensor(self, x):
    out = self.conv2(x)
    out += self.bn(self.conv(x))
    return self.relu(out)


@fuses("add leaky_relu")
def shared_norm_in_a_loop(self, x):
    for layer in (self.conv, self.conv2, self.conv):
        x = self.leaky(self.bn(layer(x)) + x)
    return x


@fuses("identity")
def shared_norm_updates_in_order(self, x):
    first = self.bn(self.conv(x))
    second = self.bn(self.conv2(x))
    return self.conv(second), self.conv(first)


@fuses("relu")
def data_dependent_branch(self, x):
    y = self.bn(self.conv(x))
    y = F.relu(y) if x.abs().sum() > 0 else F.silu(y)
    return F.dropout(y, 0.5, self.training)


@fuses("relu")
def branch_on_training(self, x):
    y = self.bn(self.conv(x))
    if self.training:
        return F.relu(y)
    return F.silu(y) * 2


def _activate(y, slope=0.4):
    return F.leaky_relu(F.dropout(y, 0.0), slope)


@fuses("leaky_relu")
def helper_function(self, x):
    return _activate(self.bn(self.conv(x)))


@fuses("leaky_relu")
def norm_output_is_returned_too(self, x):
    y = self.bn(self.conv(x))
    return F.leaky_relu(y), y


@fuses("leaky_relu")
def alias_sees_the_inplace_activation(self, x):
    y = self.bn(self.conv(x))
    alias = y
    return self.leaky(y) * 2 + alias


@fuses("relu")
def inplace_activation_as_a_statement(self, x):
    y = self.bn(self.conv(x))
    self.relu(y)
    return y


@fuses("add relu")
def alias_sees_the_iadd(self, x):
    y = alias = self.bn(self.conv(x))
    y += x
    return F.relu(y), alias


@fuses("add relu")
def sum_has_another_reader(self, x):
    total = self.bn(self.conv(x)) + x
    return F.relu(total) * total


@fuses("identity", backward=False)
def iadd_into_the_callers_tensor(self, x):
    x += self.bn(self.conv(x))
    return self.relu(x)


@fuses("identity")
def iadd_into_a_tensor_with_an_alias(self, x):
    skip = self.conv2(x)
    kept = [skip]
    skip += self.bn(self.conv(x))
    return F.relu(skip), kept


@fuses("add relu")
def residual_is_modified_later(self, x):
    skip = self.conv2(x)
    out = F.relu(self.bn(self.conv(x)) + skip)
    skip *= 2
    return out, skip


@fuses("leaky_relu")
def norm_input_has_another_reader(self, x):
    y = self.conv(x)
    return self.leaky(self.bn(y)) * y


@fuses("leaky_relu")
def norm_input_is_the_callers(self, x):
    return self.conv(self.leaky(self.bn(x)))


@fuses("identity", backward=False)
def norm_input_is_modified_before_the_activation(self, x):
    y = self.bn(x)
    x.mul_(3)
    return F.relu(y)


@fuses("identity", "identity", backward=False)
def norm_input_is_modified_by_statements(self, x):
    y = self.bn(x)
    x[0] = 1
    z = self.bn2(x)
    x *= 2
    return F.relu(y), F.relu(z)


@fuses("leaky_relu")
def output_is_modified_after_the_activation(self, x):
    y = F.leaky_relu(self.bn(self.conv(x)))
    y *= 2
    return self.conv2(y)


@fuses("identity")
def broadcast_residual(self, x):
    return F.relu(self.bn(self.conv(x)) + x.mean((2, 3), keepdim=True))


@fuses("identity")
def broadcast_norm(self, x):
    return F.relu(self.bn(self.conv(x)[:, :, :1]) + x)


@fuses("identity")
def residual_of_another_dtype(self, x):
    return F.relu(self.bn(self.conv(x)) + x.detach().float())


@fuses("identity", "identity")
def scalar_and_scaled_adds(self, x):
    return F.relu(self.bn(self.conv(x)) + 1), F.relu(torch.add(self.bn2(x), x, alpha=2))


@fuses("identity")
def sum_takes_the_first_operands_layout(self, x):
    last = self.conv(x).contiguous(memory_format=torch.channels_last)
    return (x + self.bn(last)).view(-1)


@fuses("add identity")
def two_residuals(self, x):
    return F.relu(self.bn(self.conv(x)) + x + self.conv2(x))


@fuses("relu")
def add_after_the_activation(self, x):
    return F.silu(F.relu(self.bn(self.conv(x))) + x)


@fuses("identity", "identity")
def activations_without_a_kernel(self, x):
    return F.gelu(self.bn(x), approximate="tanh"), F.leaky_relu(self.bn2(x), -0.5)


@fuses("identity")
def result_is_unused(self, x):
    self.bn(x)
    return self.conv(x)


@fuses("relu")
def reads_the_statistics(self, x):
    y = self.bn(self.conv(x))
    mean = self.bn.running_mean * 1
    return F.relu(y) + mean[:, None, None]


@fuses("relu", "relu")
def grad_mode_changes(self, x):
    y = self.bn(self.conv(x))
    with torch.no_grad():
        frozen = F.relu(self.bn2(self.conv2(x)))
    return F.relu(y) * frozen


class _Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y):
        ctx.save_for_backward(y)
        return y * y.sigmoid()

    @staticmethod
    def backward(ctx, grad):
        (y,) = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad, y)


@fuses("identity")
def custom_autograd_function(self, x):
    return _Swish.apply(self.bn(self.conv(x)))


@fuses("relu")
def closure_reads_it_later(self, x):
    later = lambda: y * 2  # noqa: E731
    y = self.bn(self.conv(x))
    return F.relu(y) + later()


@fuses("relu")
def comprehension(self, x):
    y = self.bn(self.conv(x))
    return [act(y) for act in (F.relu, F.silu)]


@fuses("leaky_relu")
def read_again_in_the_next_round(self, x):
    y, outs = x, []
    y = self.bn(self.conv(y))
    while len(outs) < 2:
        z = F.leaky_relu(y, 0.5)
        outs.append(z)
    return outs


@fuses("leaky_relu")
def read_after_a_break(self, x):
    for _ in range(2):
        y = self.bn(self.conv(x))
        z = F.leaky_relu(y)
        if z.numel():
            break
        y = x
    return y, z


@fuses("relu", "relu")
def read_after_an_exception(self, x):
    y, z = self.bn(x), x
    z = self.bn2(z)
    try:
        y = F.relu(y).view(7)
    except RuntimeError:
        y += 1
    with contextlib.suppress(RuntimeError):
        z = F.relu(z).view(7)
    return y, z


@fuses("relu")
def stored_on_the_module(self, x):
    self.feature = self.bn(self.conv(x))
    return F.relu(self.feature), self.feature


@fuses("relu")
def reads_its_locals(self, x):
    y = self.bn(self.conv(x))
    return F.relu(y), locals()["y"]


@fuses("identity")
def passed_by_keyword_and_star(self, x):
    return F.relu(input=self.bn(self.conv(x))), (lambda *ys: ys)(self.bn(x))


@fuses("relu")
def checkpoints_what_follows(self, x):
    y = self.relu(self.bn(self.conv(x)))
    return checkpoint(self.conv2, y, use_reentrant=y.requires_grad)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize(("forward", "expected", "backward"), CASES)
def test_forward(forward, expected, backward, strategy):
    stock, converted = pair(network(forward), strategy=strategy)
    assert_same(stock, converted, backward=backward)
    assert fused(converted) == expected


ACTIVATIONS = {
    "relu": nn.ReLU(),
    "relu6": nn.ReLU6(inplace=True),
    "leaky_relu": nn.LeakyReLU(0.1),
    "elu": nn.ELU(0.5, inplace=True),
    "silu": nn.SiLU(inplace=True),
    "gelu": nn.GELU(),
    "hardswish": nn.Hardswish(),
    "mish": nn.Mish(),
    "identity": nn.Hardtanh(),
}


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_modules(name, strategy, best):
    unit = nn.Sequential(conv(), nn.BatchNorm2d(4))
    model = nn.Sequential(unit, nn.Identity(), nn.Dropout(0.0), ACTIVATIONS[name], conv())
    stock, converted = pair(model, strategy=strategy)
    assert_same(stock, converted)
    assert fused(converted) == {"0.1": name}


@pytest.mark.parametrize(
    ("norm", "shape"),
    [
        (nn.BatchNorm1d(4), (5, 4)),
        (nn.BatchNorm1d(4, momentum=None), (3, 4, 5)),
        (nn.BatchNorm2d(4, eps=0.1, affine=False), (1, 4, 2, 7)),
        (nn.BatchNorm2d(4, track_running_stats=False), (2, 4, 1, 1)),
        (nn.BatchNorm3d(4, momentum=0.5), (2, 4, 2, 3, 2)),
        (nn.SyncBatchNorm(4), (3, 4, 2)),
    ],
    ids=str,
)
def test_kinds_of_norm(norm, shape):
    stock, converted = pair(nn.Sequential(norm, nn.ReLU()))
    assert_same(stock, converted, images(*shape))
    assert fused(converted) == {"0": "relu"}


def test_transposed_sequence_can_be_viewed_as_before():
    stock, converted = pair(nn.Sequential(nn.BatchNorm1d(4), nn.ReLU()))
    assert_same(stock, converted, images(3, 5, 4), lambda m, x: m(x.transpose(1, 2)).view(-1))
