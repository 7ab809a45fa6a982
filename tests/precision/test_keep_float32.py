import copy
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.common.measure import relative_error
from abnkit.precision import Policy, keep_float32
from tests.precision.models import Apply, Attention, attention_network


def autocast():
    return torch.autocast("cpu", torch.float16)


def step(model, x):
    model.zero_grad()
    with autocast():
        out = model(x)
    out.double().sin().mean().backward()
    return [out, *(p.grad for p in model.parameters())]


def saved_and_loaded(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model,
        copy.deepcopy,
        saved_and_loaded,
        pytest.param(abnkit.convert, marks=pytest.mark.filterwarnings("ignore:.*nothing to save")),
        pytest.param(lambda m: torch.compile(m, backend="aot_eager"), marks=pytest.mark.slow),
    ],
)
def test_cures_an_overflow_under_autocast(change):
    model, x = attention_network(gain=400), torch.randn(4, 6, 8)
    exact, keys = step(copy.deepcopy(model).double(), x.double()), list(model.state_dict())
    assert not step(model, x)[0].isfinite().all()
    assert keep_float32(model, ["2"]) is model and list(model.state_dict()) == keys
    results = step(change(model), x)
    assert results[0].dtype == torch.float16  # autocast is on again after the module
    assert relative_error(results[:1], exact[:1]) < 2e-3 and all(
        g.isfinite().all() for g in results
    )


@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint(reentrant):
    model, x = keep_float32(attention_network(400), "2"), torch.randn(4, 6, 8, requires_grad=True)
    wrapped = Apply(lambda x: checkpoint(model, x, use_reentrant=reentrant))
    wrapped.inner = model
    assert all(map(torch.equal, step(model, x), step(wrapped, x)))


def test_a_converted_models_norm_and_block():
    model = nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2), nn.ReLU(), nn.Conv1d(2, 2, 1))
    nn.init.constant_(model[0].weight, 1e5)
    x = torch.randn(4, 2, 8)
    exact = copy.deepcopy(model).double()(x.double())
    with autocast():
        out = keep_float32(abnkit.convert(model), "0")(x)
    assert relative_error([out], [exact]) < 2e-3


def large_then_normalised():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 2))
    model[1].weight.data *= 1e5
    return model


@pytest.mark.parametrize("order", ["half", "policy first", "policy last", "one by one"])
def test_a_16_bit_model_and_revert(order):
    model, x = large_then_normalised(), torch.randn(16, 8) * 4
    exact = copy.deepcopy(model).double()(x.double())
    cast = Policy("O2").prepare if "policy" in order else nn.Module.half
    plain = cast(copy.deepcopy(model))
    if order == "policy last":
        cast(keep_float32(model, "[12]"))
    elif order == "one by one":
        keep_float32(keep_float32(cast(model), "2"), ["1", "2"])
    else:
        keep_float32(cast(model), ["1", "2"])
    assert not plain(x.half()).isfinite().all()
    assert relative_error([model(x.half())], [exact]) < 5e-3
    abnkit.revert(model)
    assert [p.dtype for p in model.parameters()] == [p.dtype for p in plain.parameters()]
    assert torch.equal(model(x.half() / 99), plain(x.half() / 99))


def test_revert_leaves_nothing_behind():
    model, x = attention_network(400), torch.randn(4, 6, 8)
    before = [set(vars(module)) for module in model.modules()]
    abnkit.revert(saved := saved_and_loaded(keep_float32(keep_float32(model, "2.qk"), "2")))
    for reverted in (saved, abnkit.revert(model)):
        assert [set(vars(module)) for module in reverted.modules()] == before
        assert not any(m._forward_hooks or m._forward_pre_hooks for m in reverted.modules())
        assert not step(reverted, x)[0].isfinite().all()


def test_revert_does_not_round_a_statistic_to_infinity():
    model = keep_float32(nn.Sequential(nn.BatchNorm1d(1)).half(), "0")
    model(torch.tensor([[-2e3], [2e3]]).half())
    with pytest.warns(UserWarning, match="outgrown"):
        assert abnkit.revert(model)[0].running_var.isfinite()


def test_an_error_inside_leaves_autocast_on():
    model = keep_float32(nn.Sequential(nn.Linear(3, 3)), "0")
    with autocast():
        with pytest.raises(RuntimeError, match="shapes"):
            model(torch.ones(2))
        assert torch.is_autocast_enabled("cpu")


def test_a_list_of_modules_stands_for_its_members():
    model = nn.ModuleDict({"blocks": nn.ModuleList([Attention(400)])})
    keep_float32(model, "blocks")
    with autocast():
        assert model["blocks"][0](torch.randn(2, 6, 8)).isfinite().all()


@pytest.mark.parametrize(
    ("names", "error", "message"),
    [
        (["0", "2.kq"], ValueError, "no module matches '2.kq'. Did you mean '2.qk'"),
        ("qk", ValueError, "Did you mean '2.qk'"),
        ("*.attn", ValueError, "no module matches"),
        ([2], TypeError, "names"),
        (None, TypeError, "names"),
        ("0", ValueError, "'3' shares a 16-bit weight"),
    ],
)
def test_bad_names_change_nothing(names, error, message):
    model = attention_network(1).half()
    model[3].weight = model[0].weight
    with pytest.raises(error, match=message):
        keep_float32(model, names)
    assert {p.dtype for p in model.parameters()} == {torch.float16}
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("change", [lambda model: model, copy.deepcopy, saved_and_loaded])
@pytest.mark.parametrize("cast", [nn.Module.bfloat16, lambda model: model.to(torch.bfloat16)])
def test_a_later_cast_leaves_weights_and_buffers_alone(change, cast):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model(x := torch.randn(8, 4))
    variance = model[1].running_var.clone()
    model = cast(change(keep_float32(model, "1")))
    assert torch.equal(model[1].running_var, variance)
    assert model(x.bfloat16()).dtype == torch.bfloat16
    assert {p.dtype for p in abnkit.revert(model).parameters()} == {torch.bfloat16}


def test_a_policy_leaves_a_kept_norm_of_a_converted_model_alone():
    model = abnkit.convert(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU()))
    nn.init.constant_(model[1].weight, 1.0001)
    Policy("O3").prepare(keep_float32(model, "1"))(torch.randn(8, 4).half())
    assert torch.equal(model[1].weight, torch.full((4,), 1.0001))


def test_a_shared_weight_that_is_cast_later_is_explained():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    with pytest.raises(RuntimeError, match="shares that weight"):
        keep_float32(model, "0").half()(torch.ones(2).half())


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(2, 2)

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        return self.encoder(x) @ x.T


@pytest.mark.parametrize("change", [lambda model: model, copy.deepcopy, saved_and_loaded])
def test_it_holds_in_other_methods_and_in_a_part_that_is_called_directly(change):
    model, x = Coder(), torch.randn(3, 2) * 1e6
    expected = model.encode(x), model.encoder(x)
    model = change(keep_float32(model, ""))
    with autocast():
        assert all(map(torch.equal, (model.encode(x), model.encoder(x)), expected))
        assert torch.is_autocast_enabled("cpu")


def test_a_replica_calls_its_own_methods_and_a_deleted_model_is_freed_at_once():
    model, x = keep_float32(Coder(), ""), torch.randn(3, 2)
    replica = model._replicate_for_data_parallel()
    replica.encoder = nn.Identity()
    assert torch.equal(replica(x), x @ x.T)
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize("converts_first", [False, True])
def test_a_converted_norm_stays_float32_through_a_cast(converts_first):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU())
    changes = [abnkit.convert, lambda model: abnkit.keep_float32(model, "1")]
    for change in changes if converts_first else reversed(changes):
        change(model)
    out = model.half()(torch.randn(8, 4).half())
    assert (out.dtype, model[1].weight.dtype) == (torch.float16, torch.float32)
