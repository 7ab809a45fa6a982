"""A converted model is still the user's model."""

import copy
import inspect
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.optim import swa_utils

import abnkit
from abnkit.rewrite import forwards
from tests.rewrite.same import (
    STRATEGIES,
    Block,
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

ALL_FUSED = {"0.bn": "leaky_relu", "0.bn2": "add relu", "1.bn": "leaky_relu", "1.bn2": "add relu"}


def test_keeps_modules_parameters_keys_and_flags():
    model = scrambled(blocks())
    model[0].unused = nn.Sequential(nn.BatchNorm1d(3), nn.ReLU())
    model[1].bn.requires_grad_(False).eval()
    stock, modules = copy.deepcopy(model), dict(model.named_modules())
    tensors = model.state_dict(keep_vars=True)
    optimizers = [torch.optim.SGD(m.parameters(), lr=0.1) for m in (model, stock)]

    assert abnkit.convert(model) is model
    assert dict(model.named_modules()) == modules and repr(model) == repr(stock)
    assert list(model.state_dict()) == list(tensors)
    assert all(t is tensors[key] for key, t in model.state_dict(keep_vars=True).items())
    assert [*map(type, model.modules())] == [*map(type, stock.modules())]
    assert inspect.signature(model[0].forward) == inspect.signature(stock[0].forward)
    for x in (images(), images(2, 4, 9, 3)):
        assert_close(step(model, x), step(stock, x))
        for optimizer in optimizers:
            optimizer.step()
    assert_close(model.state_dict(), stock.state_dict())
    stock.load_state_dict(model.state_dict())
    model.load_state_dict(stock.state_dict())


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("name", ["0.conv", "0.bn", "0.leaky", "0.bn2", "0.relu", "0", ""])
@pytest.mark.parametrize("kind", ["forward_hook", "forward_pre_hook"])
def test_hook_added_later_sees_the_same_values(kind, name, strategy):
    models, seen = pair(blocks(), strategy=strategy), ([], [])
    models[1](images())
    models[1].load_state_dict(models[0].state_dict())
    for model, values in zip(models, seen, strict=True):
        register = getattr(model.get_submodule(name), f"register_{kind}")
        handle = register(lambda _, inputs, *out, values=values: values.extend([*inputs, *out]))
    assert_same(*models)
    assert seen[0]
    assert_close(*seen)  # kept without a copy, so this also shows what was overwritten
    handle.remove()
    models[1](images())
    assert fused(models[1]) == ALL_FUSED


def test_hooks_that_replace_values_or_watch_gradients():
    models, seen = pair(nn.Sequential(*(m for _ in "ab" for m in _unit()))), ([], [])
    for model, values in zip(models, seen, strict=True):
        model[1].register_forward_hook(lambda _, __, out: out * 2)
        model[4].register_full_backward_hook(lambda *grads, v=values: v.append(grads[1:]))
    assert_same(*models)
    assert seen[0]
    assert_close(*seen)


def _unit():
    return nn.Sequential(conv(), nn.BatchNorm2d(4), nn.ReLU())


def test_global_hook_sees_every_module():
    stock, converted = pair(blocks())
    x, seen = images(), []
    with nn.modules.module.register_module_forward_hook(lambda *call: seen.append(call[2].clone())):
        stock(x)
        count = len(seen)
        converted(x)
    assert_close(seen[count:], seen[:count])


class WithMethods(Block):
    def before_activation(self, x):
        return self.bn(self.conv(x))


@pytest.mark.parametrize(
    "run",
    [
        lambda m, x: m[0].before_activation(x),
        lambda m, x: m[0].bn(x),
        lambda m, x: m[0].bn.forward(input=x),
        lambda m, x: m[0](x=x),
        lambda m, x: m[1][:2](x),
        lambda m, x: m[1][1:](x),
    ],
)
def test_parts_called_directly(run):
    assert_same(*pair(nn.Sequential(WithMethods(), _unit()), strategy="inplace"), run=run)


@pytest.mark.parametrize(
    "change",
    [
        lambda m: setattr(m[0].leaky, "negative_slope", 0.7),
        lambda m: setattr(m[0], "relu", nn.Tanh()),
        lambda m: setattr(m[0], "bn", nn.BatchNorm2d(4).double()),
        lambda m: setattr(m[0], "bn", type(m[0].bn)(4, dtype=torch.float64)),
        lambda m: setattr(m[0].bn, "eps", 0.5),
        lambda m: setattr(m[0].bn, "momentum", None),
        lambda m: setattr(m[0].bn, "track_running_stats", False),
        lambda m: vars(m[0].bn)["_buffers"].update(running_mean=None, running_var=None),
        lambda m: setattr(m[0].leaky, "forward", torch.sin),
        lambda m: setattr(m[0], "forward", m[0].conv),
        lambda m: m.insert(1, nn.SiLU()),
        lambda m: m[0].bn.reset_parameters(),
        lambda m: nn.utils.parametrize.register_parametrization(m[0].bn, "weight", nn.Tanh()),
    ],
)
def test_changes_after_convert_take_effect(change):
    models = pair(blocks())
    assert_same(*models)
    for model in models:
        change(model)
    assert_same(*models)


def test_patching_the_class_takes_effect(monkeypatch):
    models = pair(blocks())
    assert_same(*models)
    monkeypatch.setattr(Block, "forward", WithMethods.before_activation)
    assert_same(*models)


def test_modules_shared_between_parents():
    model = blocks()
    model[1].bn, model[1].conv = model[0].bn2, model[0].conv
    assert_same(*pair(nn.Sequential(model, model[0]), strategy="inplace"))


def _saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), _saved_and_loaded]
)
def test_copies_are_converted_and_independent(clone):
    stock, converted = pair(blocks(), strategy="inplace", sync=True)
    before, twin = copy.deepcopy(converted.state_dict()), clone(converted)
    assert_same(stock, twin)
    assert fused(twin) == ALL_FUSED
    assert_close(converted.state_dict(), before)


def test_second_convert_replaces_the_settings():
    stock, converted = pair(blocks(), strategy="inplace", sync=True)
    classes = [type(module) for module in converted.modules()]
    abnkit.convert(converted)
    assert [type(module) for module in converted.modules()] == classes
    assert_same(stock, converted)
    assert {(s.method, s.sync) for s in abnkit.summary(converted).sites} == {("recompute", False)}


def test_converted_part_of_a_stock_model():
    stock = scrambled(blocks())
    model = copy.deepcopy(stock)
    abnkit.convert(model[1])
    assert_same(stock, model)
    assert fused(model) == {"1.bn": "leaky_relu", "1.bn2": "add relu"}


def test_update_bn():
    models, loader = pair(blocks()), [images() for _ in range(3)]
    for model in models:
        swa_utils.update_bn(loader, model)
    assert_close(*(model.state_dict() for model in models))


class NormAct(nn.BatchNorm2d):
    def forward(self, x, skip=None):
        y = super().forward(x)
        return F.relu(y if skip is None else y + skip)


class FunctionalNormAct(nn.BatchNorm2d):
    def forward(self, x):
        statistics = self.running_mean, self.running_var
        return F.silu(F.batch_norm(x, *statistics, self.weight, self.bias, self.training, 0.3))


class Frozen(nn.BatchNorm2d):
    def forward(self, x):
        return x * self.running_var.rsqrt()[:, None, None]


class Ghost(nn.BatchNorm2d):
    def forward(self, x):
        return F.batch_norm(x.view(1, -1, *x.shape[2:]), None, None, training=True).view(x.shape)


class OnlyInit(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels, eps=0.01)


@pytest.mark.parametrize(
    ("norm", "expected"),
    [
        (NormAct, "relu"),
        (FunctionalNormAct, "silu"),
        (OnlyInit, "elu"),
        (Frozen, None),
        (Ghost, None),
    ],
)
def test_subclasses_of_batch_norm(norm, expected):
    stock, converted = pair(nn.Sequential(conv(), norm(4), nn.ELU(), conv()))
    assert_same(stock, pickle.loads(pickle.dumps(converted)))
    converted(images())
    assert type(converted[1]) is norm and fused(converted) == {"1": expected}
    assert converted.bfloat16()(images().bfloat16()).dtype == torch.bfloat16


def test_decorated_forward_with_a_closure():
    def doubled(forward):
        return lambda self, *args: forward(self, *args) * 2

    def logged(forward):
        def wrapper(self, *args, **kwargs):
            calls.append(len(args))
            return forward(self, *args, **kwargs)

        return wrapper

    calls = []
    for decorate in (logged, torch.enable_grad()):
        stock, converted = pair(network(decorate(Block.forward)))
        assert_same(stock, converted)
        assert fused(converted)["bn2"] == "add relu"
    assert calls == [1] * 12
    assert_same(*pair(network(doubled(Block.forward))))


def test_graph_module_as_source_and_as_result():
    stock = scrambled(blocks())
    traced = abnkit.convert(fx.symbolic_trace(copy.deepcopy(stock)))
    assert_close(step(traced, x := images())["outputs"], step(copy.deepcopy(stock), x)["outputs"])
    assert fused(traced) == ALL_FUSED
    retraced = fx.symbolic_trace(abnkit.convert(copy.deepcopy(stock)))
    assert retraced.code == fx.symbolic_trace(stock).code


@pytest.mark.parametrize("cast", [nn.Module.half, nn.Module.bfloat16])
@pytest.mark.parametrize("cast_first", [False, True])
def test_statistics_stay_float32(cast, cast_first):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.ReLU())
    model = abnkit.convert(cast(model)) if cast_first else cast(abnkit.convert(model))
    x = (1000 * torch.randn(64, 4)).to(model[0].weight.dtype)
    assert model(x).dtype == x.dtype
    torch.testing.assert_close(model[0].running_var, 0.9 + 0.1 * x.float().var(0))
    assert abnkit.revert(model).eval()(x).dtype == x.dtype


def test_non_finite_batch_is_left_out():
    model = abnkit.convert(_unit())
    model(torch.full((2, 4, 3, 3), torch.inf))
    assert model[1].skipped_batches == 1 and model[1].running_var.eq(1).all()


def test_built_on_the_meta_device():
    stock = scrambled(blocks())
    with torch.device("meta"):
        converted = abnkit.convert(blocks()).double()
    converted.to_empty(device="cpu").load_state_dict(stock.state_dict())
    assert_same(stock, converted)
    assert converted[0].bn.skipped_batches == 0


def test_inference_mode_and_tensor_subclasses():
    class Tagged(torch.Tensor):
        pass

    stock, converted = pair(blocks(), strategy="inplace")
    x = images()
    with torch.inference_mode():
        assert_close(converted(x), stock(x))
    out = converted(x.as_subclass(Tagged))
    assert type(out) is Tagged
    assert_close(out.as_subclass(torch.Tensor), stock(x))
    assert_close(converted.state_dict(), stock.state_dict())


def _adds_its_argument(self, x, skip):
    return F.relu(self.bn(x) + skip)


def test_residual_from_inference_mode():
    with torch.inference_mode():
        skip = images()
    assert_same(*pair(network(_adds_its_argument)), run=lambda model, x: model(x, skip))


@pytest.mark.parametrize("write", [lambda t: t.mul_(-2), lambda t: t.data.neg_()])
def test_residual_that_the_caller_modifies(write):
    def run(model, x):
        out = model(x, skip := x.detach().cos())
        write(skip)
        return out

    assert_same(*pair(network(_adds_its_argument)), run=run)


def test_errors_point_at_the_users_line():
    model = abnkit.convert(blocks())
    with pytest.raises(ValueError, match="expected 4D input") as caught:
        model(torch.randn(4, 5, 6))
    assert any("self.leaky(self.bn(self.conv(x)))" in str(e.statement) for e in caught.traceback)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"strategy": "fast"}, ValueError, "strategy must be one of"),
        ({"bits": 3}, ValueError, "bits"),
        ({"sync": "yes"}, TypeError, "sync must be"),
        ({"sync": True}, ValueError, "cannot synchronise 3, as it is lazy"),
    ],
)
def test_bad_arguments_change_nothing(arguments, error, text):
    model = blocks().append(nn.LazyBatchNorm2d())
    with pytest.raises(error, match=text):
        abnkit.convert(model, **arguments)
    assert type(model) is nn.Sequential and not fused(model)


@pytest.mark.parametrize("name", ["convert", "revert", "fold", "summary"])
def test_only_modules(name):
    with pytest.raises(TypeError, match=f"abnkit.{name} takes a torch.nn.Module, got dict"):
        getattr(abnkit, name)({})


def test_failure_halfway_leaves_the_model_as_it_was(monkeypatch):
    model, configure = blocks().half(), forwards.add_norm_state

    def state():
        return [(type(m), set(vars(m)), [b.dtype for b in m.buffers()]) for m in model.modules()]

    def fail_at_the_last(norm, sync):
        configure(norm, sync)
        if norm is model[1].bn2:
            raise MemoryError

    before = state()
    monkeypatch.setattr(forwards, "add_norm_state", fail_at_the_last)
    with pytest.raises(MemoryError):
        abnkit.convert(model)
    assert state() == before


def test_class_that_refuses_subclasses():
    class Final(Parts):
        def __init_subclass__(cls):
            raise TypeError("final")

        def forward(self, x):
            return self.inner(self.bn(x))

    model = Final()
    model.inner = Block()
    stock, converted = pair(model)
    assert_same(stock, converted)
    assert fused(converted)["inner.bn2"] == "add relu"


def test_a_model_that_freezes_norms_by_their_exact_type():
    class Freezing(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            for module in self.modules():
                module.training &= type(module) is not nn.BatchNorm2d
            return self

    assert_same(*pair(Freezing(*_unit(), conv())))


def test_an_empty_batch_is_counted_as_stock_counts_it():
    models = pair(nn.Sequential(nn.BatchNorm2d(4, momentum=None), nn.ReLU()))
    for model in models:
        model(images(0, 4, 3, 3))
    assert_same(*models)


def test_sync_batch_norms_that_are_put_in_later_are_converted():
    stock, converted = pair(blocks())
    assert_same(stock, converted)
    nn.SyncBatchNorm.convert_sync_batchnorm(converted)
    assert_same(stock, converted)
    assert fused(converted) == ALL_FUSED and all(s.sync for s in abnkit.summary(converted).sites)
