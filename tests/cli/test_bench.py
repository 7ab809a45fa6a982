"""`abnkit bench`, on tiny shapes."""

import json
import statistics
import sys
import types

import pytest
import torch
from torch import nn
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

import abnkit
from abnkit.cli import main
from abnkit.lab.bench import budget, group_norms
from abnkit.lab.bench import card as card_steps
from abnkit.lab.bench import layers as speed
from abnkit.lab.bench import steps as step_speed
from abnkit.lab.bench.layers import LayerBenchmark, Timing


def test_layers_and_steps(best, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(speed, "RESNET50_SHAPES", [(4, 7), (8, 3)])
    monkeypatch.setattr(speed, "OTHER_SHAPES", {"points": (50, 4)})
    monkeypatch.setattr(step_speed, "MODEL", "resnet8")
    monkeypatch.setattr(step_speed, "RESOLUTION", 16)
    assert main(["bench", "--batch", "2", "--rounds", "1", "--peers", "--out", str(tmp_path)]) == 0
    assert "recompute8" in capsys.readouterr().out
    layers, steps = (
        json.loads((tmp_path / f"bench-{p}.json").read_text()) for p in ("layers", "steps")
    )
    assert len(layers["timings"]) == 2 * 2 * 3 + 3
    assert [row["compile"] for row in layers["summary"]] == [None] * 9
    assert steps["summary"][0]["planar"] == 1 and len(steps["summary"]) == 5
    assert all((tmp_path / f"bench-{part}.png").stat().st_size for part in ("layers", "steps"))


def test_group_norms(tmp_path, monkeypatch):
    monkeypatch.setattr(group_norms, "SHAPES", [(32, 4), (64, 3)])
    flags = "--only group-norms --rounds 1 --dtypes bf16 --peers --out"
    assert main(["bench", *flags.split(), str(tmp_path)]) == 0
    saved = json.loads((tmp_path / "bench-group-norms.json").read_text())
    speeds = [t["seconds"]["stock"] / t["seconds"]["abnkit"] for t in saved["timings"]]
    assert [t["shape"] for t in saved["timings"]] == [[8, 32, 4, 4], [8, 64, 3, 3]] * 2
    assert saved["summary"][-1]["stock"] == pytest.approx(statistics.geometric_mean(speeds))


def test_whole_steps(best, tmp_path, monkeypatch, capsys):
    cases = [card_steps.Case("resnet20", 8, 32, "channels-last"), card_steps.CASES[2]]
    monkeypatch.setattr(card_steps, "CASES", cases)
    monkeypatch.setattr(card_steps, "_STEPS_BETWEEN_WAITS", 1)
    monkeypatch.setattr(card_steps, "find_spec", lambda _: None)
    assert (
        main(["bench", "--only", "card", "--rounds", "1", "--peers", "--out", str(tmp_path)]) == 0
    )
    shown = capsys.readouterr().out
    assert all(
        text in shown for text in ("wall time", "card busy", "launches", "needs torchvision")
    )
    rows = json.loads((tmp_path / "bench-card.json").read_text())["summary"]
    assert [row["method"] for row in rows] == [*step_speed.METHODS]
    stock, _, exact, packed, planned = (row["peak_bytes"] for row in rows)
    assert max(packed, exact, planned) < stock and rows[2]["peak_share"] == exact / stock


def test_steps_within_a_budget(best, tmp_path, monkeypatch, capsys):
    small = card_steps.Case("resnet20", 2, 32, "channels-last")
    monkeypatch.setattr(budget, "CASES", {small: (0.45, "min"), small._replace(model="vgg11"): ()})
    monkeypatch.setattr(card_steps, "find_spec", lambda _: None)
    flags = ["--only", "budget", "--batch", "16", "--rounds", "1", "--peers"]
    assert main(["bench", *flags, "--out", str(tmp_path)]) == 0
    assert "vgg11, 16 at 32 px, channels-last, which needs torchvision" in capsys.readouterr().out
    *_, exact, share, least = json.loads((tmp_path / "bench-budget.json").read_text())["summary"]
    assert (exact["method"], share["budget"], least["budget"]) == ("recompute", 0.45, "min")
    assert least["peak_share"] < share["peak_share"] < 1.1 * 0.45 < exact["peak_share"]


def test_the_hosts_time(best, tmp_path, monkeypatch):
    monkeypatch.setattr("abnkit.lab.bench.host.STEPS_A_ROUND", 1)
    assert main(["bench", "--only", "host", "--rounds", "1", "--out", str(tmp_path)]) == 0
    stock, converted, *_ = json.loads((tmp_path / "bench-host.json").read_text())["summary"]
    assert stock["share of stock"] == 1 and converted["method"] == "convert"
    assert 100 < stock["Python calls"] != converted["Python calls"]


def test_the_cards_time_leaves_out_host_events_and_ranges():
    def event(device, start, end, **options):
        return FunctionEvent(0, "", 0, start, end, device_type=device, **options)

    events = [event(DeviceType.CUDA, 0, 300), event(DeviceType.CUDA, 500, 700)]
    events += [
        event(DeviceType.CPU, 0, 900),
        event(DeviceType.CUDA, 0, 700, is_user_annotation=True),
    ]
    assert card_steps.card_time(events) == (pytest.approx(5e-4), 2)


def test_ratios_are_geometric_means():
    def timing(stock, relu):
        seconds = {"stock": stock, "inplace": 1, "stock_relu": relu, "abn_relu": 2, "copy": 0.2}
        return Timing("planar", "float32", "resnet50", (2, 4, 7, 7), seconds)

    (row,) = LayerBenchmark([timing(2, 3), timing(8, 12)]).rows()
    assert row["stock"] == pytest.approx(4) and row["ReLU: ABN over stock"] == pytest.approx(3)
    assert row["worst over stock"] == 1.5 and row["2.5 copies"] == pytest.approx(0.5)


@pytest.mark.parametrize(("layer", "timed"), [(nn.BatchNorm2d, True), (abnkit.InPlaceABN, False)])
def test_only_the_real_package_counts_as_a_peer(best, monkeypatch, layer, timed):
    monkeypatch.setitem(sys.modules, "inplace_abn", types.SimpleNamespace(InPlaceABN=layer))
    times = speed.time_contenders(torch.randn(2, 4, 3, 3), ["inplace_abn"], rounds=1, calls=1)
    assert ("inplace_abn" in times) == timed
