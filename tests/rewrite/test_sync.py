"""`convert(sync=True)` synchronises every norm, or refuses and names it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from tests.rewrite.same import assert_close, assert_same, conv, images, network, pair


def explicit(self, x):
    return nn.BatchNorm2d.forward(self, x)


def by_keywords(self, x):
    return F.batch_norm(
        input=x,
        running_mean=self.running_mean,
        running_var=self.running_var,
        training=self.training,
    )


def slimmable(self, x):
    tensors = self.running_mean, self.running_var, self.weight, self.bias
    return F.batch_norm(x[:, :3], *(t[:3] for t in tensors), self.training)


def not_followed(self, x):
    try:
        return F.batch_norm(x, self.running_mean, self.running_var, training=self.training)
    finally:
        pass


def by_the_builtin(self, x):
    tensors = self.weight, self.bias, self.running_mean, self.running_var
    return torch.batch_norm(x, *tensors, self.training, 0.2, self.eps, False)


def with_instance_statistics(self, x):
    return (
        nn.BatchNorm2d.forward(self, x)
        * x.mean((2, 3), keepdim=True)
        * self.weight.view(1, -1).norm()
    )


def logging(self, x):
    y = nn.BatchNorm2d.forward(self, x)
    self.spread = y.detach().std()
    return y


def frozen(self, x):
    return F.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


def by_hand(self, x):
    return x - x.mean((0, 2, 3), keepdim=True)


def by_hand_transposed(self, x):
    return x / x.transpose(0, 1).flatten(1).std(1).view(1, -1, 1, 1)


def by_einsum(self, x):
    return x - torch.einsum("nchw->c", x).view(1, -1, 1, 1)


def reshaped(self, x):
    return F.batch_norm(x.reshape(1, -1, *x.shape[2:]), None, None, training=True).view(x.shape)


def model_with(forward, base=nn.BatchNorm2d):
    return nn.Sequential(conv(), type("Custom", (base,), {"forward": forward})(4), nn.ReLU())


@pytest.mark.parametrize("hooked", [False, True])
@pytest.mark.parametrize(
    "forward",
    [
        explicit,
        by_keywords,
        slimmable,
        not_followed,
        by_the_builtin,
        with_instance_statistics,
        logging,
        frozen,
    ],
)
def test_own_forward_synchronises(forward, hooked):
    stock, converted = pair(model_with(forward), sync=True)
    if hooked:
        converted[1].register_forward_hook(lambda *_: None)
    replicated = abnkit.DataParallel(converted, ["cpu"] * 2)
    assert_same(
        stock,
        converted,
        images(6, 4, 3, 3),
        lambda m, x: (m if m is stock else replicated.train(m.training))(x),
    )


@pytest.mark.parametrize(
    ("forward", "base"),
    [
        (by_hand, nn.BatchNorm2d),
        (by_hand_transposed, nn.BatchNorm2d),
        (by_einsum, nn.BatchNorm2d),
        (reshaped, nn.BatchNorm2d),
        (by_keywords, abnkit.ABN),
    ],
)
def test_statistics_that_would_stay_local_are_refused(forward, base):
    model = pair(model_with(forward, base), sync=True)[1]
    with pytest.raises(RuntimeError, match=r"Custom\(4\) at '1' cannot synchronise"):
        model(images(4, 4, 3, 3))
    model.eval()(images())


def test_parent_that_calls_the_function_on_a_norms_statistics():
    def forward(self, x):
        return F.batch_norm(x, self.bn.running_mean, self.bn.running_var, training=True)

    stock, converted = pair(network(forward), sync=True)
    replicated = abnkit.DataParallel(converted, ["cpu"] * 2)
    assert_close(replicated(x := images(6, 4, 3, 3)), stock(x))


def test_reverted_layer_is_refused():
    model = abnkit.revert(nn.Sequential(abnkit.ABN(4)))
    with pytest.raises(ValueError, match="cannot synchronise 0"):
        abnkit.convert(model, sync=True)
