import copy
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from abnkit.lab.models import build_model
from tests.remat.budget.models import batch, peak_bytes, residual, twins
from tests.remat.budget.test_options import state_of
from tests.remat.budget.test_peak import case, step
from tests.rewrite.same import assert_close


def test_each_point_is_a_budget_that_convert_meets():
    model, x = case("resnet", torch.channels_last)
    frontier = abnkit.plan_memory(model, x)
    assert frontier.stock_peak_bytes == pytest.approx(peak_bytes(model, x, step), rel=0.1)
    rows = frontier.rows()
    assert len(rows) > 5 and 0.9 < rows[0]["share"] <= 1 and rows[-1]["share"] < 0.3
    for more, less in pairwise(rows):
        assert more["peak_bytes"] > less["peak_bytes"]
        assert more["extra_seconds"] < less["extra_seconds"]
    for row in (rows[len(rows) // 2], rows[-1]):
        abnkit.convert(model, budget=row["peak_bytes"])
        assert peak_bytes(model, x, step) == pytest.approx(row["peak_bytes"], rel=0.1)
    assert "Budgets for ResNet" in str(frontier) and "<table>" in frontier._repr_html_()
    frontier.plot().canvas.draw()


@pytest.mark.parametrize("budget", ["stock", None, 0.9])
def test_the_model_is_left_as_it_was(budget):
    model = twins(residual())[0] if budget == "stock" else twins(residual(), budget)[1]
    x = batch()
    before = state_of(model), abnkit.summary(model)
    values = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    abnkit.plan_memory(model, x)
    assert (state_of(model), abnkit.summary(model)) == before
    assert_close((model.state_dict(), torch.get_rng_state()), values)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_converted_model_is_planned_with_its_own_settings():
    x = batch(8, 4, 16, 16)
    free, bound = (twins(residual(), None, exclude=names)[1] for names in (None, "[012]"))
    least = [abnkit.plan_memory(model, x).points[-1].share for model in (free, bound)]
    assert least[1] > 1.2 * least[0]


@pytest.mark.parametrize(("precision", "gib"), [(None, 328), (torch.bfloat16, 164)])
def test_a_batch_too_large_to_run_is_planned_on_the_meta_device(precision, gib):
    with torch.device("meta"):
        model = build_model("resnet50").to(memory_format=torch.channels_last)
        x = torch.empty(4096, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    frontier = abnkit.plan_memory(model, x, precision=precision)
    assert frontier.stock_peak_bytes == pytest.approx(gib * 2**30, rel=0.1)
    assert frontier.points[-1].share < 0.25 and frontier.points[0].share <= 1


def test_a_loss_that_holds_much_raises_the_peak():
    def contrastive(out):
        return F.cross_entropy(out @ out.T, torch.arange(len(out)))

    model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), torch.randn(512, 8)
    real = peak_bytes(model, x, lambda model, x: contrastive(model(x)).backward())
    least = abnkit.plan_memory(model, x, loss=contrastive).points[-1].peak_bytes
    assert least == pytest.approx(real, rel=0.1)


def test_bad_arguments():
    with pytest.raises(TypeError, match=r"plan_memory takes an nn\.Module"):
        abnkit.plan_memory(torch.relu, batch())
    with pytest.raises(ValueError, match="no output of the model requires a gradient"):
        abnkit.plan_memory(residual().double().requires_grad_(False), batch())
