"""`abnkit bench`, on tiny shapes."""

import json
import sys
import types

import pytest
import torch
from torch import nn
from torch.autograd import DeviceType
from torch.autograd.profiler_util import FunctionEvent

import abnkit
from abnkit.cli import main
from abnkit.lab.bench import layers, libraries, steps
from abnkit.lab.bench.parts import PARTS
from abnkit.lab.bench.report import benchmark_report
from abnkit.lab.bench.runner import BenchPart, BenchSettings, Case, Contender, run_benchmark


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(layers, "RESNET50_SHAPES", [(4, 7), (8, 5)])
    monkeypatch.setattr(layers, "DIFFUSION_SHAPES", [(32, 4), (64, 3)])
    monkeypatch.setattr(layers, "OTHER_SHAPES", {"points": [(80, 4)]})
    monkeypatch.setattr(layers, "LARGE_SHAPES", [(2, 3, 9, 9)])
    monkeypatch.setattr(steps, "find_spec", lambda _: None)

    def run(part, flags="", peers=""):
        words = f"bench --only {part} --rounds 1 {flags} --peers {peers} --out".split()
        assert main([*words, str(tmp_path)]) == 0
        assert (tmp_path / f"bench-{part}.png").read_bytes().startswith(b"\x89PNG")
        saved = json.loads((tmp_path / f"bench-{part}.json").read_text())
        assert (saved["format"], saved["format_version"]) == (f"abnkit.bench-{part}", 2)
        return saved["rows"]

    return run


def column(rows, name):
    return list(dict.fromkeys(str(row[name]) for row in rows))


def test_shares_are_to_stock_on_the_same_input_and_their_mean_is_geometric():
    def case(shape, **times):
        labels = {"case": "made up", "shape": shape}
        timed = [Contender(labels | {"method": m}, lambda t=t: t) for m, t in times.items()]
        return Case("made up", lambda: timed)

    def too_large():
        raise torch.OutOfMemoryError

    cases = [case(1, stock=2, ours=1), Case("large", too_large), case(2, ours=3, stock=24)]
    report = run_benchmark(BenchPart("", lambda _: cases), BenchSettings(torch.device("cpu")))
    assert [row["time_share"] for row in report.rows()] == [1, 0.5, 0.125, 1]
    assert report.shown_rows()[1]["speed-up"] == "4.00 (2.00 to 8.00)"
    assert "Left out: large, which does not fit" in str(report)


def test_whole_steps_are_drawn_as_time_against_peak_with_a_methods_budgets_on_one_line():
    def row(method, budget, peak, time):
        measured = {"peak_bytes": peak, "seconds": time, "first_seconds": time}
        return {"case": "made up", "method": method, "budget": budget} | measured

    rows = [row("stock", None, 8, 2), row("planned", 0.5, 4, 3), row("planned", "min", 2, 4)]
    (axes,) = benchmark_report("", rows, []).plot().axes
    assert [line.get_xydata().tolist() for line in axes.lines] == [
        [[1, 1]],
        [[0.25, 2], [0.5, 1.5]],
    ]


@pytest.mark.parametrize(
    ("part", "methods", "shapes"),
    [
        ("layers", "stock InPlaceABN copy ABN", [[3, 4, 7, 7], [3, 8, 5, 5], [80, 4]]),
        ("bandwidth", "stock InPlaceABN copy", [[3, 4, 7, 7], [3, 8, 5, 5], [2, 3, 9, 9]]),
        ("group-norms", "stock GroupNormAct", [[3, 32, 4, 4], [3, 64, 3, 3]]),
        ("scatter", "stock abnkit", [[200, 2, 3], [200, 2, 50]]),
    ],
)
def test_single_layers(bench, part, methods, shapes):
    rows = bench(part, "--batch 3 --dtypes bf16 --points 200 --channels 2 --voxels 3 50")
    assert column(rows, "method") == methods.split() and column(rows, "dtype") == ["bfloat16"]
    assert column(rows, "shape") == list(map(str, shapes))


@pytest.mark.parametrize("part", ["steps", "card"])
def test_whole_steps(best, bench, monkeypatch, capsys, part):
    small = steps.Network("resnet14", 8, 24)
    monkeypatch.setattr(steps, "FLOAT32_NETWORK", small)
    monkeypatch.setattr(steps, "AUTOCAST_NETWORKS", [small, steps.AUTOCAST_NETWORKS[2]])
    rows = bench(part)
    assert column(rows, "method") == [*steps.METHODS]
    assert max(row["peak_share"] for row in rows[1:]) < 1
    assert ("needs torchvision" in capsys.readouterr().out) == (part == "card")


def test_steps_within_a_budget(best, bench, monkeypatch):
    monkeypatch.setattr(steps, "BUDGETS", {steps.Network("resnet20", 2, 32): (0.45, "min")})
    monkeypatch.setattr(libraries, "MODELS", {})
    *_, exact, share, least = bench("budget", "--batch 16")
    assert (exact["method"], share["budget"], least["budget"]) == ("recompute", 0.45, "min")
    assert least["peak_share"] < share["peak_share"] < 1.1 * 0.45 < exact["peak_share"]


def test_a_budget_beside_a_librarys_checkpointing(bench, monkeypatch):
    pytest.importorskip("transformers")
    monkeypatch.setattr(steps, "BUDGETS", {})
    monkeypatch.setattr(libraries, "MODELS", {"BERT": libraries.narrow_bert})
    stock, checkpointed, same, least = (row["peak_bytes"] for row in bench("budget"))
    assert least < same < 1.03 * checkpointed < stock / 4


def test_the_hosts_time(bench, monkeypatch):
    monkeypatch.setitem(PARTS, "host", PARTS["host"]._replace(turns=4))
    calls = {(row["case"], row["method"]): row["python_calls"] for row in bench("host")}
    assert 100 < calls["ResNet-50", "stock"] < calls["ResNet-50", "checkpoint"] and len(calls) == 8
    # The counted step follows its plan. One that plans again makes several times as many calls.
    assert calls["ResNet-50", "planned"] < 1.5 * calls["ResNet-50", "stock"]


def test_sync_needs_ranks(tmp_path, capsys):
    assert main(["bench", "--only", "sync", "--out", str(tmp_path)]) == 2
    assert "torchrun" in capsys.readouterr().err


def test_the_gpus_time_leaves_out_host_events_and_ranges():
    def event(device, start, end, **options):
        return FunctionEvent(0, "", 0, start, end, device_type=device, **options)

    events = [event(DeviceType.CUDA, 0, 300), event(DeviceType.CUDA, 500, 700)]
    events += [
        event(DeviceType.CPU, 0, 900),
        event(DeviceType.CUDA, 0, 700, is_user_annotation=True),
    ]
    assert steps.gpu_time(events) == {"busy_seconds": pytest.approx(5e-4), "launches": 2}


@pytest.mark.parametrize(("layer", "timed"), [(nn.BatchNorm2d, True), (abnkit.InPlaceABN, False)])
def test_only_the_real_package_counts_as_a_peer(bench, monkeypatch, layer, timed):
    monkeypatch.setitem(sys.modules, "inplace_abn", types.SimpleNamespace(InPlaceABN=layer))
    monkeypatch.setattr(layers, "OTHER_SHAPES", {})
    rows = bench("layers", "--dtypes fp32 --layouts planar", peers="inplace_abn")
    assert ("inplace_abn" in column(rows, "method")) == timed
