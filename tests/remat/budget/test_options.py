"""What `budget` and `exclude` take, and what `summary` says of a plan."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import abnkit
from abnkit.remat.budgets import Budget, free_bytes, parse_budget
from tests.remat.budget.models import assert_steps_agree, batch, outcome, residual, train, twins
from tests.rewrite.same import assert_close, conv, fused

pytestmark = pytest.mark.filterwarnings("ignore:abnkit cannot meet")


def state_of(model):
    return [(type(module), sorted(vars(module))) for module in model.modules()]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        *((given, Budget("share", 0.25)) for given in (0.25, "0.25", " .25", np.float32(0.25))),
        *((given, Budget("bytes", 2**33)) for given in ("8GiB", "8 gib", "8G", 2**33, f"{2**33}")),
        *((1, Budget("share", 1)), ("500 MB", Budget("bytes", 5e8))),
        *((" MIN ", Budget("min")), ("auto", Budget("auto"))),
    ],
)
def test_budgets_as_people_write_them(given, meant):
    assert parse_budget(given) == meant


@pytest.mark.parametrize(
    "budget",
    [0, -0.5, 1.5, 30, 8e9, float("nan"), True, "", "30%", "0GiB", "-1GiB", "8 gigs", "max", [0.5]],
)
def test_a_malformed_budget_changes_nothing(budget):
    model = residual()
    before = state_of(model)
    with pytest.raises((ValueError, TypeError), match="budget must be a share"):
        abnkit.convert(model, budget=budget)
    assert state_of(model) == before


@pytest.mark.parametrize(
    ("exclude", "message"),
    [
        ("0.con", "'0.con' in exclude matches no module. Did you mean '0.conv'"),
        (["0", "9.*"], r"'9\.\*' in exclude matches no module"),
        (lambda name, module: False, "true of no module"),
        (nn.Conv2d, "got the class Conv2d"),
        ([nn.ReLU()], "got ReLU"),
        (3, "got int"),
        ("*", "exclude covers all of it"),
    ],
)
def test_a_bad_exclude_changes_nothing(exclude, message):
    model = residual()
    before = state_of(model)
    with pytest.raises((ValueError, TypeError), match=message):
        abnkit.convert(model, budget=0.5, exclude=exclude)
    assert state_of(model) == before


def test_a_module_with_no_forward_takes_no_budget():
    with pytest.raises(ValueError, match="the module that you call"):
        abnkit.convert(nn.ModuleList([conv()]), budget=0.5)


def test_this_machine_has_some_memory_free():
    assert 2**20 < free_bytes(torch.device("cpu")) < 2**50


@pytest.mark.parametrize("budget", [None, "min"])
@pytest.mark.parametrize("exclude", [["1", "2"], "[12]", lambda name, _: name in ("1", "2")])
def test_excluded_modules_are_neither_fused_nor_replayed(exclude, budget):
    stock, model = twins(residual(8), budget, exclude=exclude)
    assert_steps_agree(stock, model)
    assert {name[0] for name in fused(model)} == set("034567")
    summary = abnkit.summary(model)
    assert {site.name[0] for site in summary.sites if site.reason == "excluded"} == set("12")
    if budget:
        replayed = {part.module[0] for part in summary.plan.modules if part.replays}
        assert replayed and not replayed & set("12")


@pytest.mark.parametrize("budget", [None, 1])
def test_excluded_modules_are_not_packed(budget):
    model, x = residual(2), batch(8, 4, 32, 32).float()
    converted = abnkit.convert(copy.deepcopy(model), bits=8, budget=budget, exclude="1")
    for twin in (model, converted):
        train(twin, x)
    errors = [
        (ours.conv2.weight.grad - theirs.conv2.weight.grad).norm() / theirs.conv2.weight.grad.norm()
        for ours, theirs in zip(converted[:2], model[:2], strict=True)
    ]
    assert errors[1] < 1e-4 < errors[0]


def test_a_second_call_replaces_the_options_and_revert_removes_them():
    stock, model = twins(residual(), exclude="1")
    assert_steps_agree(stock, abnkit.convert(model, exclude="2"))
    assert abnkit.summary(model).plan is None
    assert {name[0] for name, what in fused(model).items() if "relu" in what} == set("013")
    assert_steps_agree(stock, abnkit.convert(model, budget=0.5, exclude="0"))
    assert {name[0] for name, what in fused(model).items() if "relu" in what} == set("123")
    assert state_of(abnkit.revert(model)) == state_of(stock)


def test_fold_leaves_no_budget():
    stock, model = twins(residual())
    folded, x = abnkit.fold(model), batch()
    assert abnkit.summary(folded).plan is None
    assert_close(folded(x), stock.eval()(x))


def test_a_model_with_nothing_to_fuse_is_pointed_to_the_budget():
    with pytest.warns(UserWarning, match="nothing to save.*budget="):
        abnkit.convert(nn.Sequential(conv(), nn.ReLU()))


def test_the_summary_says_what_each_module_keeps_and_replays():
    _, model = twins(nn.Sequential(), 0.5)
    model.add_module("<b>$x", residual(8).double())
    assert "first training step" in str(abnkit.summary(model))
    outcome(model, x := batch(8, 4, 16, 16))
    summary = abnkit.summary(model)
    rows = {row["module"]: row for row in summary.plan.rows()}
    convolutions = [row for name, row in rows.items() if "conv" in name and row["replays"]]
    assert convolutions
    for row in convolutions:
        assert (row["ops"], row["replayed_bytes"]) == ("convolution", row["replays"] * x.nbytes)
    held = abnkit.profile_memory(model, x).saved_bytes
    assert sum(row["kept_bytes"] for row in rows.values()) == pytest.approx(held, rel=0.3)
    assert "<b>$x.0.conv" in str(summary) and "<b>$x" not in summary._repr_html_()
    summary.plot().canvas.draw()
