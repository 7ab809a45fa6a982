"""What runs on a stock model still runs, and gives the same results."""

import contextlib
import dataclasses
import itertools
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from tests.rewrite.same import Parts, assert_close, assert_same, conv, fused, images, network, pair


def test_statistics_are_current_before_the_activation():
    def forward(self, x):
        y = self.bn(x)
        seen = self.bn.running_mean.clone()
        return F.relu(y), seen

    assert_same(*pair(network(forward)), backward=False)


def test_waits_across_plain_code():
    def forward(self, x):
        y = self.bn(x)
        n, c = x.shape[:2]
        if hasattr(self, "absent") or not isinstance(self.conv, nn.Conv2d) or n * c < 0:
            return y
        for number, (_, layer) in enumerate(self.table.items()):
            assert number in range(len(self.table)) and x.size(0) == n
            y = layer(y)
        return y

    model = network(forward)
    model.table = nn.ModuleDict({"act": nn.ReLU()})
    stock, converted = pair(model)
    assert_same(stock, converted)
    assert fused(converted)["bn"] == "relu"


def into_its_input(self, x):
    buffer = x.clone()
    y = self.bn(buffer)
    torch.cat([x[:, 2:], x[:, :2]], 1, out=buffer)
    return y + self.bn2(buffer)


def over_a_generator(self, x):
    def tiles():
        buffer = torch.empty_like(x)
        for scale in (1, 3):
            yield buffer.copy_(x * scale)

    total = torch.zeros_like(x)
    for tile in tiles():
        total = self.bn(tile) + total
    return total


class Scribbler(nn.Conv2d):
    def _conv_forward(self, x, *rest):
        return super()._conv_forward(x.mul_(2), *rest)


def beside_a_subclass_of_a_known_layer(self, x):
    y = self.bn(x)
    return self.scribbler(x) * F.relu(y)


@contextlib.contextmanager
def forgiving():
    with contextlib.suppress(IndexError):
        yield


def after_a_swallowed_error(self, x):
    with forgiving():
        y = self.bn(x)
        y = F.relu(y)[99]
    return y


@pytest.mark.parametrize(
    "forward",
    [into_its_input, over_a_generator, beside_a_subclass_of_a_known_layer, after_a_swallowed_error],
)
def test_runs_in_time(forward):
    model = network(forward)
    model.scribbler = Scribbler(4, 4, 1)
    assert_same(*pair(model), backward=False)


class Jacobian(nn.Module):
    def forward(self, y):
        return torch.func.jacrev(torch.tanh)(y.mean((0, 2, 3)))


@pytest.mark.parametrize("hooked", [False, True])
def test_function_transform_inside_forward(hooked):
    models = pair(nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU(), conv(), Jacobian()))
    for model in models if hooked else ():
        model[3].register_forward_hook(lambda _, __, y: y * torch.func.grad(torch.sum)(y))
    assert_same(*models)


class OldStyleNorm(nn.BatchNorm2d):
    def forward(self, x):
        return super(self.__class__, self).forward(x)


def test_norm_that_names_its_own_class():
    stock, converted = pair(nn.Sequential(OldStyleNorm(4), nn.BatchNorm2d(4)))
    assert_same(stock, converted)
    assert fused(converted) == {"0": "identity", "1": "identity"}


LAYOUTS = [
    lambda x: x,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.transpose(2, 3),
    lambda x: x[..., :1, :1].expand_as(x),
    lambda x: x[:1].expand_as(x),
    lambda x: x[..., :1, :1],
    lambda x: x[:, :, ::2],
    lambda x: x.permute(2, 1, 0, 3),
    lambda x: x.mean((2, 3), keepdim=True).expand_as(x),
    lambda x: x[..., :1, :1].clone(memory_format=torch.channels_last),
]


def test_output_has_stocks_strides():
    models = pair(nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), nn.Upsample(scale_factor=2)))
    for first, second in itertools.product(LAYOUTS, repeat=2):
        x = second(first(images()))
        if x.numel() > 4:
            assert len({model(x).stride() for model in models}) == 1, (x.shape, x.stride())


@pytest.mark.parametrize("training", [True, False])
def test_eps_of_zero_as_stock(training):
    outcomes = []
    for model in pair(nn.Sequential(nn.BatchNorm2d(4, eps=0), nn.ReLU())):
        try:
            outcomes.append(model.train(training)(images()).shape)
        except ValueError as error:
            outcomes.append(str(error))
    assert outcomes[0] == outcomes[1]


def test_norm_with_no_tensors_takes_any_channels():
    norm = nn.BatchNorm2d(7, affine=False, track_running_stats=False)
    assert_same(*pair(nn.Sequential(norm, nn.ReLU(), conv())))


def test_saving_inside_a_with_block_of_any_kind():
    class Timed(Parts):
        def forward(self, x):
            with forgiving():
                return self.unit(x)

    model = Timed()
    model.unit = nn.Sequential(nn.BatchNorm2d(4), nn.ReLU(), conv())
    stock, converted = pair(model)
    assert_same(stock, converted)
    assert fused(converted)["unit.0"] == "relu"


def test_frozen_transformer_keeps_its_fast_path():
    def forward(self, x):
        tokens = F.relu(self.bn(x)).flatten(2).transpose(1, 2)
        with torch.no_grad():
            padding = torch.arange(30) >= torch.tensor([[30], [20], [9]])
            pooled = self.encoder.eval()(tokens.detach(), src_key_padding_mask=padding).mean(1)
        return tokens * pooled[:, None]

    model = network(forward)
    model.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    with warnings.catch_warnings(action="ignore"):  # nested tensors are a prototype
        assert_same(*pair(model))


@dataclasses.dataclass(frozen=True)
class Refusal(Exception):
    pass


def test_error_leaves_the_statistics_as_stock_does():
    def forward(self, x):
        with torch.enable_grad():
            y = self.bn(x)
            assert x.dim() == 3
        return F.relu(y)

    def refusing(self, x):
        with torch.enable_grad():
            raise Refusal

    x, models = images(), pair(network(forward))
    for model in models:
        with pytest.raises(AssertionError):
            model(x)
    assert_close(*(model.state_dict() for model in models))
    with pytest.raises(Refusal):
        abnkit.convert(network(refusing))(x)


def test_arguments_that_contain_themselves():
    def forward(self, x):
        y = self.bn(x)
        return F.relu(y) * len(self.tree) * self.count(self.tree)

    model = network(forward)
    model.tree, model.count = {}, lambda tree: len(tree)
    model.tree["parent"] = model.tree
    assert_same(*pair(model))
