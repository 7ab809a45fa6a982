import json
import math
from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn import functional as F

from abnkit.lab import training
from abnkit.lab.common.errors import InputError
from abnkit.lab.common.measure import relative_error
from abnkit.lab.common.parameters import parameters_of
from abnkit.lab.data import load_data
from abnkit.lab.models.building import ACTIVATIONS, build_model
from abnkit.lab.studies.ranks import run_on_ranks
from abnkit.lab.workload.methods import METHODS
from abnkit.precision import Policy
from abnkit.reports.figures import png_bytes
from tests.sync.test_experiments import torchrun

OWN = "tests.lab.training.models:"
# With no kink, a rounding error cannot flip a gradient, so runs stay together for many steps.
SHORT = {"activation": "elu", "train_samples": 120, "batch": 15, "epochs": 2, "learning_rate": 0.05}
short_run = partial(training.run, **SHORT)


def distance(path, other):
    """Between two saved states, relative to how far training moved the second."""
    torch.manual_seed(0)
    start = build_model("resnet8", classes=10, channels=1).state_dict()
    names = [name for name in start if start[name].is_floating_point()]
    moves = ([state[n] - start[n] for n in names] for state in map(torch.load, (path, other)))
    return relative_error(*moves)


def timeless(report):
    return [row | {"seconds": 0} for row in report.rows()]


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    path = tmp_path_factory.mktemp("stock") / "weights.pt"
    return short_run(save=path, augment=True), path


def assert_follows(rows, path, stock):
    report, stock_path = stock
    for row, expected in zip(rows, report.rows(), strict=True):
        assert row["train_loss"] == pytest.approx(expected["train_loss"], rel=1e-4)
        assert row["test_accuracy"] == pytest.approx(
            expected["test_accuracy"], abs=0.003
        )  # 1 image
    assert distance(path, stock_path) < 1e-4


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("method", ["inplace", "recompute"])
def test_same_seed_follows_stock_layers(best, stock, tmp_path, method, channels_last):
    path = tmp_path / "weights.pt"
    report = short_run(method=method, channels_last=channels_last, save=path, augment=True)
    assert_follows(report.rows(), path, stock)


@pytest.mark.parametrize("placement", [{}, {"ranks": 2, "sync": True}], ids=["alone", "replicas"])
def test_a_budget_follows_stock_layers(stock, tmp_path, placement):
    path = tmp_path / "weights.pt"
    with pytest.warns(UserWarning, match="cannot meet budget=1 KiB"):
        report = short_run(method="planned", budget="1KiB", save=path, augment=True, **placement)
    assert_follows(report.rows(), path, stock)


def test_checkpointing_has_the_losses_of_stock_layers(stock):
    """Not their accuracy: recomputing updates the running statistics a second time."""
    report = short_run(method="checkpoint", augment=True)
    assert [r["train_loss"] for r in report.rows()] == [r["train_loss"] for r in stock[0].rows()]


@pytest.mark.parametrize(
    "method", [pytest.param("inplace", marks=pytest.mark.exhaustive), "recompute"]
)
def test_sync_replicas_follow_one_device(best, stock, tmp_path, method):
    path = tmp_path / "weights.pt"
    report = short_run(method=method, ranks=4, sync=True, save=path, augment=True)
    assert_follows(report.rows(), path, stock)


def test_sync_under_torchrun_follows_one_device(stock, tmp_path):
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in SHORT.items()]
    flags += ["--method=inplace", "--sync", "--augment", "--device=cpu"]
    output = torchrun("train.py", *flags, "--save", tmp_path / "weights.pt", "--out", tmp_path)
    saved = json.loads((tmp_path / "training.json").read_text())
    assert output.count("2 ranks with sync statistics") == 1
    assert saved["settings"]["ranks"] == 2 and saved["environment"]["backend"] != "reference"
    assert_follows(saved["rows"], tmp_path / "weights.pt", stock)


def local_run(path):
    return short_run(method="recompute", ranks=2, save=path, augment=True)


def test_local_processes_follow_local_replicas_and_not_one_device(forked, stock, tmp_path):
    first, second = run_on_ranks(partial(local_run, tmp_path / "processes.pt"), 2)
    assert timeless(first) == timeless(second)
    replicas = local_run(tmp_path / "replicas.pt"), tmp_path / "replicas.pt"
    assert_follows(first.rows(), tmp_path / "processes.pt", replicas)
    assert distance(tmp_path / "processes.pt", stock[1]) > 0.1


def test_8_bits_stay_near_stock_layers_but_are_not_exact(best, stock, tmp_path):
    short_run(method="recompute8", save=tmp_path / "weights.pt", augment=True)
    assert 1e-4 < distance(tmp_path / "weights.pt", stock[1]) < 0.02


def test_the_reported_accuracy_is_that_of_the_saved_model(stock):
    report, path = stock
    data = load_data("digits")
    images, labels = data.batch(data.test, torch.arange(len(data.test)), torch.device("cpu"))
    model = build_model("resnet8", weights=path, channels=1, activation="elu").eval()
    assert report.test_accuracy == (model(images).argmax(1) == labels).sum().item() / len(labels)


def test_the_reported_loss_is_the_mean_cross_entropy():
    report = training.run(model=OWN + "ColourWithLogits", batch=287, epochs=1, learning_rate=0)
    data = load_data("digits")
    images, labels = data.batch(data.train, torch.arange(5 * 287), torch.device("cpu"))
    torch.manual_seed(0)
    logits = build_model(OWN + "ColourWithLogits")(images.expand(-1, 3, -1, -1)).logits
    assert report.rows()[0]["train_loss"] == pytest.approx(F.cross_entropy(logits, labels).item())


def test_a_seed_repeats_its_run_and_leaves_the_callers_generator():
    before = torch.get_rng_state()
    first, again, other = (training.run(model=OWN + "linear", epochs=1, seed=s) for s in (1, 1, 2))
    assert timeless(first) == timeless(again) != timeless(other)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("settings", "policy"),
    [
        ({"optimizer": "adamw", "policy": "O2", "dtype": "float32"}, "O0 float32"),
        pytest.param({"policy": "O1"}, "O1 float16", marks=pytest.mark.exhaustive),
        ({"dtype": "bf16"}, "O1 bfloat16"),
        ({"policy": "O2", "dtype": "half", "ranks": 2, "sync": True}, "O2 float16"),
        ({"policy": "O3", "dtype": "bfloat16", "method": "inplace"}, "O3 bfloat16"),
        (
            {"policy": "O3-norms", "dtype": "bfloat16", "cudnn": False},
            "O3-norms bfloat16, no cuDNN",
        ),
    ],
)
def test_every_policy_learns(best_or_gpu, settings, policy):
    model = {"model": "abnkit.lab.training.networks:resnet6", "activation": "leaky_relu"}
    recipe = {"method": "recompute", "batch": 32, "epochs": 1, "learning_rate": 0.005}
    device = "cuda" if best_or_gpu == "cuda" else "cpu"
    with torch.device("cpu"):
        report = training.run(**model, **recipe | settings, device=device)
    assert report.title().partition(", ")[2].startswith(policy) and report.test_accuracy > 0.8


def test_a_policy_alone_means_float16():
    assert training.run(model=OWN + "linear", epochs=1, policy="O1").title().endswith("O1 float16")


def test_divergence_is_reported_and_scores_nothing():
    report = training.run(epochs=1, train_samples=512, learning_rate=1e30)
    assert math.isnan(report.rows()[0]["train_loss"]) and report.test_accuracy == 0
    assert "not finite in epoch 1" in str(report)
    assert png_bytes(replace(report, heading=r"$\oops$").plot(), dpi=20).startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "inplce"}, "Did you mean 'inplace'"),
        ({"epochs": 0}, "epochs must be at least 1"),
        ({"batch": 2000}, "1,435 training images"),
        ({"batch": 2, "ranks": 4}, "too few for 4"),
        ({"sync": True, "ranks": 2}, "only on GPUs under torchrun"),
        ({"method": "compile", "ranks": 2}, "with torchrun"),
        ({"method": "checkpoint", "ranks": 2}, "with torchrun"),
        ({"resolution": 0}, "resolution must be at least 1"),
        ({"model": OWN + "linear", "resolution": 9}, r"fails on images of shape \(2, 1, 9, 9\)"),
        ({"model": OWN + "features"}, r"shape \(2, 10\), but gave \(2, 10, 6, 6\)"),
        ({"model": OWN + "frozen"}, "no parameter to train"),
        ({"model": "resnet18", "batch": 2, "ranks": 2}, "one value for each channel"),
        ({"save": "."}, "must name a file"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        training.run(**{"save": tmp_path / "new" / "weights.pt"} | settings)
    assert not list(tmp_path.iterdir())


def test_the_choices_are_those_of_the_library():
    choices = {name: p.choices for name, p in parameters_of(training.run).items()}
    assert (*choices["method"], "inplace_abn") == METHODS and choices["policy"] == Policy.LEVELS
    assert choices["activation"] == tuple(ACTIVATIONS)
