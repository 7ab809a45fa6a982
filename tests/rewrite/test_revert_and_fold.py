import copy
import functools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from tests.rewrite.same import (
    Block,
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


def assert_exports_stock_ops(model, x):
    program = torch.export.export(model.eval(), (x,))
    targets = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert targets and not any("abnkit" in target for target in targets)
    assert_close(program.module()(x), model(x))
    return targets


def norms_in(model):
    return [name for name, module in model.named_modules() if hasattr(module, "running_mean")]


def test_revert_leaves_no_trace():
    stock, converted = pair(blocks(), strategy="inplace", sync=True)
    assert_same(stock, converted)
    assert abnkit.revert(converted) is converted
    for module, original in zip(converted.modules(), stock.modules(), strict=True):
        assert type(module) is type(original) and set(vars(module)) == set(vars(original))
    assert b"abnkit" not in pickle.dumps(converted)
    assert_same(stock, converted)
    assert_exports_stock_ops(converted, images())


def test_converted_model_exports_as_it_is():
    assert_exports_stock_ops(pair(blocks())[1], images())


LAYERS = [
    abnkit.ABN(4, activation="mish", momentum=None),
    abnkit.ABN(4, activation="identity", affine=False),
    abnkit.ABN(4, activation="relu6", track_running_stats=False),
    abnkit.InPlaceABN(4, activation_param=0.3),
    abnkit.InPlaceABNSync(4, activation="elu"),
    abnkit.compat.InPlaceABN(4),
]


class Residual(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.conv, self.bn = conv(), layer

    def forward(self, x):
        return self.bn(self.conv(x), residual=x)


@pytest.mark.parametrize("layer", LAYERS, ids=repr)
@pytest.mark.parametrize("build", [Residual, lambda layer: nn.Sequential(conv(), layer, conv())])
def test_abnkits_layers(build, layer):
    model = scrambled(build(copy.deepcopy(layer)))
    reverted = copy.deepcopy(model)
    parameters = list(reverted.parameters())
    abnkit.revert(reverted)
    assert list(reverted.state_dict()) == list(model.state_dict())
    assert all(a is b for a, b in zip(reverted.parameters(), parameters, strict=True))
    assert not any(isinstance(module, abnkit.ABN) for module in reverted.modules())
    assert build is Residual or b"abnkit" not in pickle.dumps(reverted)
    for training in (True, True, False):
        x = images()
        got, expected = (step(m.train(training), x) for m in (reverted, model))
        for part in ("outputs", "input gradient"):
            assert_close(got[part], expected[part])
    folded = abnkit.fold(model)
    assert len(norms_in(folded)) == (not layer.track_running_stats)
    assert_close(folded(x), model(x))


def test_layers_export_after_revert_and_fold():
    model = scrambled(Residual(abnkit.InPlaceABN(4)))
    assert not any(
        "batch_norm" in op for op in assert_exports_stock_ops(abnkit.fold(model), images())
    )
    assert_exports_stock_ops(abnkit.revert(model), images())


def test_revert_keeps_the_indices_that_the_model_uses():
    def forward(self, x):
        return self.layers[2](self.layers[:2](x))

    model = network(forward)
    model.layers = nn.Sequential(conv(), abnkit.ABN(4), conv())
    x = images()
    assert_close(abnkit.revert(copy.deepcopy(scrambled(model)))(x), model(x))


def test_revert_refuses_a_layer_with_its_own_forward():
    class Doubled(abnkit.ABN):
        def forward(self, x):
            return 2 * super().forward(x)

    model = abnkit.convert(blocks().append(Doubled(4)))
    with pytest.raises(TypeError, match="cannot replace 3: Doubled has its own forward"):
        abnkit.revert(model)
    assert fused(model)


def test_revert_takes_a_norm_that_was_parametrized_since():
    models = pair(blocks())
    for model in models:
        nn.utils.parametrize.register_parametrization(model[0].bn, "weight", nn.Tanh())
    assert_same(models[0], abnkit.revert(models[1]))
    assert not fused(models[1])


@pytest.mark.parametrize("convert_first", [False, True])
def test_fold_is_a_stock_copy(convert_first):
    model = pair(blocks())[convert_first]
    state, classes = copy.deepcopy(model.state_dict()), [type(m) for m in model.modules()]
    folded = abnkit.fold(model)
    assert model.training and classes == [type(m) for m in model.modules()]
    assert_close(model.state_dict(), state)
    assert not norms_in(folded) and type(folded[0]) is Block and not folded.training
    assert b"abnkit" not in pickle.dumps(folded)
    assert_close(folded(x := images()), model.eval()(x))


@pytest.mark.parametrize(
    ("layer", "norm", "shape", "stays"),
    [
        (nn.Conv1d(4, 6, 3, groups=2), nn.BatchNorm1d(6, affine=False), (2, 4, 7), False),
        (nn.Conv3d(4, 2, 1), nn.SyncBatchNorm(2), (2, 4, 2, 3, 2), False),
        (nn.ConvTranspose2d(4, 6, 2, groups=2), nn.BatchNorm2d(6), (2, 4, 3, 3), False),
        (nn.Linear(4, 4), nn.BatchNorm1d(4), (2, 4, 4), True),  # they act on different dimensions
        (conv(), nn.BatchNorm2d(4, track_running_stats=False), (2, 4, 3, 3), True),
    ],
)
def test_fold_kinds_of_layer(layer, norm, shape, stays):
    model, x = scrambled(nn.Sequential(layer, norm)).eval(), images(*shape)
    assert_close((folded := abnkit.fold(model))(x), model(x))
    assert len(norms_in(folded)) == stays


def second_reader(self, x):
    y = self.conv(x)
    return self.bn(y) + y


def conv_used_alone_too(self, x):
    return self.bn(self.conv(x)) + self.conv(x)


def norm_of_two_convs(self, x):
    return self.bn(self.conv(x)) + self.bn(self.conv2(x))


def weight_read_directly(self, x):
    return self.bn(self.conv(x)) + F.conv2d(x, self.conv.weight, padding=1)


def norm_attribute_read(self, x):
    return self.bn(self.conv(x)) * self.bn.eps


def returned_early_by_value(self, x):
    y = self.conv(x)
    if x.abs().sum() > 0:
        return y
    return self.bn(y)


def returned_early_by_argument(self, x, raw=False):
    y = self.conv(x)
    if raw:
        return y
    return self.bn(y)


def sequence_tapped(self, x):
    if x.abs().sum() > 0:
        return self.unit[0](x)
    return self.unit(x)


def reached_from_above(self, x):
    return self.block.conv(x) if x.abs().sum() > 0 else self.block(x)


@pytest.mark.parametrize(
    "forward",
    [
        second_reader,
        conv_used_alone_too,
        norm_of_two_convs,
        weight_read_directly,
        norm_attribute_read,
        returned_early_by_value,
        returned_early_by_argument,
        sequence_tapped,
        reached_from_above,
    ],
)
def test_fold_leaves_what_it_would_change(forward):
    model = network(forward)
    model.unit, model.block = nn.Sequential(conv(), nn.BatchNorm2d(4)), Block()
    arguments = (images(), True)[: forward.__code__.co_argcount - 1]
    assert_close(abnkit.fold(scrambled(model))(*arguments), model.eval()(*arguments))


def test_fold_with_branches_shared_weights_and_hooks(monkeypatch):
    monkeypatch.setattr(nn.Module, "added_by_a_library", lambda self: None, raising=False)

    def forward(self, x):
        if x.sum() > 1e9:
            x = x * 2
        x = self.conv(x)
        if self.bn is not None:
            x = self.bn(x)
        return self.unit(self.bn2(self.conv2(x)))

    model = network(forward)
    model.unit = nn.Sequential(conv(), nn.BatchNorm2d(4))
    model.unit[0].weight = model.conv2.weight = model.conv.weight
    model.conv2.register_forward_hook(lambda _, __, out: out + 1)
    folded = abnkit.fold(scrambled(model))
    assert norms_in(folded) == ["bn2"]
    assert_close(folded(x := images()), model.eval()(x))


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = conv(), nn.BatchNorm2d(4)
        self.layers, self.calls = [self.conv, self.bn], 0

    def forward(self, x):
        return F.relu(self.bn(self.conv(x)))


def adds_between(self, x):
    return self.bn(self.conv(x) + x)


def affinity(self, x):
    return self.conv(x)


def init_state(self, x):
    self.state = self.conv(x)


def by_its_weight(self, x):
    return F.conv2d(x, self.conv.weight) if x.shape[-1] > 4 else x


def _first_of(model, x):
    return next(model.children())(x)


def by_a_helper(self, x):
    return _first_of(self, x)


def by_name(self, x, name="conv"):
    return getattr(self, name)(x)


def by_a_list(self, x):
    return [layer(x) for layer in self.layers[:1]]


def by_a_lambda(self, x):
    return (lambda model: model.conv(x))(self)


def twice_and_in_place(self, x):
    y = self.conv(x)
    return self.bn(y).relu_() + self.bn(y)


def by_its_type(self, x):
    return x * sum(isinstance(module, nn.BatchNorm2d) for module in self.children())


def tapped_in_a_loop(self, x):
    for number, layer in enumerate(self.layers):
        x = layer(x)
        if number == x.dim() - 4:
            break
    return x


def after_an_error(self, x):
    try:
        x = self.conv(x)
        x = self.bn(x)[9]
        x = self.bn(x)
    except IndexError:
        pass
    return x


def from_the_second_call(self, x):
    self.calls += 1
    return self.conv(x) if self.calls > 1 else self.bn(self.conv(x))


def _with_skip(method):
    return functools.wraps(method)(lambda self, x: method(self, x) + x)


@_with_skip
def _decorated_conv(self, x):
    return self.conv(x)


def by_a_decorator(self, x):
    return self.bn(_decorated_conv(self, x))


def stores_a_tied_decoding(self, x):
    self.last = F.conv_transpose2d(x, self.conv.weight, padding=1)
    return self.last


def by_a_late_closure(self, x):
    raw = False

    def run():
        return self.conv(x) if raw else x

    raw = True
    return run()


def without_source():
    exec("def method(self, x):\n while True:\n  return self.conv(x)", names := {})
    return names["method"]


@pytest.mark.parametrize("name", ["forward", "other"])
@pytest.mark.parametrize(
    "method",
    [
        *(adds_between, second_reader, affinity, init_state, by_its_weight, by_a_helper, by_name),
        *(by_a_list, by_a_lambda, twice_and_in_place, by_its_type, tapped_in_a_loop),
        *(after_an_error, from_the_second_call, without_source(), by_a_decorator),
        *(stores_a_tied_decoding, by_a_late_closure),
    ],
    ids=lambda method: method.__name__,
)
def test_fold_sees_every_method_and_path(method, name):
    body = {"normal": Pair.forward, name: method}
    model = scrambled(nn.Sequential(type("Custom", (Pair,), body)(), conv(), nn.BatchNorm2d(4)))
    folded, x = abnkit.fold(model.eval()), images()
    assert norms_in(folded) == ["0.bn"]
    for _ in range(2):
        assert_close(*(getattr(each[0], name)(x) for each in (folded, model)))


class Switched(Pair):
    taps = False

    def return_taps(self):
        self.taps = True

    def forward(self, x):
        return self.conv(x) if self.taps else super().forward(x)


class Called(Pair):
    def __call__(self, x):
        return super().__call__(x) + self.conv(x)


class Hooking(Pair):
    def watch(self, hook):
        self.conv.register_forward_hook(hook)


class Partial(Pair):
    tap = functools.partialmethod(by_name, name="conv")


@pytest.mark.parametrize("kind", [Switched, Called, Hooking, Partial])
def test_fold_sees_other_ways_in(kind):
    assert norms_in(abnkit.fold(kind())) == ["bn"]
    assert not norms_in(abnkit.fold(Pair()))


class Managed(Pair):
    def forward(self, x):
        with torch.no_grad():
            x = x.to(next(self.parameters()).device)
        for layer in self.layers:
            x = layer(x)
        return x

    def init_weights(self):
        nn.init.ones_(self.conv.weight)

    def freeze(self):
        for module in self.modules():
            if isinstance(module, nn.BatchNorm2d):
                module.weight.requires_grad = False
        return self

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

    def forward_features(self, x):
        return [self(x), self.bn(self.conv(x))]


def test_fold_is_not_stopped_by_methods_that_manage_the_model():
    model, x = scrambled(Managed()).eval(), images()
    folded = abnkit.fold(model)
    assert not norms_in(folded)
    assert_close(folded.forward_features(x), model.forward_features(x))
