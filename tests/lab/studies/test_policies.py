import dataclasses
import math

import pytest
import torch
from torch import nn

import abnkit
from abnkit.lab.common.errors import InputError
from abnkit.lab.models import stereo
from abnkit.lab.studies import STUDIES
from abnkit.reports.figures import png_bytes
from tests.lab.studies.helpers import outcomes_of

run = STUDIES["policies"].run
SMALL = {"shape": (2, 1, 8, 32), "cudnn": True, "steps": 2}


def by_case(report):
    return {(o.policy, o.dtype, o.method): o for o in outcomes_of(report)}


def perceptron():
    return nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.LeakyReLU(), nn.Linear(8, 3))


class OnlyFloat32(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)

    def forward(self, x):
        return super().forward(x) @ torch.eye(4)


def test_the_tower_learns_its_task_and_every_norm_is_fused():
    model = abnkit.convert(stereo.StereoTower(width=8), "inplace")
    pairs, optimizer = stereo.random_dot_pairs((2, 1, 16, 64)), torch.optim.Adam(model.parameters())
    losses = []
    for _ in range(15):
        losses.append(stereo.matching_loss(model(pairs)))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.9 * losses[0]
    with abnkit.trace_precision(model) as report:
        model(pairs)
    assert "running statistics" not in {layer.quantity for layer in report.layers}


def test_raw_pixels_overflow_only_stock_statistics_in_float16(best):
    report = run(**SMALL, policies=("O0", "O3", "O3-norms"), dtypes="fp16", input_scale=8191)
    cases = by_case(report)
    failed = cases.pop(("O3", "float16", "stock"))
    assert (failed.first_nonfinite_step, failed.nonfinite) == (1, "statistics")
    assert failed.cause == "overflow in aten.native_batch_norm of stem.1"
    assert all(o.nonfinite is o.error is o.cause is None for o in cases.values())
    assert all(o.train_fps > 0 and o.inference_fps > 0 for o in outcomes_of(report))
    held = {key: o.saved_bytes for key, o in cases.items()}
    assert held["O0", "float32", "inplace"] < 0.6 * held["O0", "float32", "stock"]
    assert held["O3-norms", "float16", "stock"] < 0.6 * held["O0", "float32", "stock"]
    assert "do not predict a GPU's" in str(report)
    legend = [text.get_text() for text in report.plot().legends[0].get_texts()]
    assert legend == ["stock", "inplace", "no failure", "inf or NaN in statistics"]


def test_the_whole_grid_on_a_users_model():
    state = torch.get_rng_state()
    report = run(model=f"{__name__}:perceptron", steps=2)
    assert torch.equal(state, torch.get_rng_state())
    assert len(report.rows()) == (1 + 4 * 2) * 2 * 2
    assert "Nothing failed" in str(report)
    exact = outcomes_of(report)[0].last_loss
    assert all(math.isclose(o.last_loss, exact, rel_tol=0.03) for o in outcomes_of(report))


def test_skipped_steps_and_adam_in_float16():
    settings = {"methods": "stock", "cudnn": True, "dtypes": "half", "steps": 3}
    steep = run(**settings, model=f"{__name__}:OnlyFloat32", policies="O1", input_scale=1000)
    assert [(row["skipped"], row["first non-finite"]) for row in steep.shown_rows()] == [(3, None)]
    adam = run(**settings, model=f"{__name__}:perceptron", policies="O2,O3", optimizer="adam")
    scaled, naive = outcomes_of(adam)
    assert scaled.nonfinite is scaled.error is None
    assert naive.nonfinite == "weights" and naive.cause.startswith(
        "division by zero in aten.addcdiv"
    )


def test_a_model_that_raises_is_a_result():
    settings = {"methods": "stock", "cudnn": True, "dtypes": "bf16", "steps": 2}
    report = run(model=f"{__name__}:OnlyFloat32", policies=("O1", "O2"), **settings)
    works, raises = outcomes_of(report)
    assert [row["first non-finite"] for row in report.shown_rows()] == [None, "raises"]
    assert works.train_fps > 0 and raises.train_fps is None
    assert raises.cause == "dtype mismatch in aten.mm of (the model itself)"
    assert png_bytes(dataclasses.replace(report, heading="$\\x$").plot(), dpi=20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "sterio"}, "Did you mean 'stereo'"),
        ({"shape": (3, 1, 8, 8)}, "even batch"),
        ({"policies": "O4"}, "unknown policies"),
        ({"model": f"{__name__}:perceptron", "shape": (4, 5)}, "fails in float32"),
        ({"model": "torch.nn:Identity"}, "no parameter"),
        ({"inputs": "batch"}, "package.module:function"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(InputError, match=message):
        run(**arguments)
