"""Magnitudes, underflow, warnings, and what they cost."""

import gc
import json
import math
import warnings
import weakref
from contextlib import nullcontext
from functools import partial
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from abnkit.precision._private import DispatchMode
from abnkit.precision.monitor import readings
from abnkit.precision.monitor.report import MOST_KEPT, Trends
from abnkit.precision.monitor.sampling import LayerSample
from abnkit.reports.figures import png_bytes
from tests.precision.models import Apply
from tests.precision.monitor.runs import made, train


def sampled(model, x, gradient=None):
    optimizer = torch.optim.SGD(model.parameters(), 0)
    with abnkit.monitor_precision(model, optimizer) as report:
        out = model(x)
        out.backward(torch.ones_like(out) if gradient is None else gradient)
        optimizer.step()
    return {row["module"]: row for row in report.rows()}


def test_the_largest_result_inside_a_module():
    def attend(x):
        scores = (x @ x.T).masked_fill(torch.eye(len(x)).bool(), torch.finfo(x.dtype).min)
        return (scores + torch.full_like(scores, -math.inf).triu(9)).softmax(-1) @ x

    model, x = nn.Sequential(nn.Linear(8, 8), Apply(attend)).half(), torch.randn(16, 8).half() * 20
    hidden = model[0](x).detach().double()
    rows, scores = sampled(model, x), float((hidden @ hidden.T).abs().max())
    assert rows["0"]["largest"] == float(hidden.abs().max())
    assert (rows["1"]["op"], rows["1"]["dtype"]) == ("aten.mm", "float16")
    assert rows["1"]["largest"] == pytest.approx(scores, rel=1e-3)
    assert rows["1"]["headroom"] == pytest.approx(65504 / scores, rel=1e-3)


@pytest.mark.filterwarnings("ignore:.*layers underflow")
@pytest.mark.parametrize("size", [1, 2e-4, 2e-5, 1e-7, 1e-9])
def test_the_share_that_underflows(size):
    exact = torch.randn(32, 64, dtype=torch.float64) * size
    model = nn.Sequential(nn.PReLU(), Apply(torch.neg)).half()
    share = sampled(model, torch.ones(32, 64).half(), exact.half())["1"]["underflow"]
    assert share == pytest.approx(float((exact.abs() < 2**-14).double().mean()), abs=2e-3)


def test_a_relus_zeros_are_no_underflow():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU()).half()
    assert sampled(model, torch.randn(64, 8).half())["0"]["underflow"] < 0.01


def test_a_converted_models_norm():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.ReLU(), nn.Linear(4, 1)).half()
    nn.init.constant_(model[1].weight, 100)
    x = torch.randn(16, 4).half()
    expected = {name: float(model[: int(name) + 1](x).detach().abs().max()) for name in "12"}
    rows = sampled(abnkit.convert(model), x)
    assert {name: rows[name]["largest"] for name in "12"} == pytest.approx(expected, rel=2e-3)
    assert rows["2"]["underflow"] is not None  # One node runs the backward of both.


def test_it_warns_in_time_and_forecasts_the_step(tmp_path):
    model, optimizer, _ = run = made(lr=0)
    model.drop.p, model.attention.qk.bias.data[:] = 0, 0
    with (
        warnings.catch_warnings(record=True) as caught,
        abnkit.monitor_precision(model, optimizer, every=4, folder=tmp_path) as report,
    ):
        warnings.simplefilter("always")
        while not report.first:
            train(*run, 1)
            model.attention.qk.weight.data *= 1.1
    warning, fault = (str(each.message) for each in caught)
    assert "attention has reached" in warning and "in aten.bmm" in warning and "about" in warning
    assert fault.count("attention") and [risk.module for risk in report.at_risk] == ["attention"]

    lines = (tmp_path / "precision.jsonl").read_text().splitlines()
    rows = [json.loads(line, parse_constant=pytest.fail) for line in lines]
    assert (rows[0]["format"], rows[0]["format_version"]) == ("abnkit.monitor", 1)
    risk = next(row for row in rows if row["event"] == "risk")
    assert report.first.step - risk["step"] > 8
    assert risk["step"] + risk["steps_left"] == pytest.approx(report.first.step, abs=1)
    samples = [row for row in rows if row["event"] == "sample"]
    assert [x["largest"] for x in samples] == [row["largest"] for row in report.rows()]
    assert rows[-1]["bundle"] == report.bundles[0].name
    assert png_bytes(report.plot()).startswith(b"\x89PNG") and "At risk: attention" in str(report)


def test_a_healthy_run_gives_no_warning():
    model, optimizer, _ = run = made(lr=0.02)
    with abnkit.monitor_precision(model, optimizer, every=3) as report:
        train(*run, 30)
    assert not report.at_risk and "No fault in 30 steps" in str(report)


def test_a_replay_frees_its_activations_without_the_garbage_collector():
    def double(x):
        storages.append(weakref.ref((y := 2 * x).untyped_storage()))
        return y

    storages, model = [], nn.Sequential(nn.Linear(2, 2), Apply(double))
    gc.disable()
    try:
        sampled(model, torch.ones(2))
        assert len(storages) == 2 and storages[1]() is None
    finally:
        gc.enable()


def test_a_module_has_one_colour_in_every_plot():
    def colours(gains):
        model = nn.Sequential(*(Apply(partial(torch.mul, other=gain)) for gain in gains))
        with abnkit.monitor_precision(model) as report:
            model(torch.ones(1))
        return {line.get_label(): line.get_color() for line in report.plot().axes[0].lines}

    growing, shrinking = colours([2] * 5), colours([0.5] * 5)
    assert [*growing] == [*shrinking][::-1] and growing == shrinking
    assert len(set(growing.values())) == 5


def test_names_stay_text():
    model = nn.Sequential()
    model.add_module("<b>$\\x$", nn.Linear(1, 1))
    with abnkit.monitor_precision(
        model, optimizer := torch.optim.SGD(model.parameters())
    ) as report:
        assert report.plot() and "No fault" in str(report)
        model(torch.ones(1)).backward()
        optimizer.step()
    assert png_bytes(report.plot()) and "<b>$" not in report._repr_html_()


def test_the_history_of_a_million_steps_is_bounded():
    history = Trends(every=100)
    for step in range(0, 10**6, 100):
        history.add({"a": LayerSample(step, "a", "aten.mm", "float16", 1.0, 65504.0)})
    steps = [sample.step for sample in history.history()]
    assert len(steps) <= MOST_KEPT + 5 and (steps[0], steps[-1]) == (0, 999_900)
    assert max(b - a for a, b in pairwise(steps)) < 10**6 / 50


class Reads(DispatchMode):
    """Counts the ops for which a GPU would make the host wait."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count += torch.Tag.data_dependent_output in op.tags
        self.count += torch.Tag.dynamic_output_shape in op.tags
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("options", [{}, {"scale": None}, {"fused": True}])
def test_an_ordinary_step_has_no_op_that_would_wait_for_a_gpu(options):
    counts = []
    for is_watched in (False, True):
        model, optimizer, _ = run = made(**options)
        with abnkit.monitor_precision(model, optimizer) if is_watched else nullcontext():
            train(*run, 1)
            with Reads() as reads:
                train(*run, 3, parts=2)
        counts.append(reads.count)
    assert counts[0] == counts[1]


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"dropout_p": 0.1}, {"scale": 2.0}])
def test_the_largest_logit_inside_attention(options):
    query, key = torch.randn(2, 4, 9, 8) * 200, torch.randn(2, 2, 9, 8) * 200
    attend = partial(F.scaled_dot_product_attention, enable_gqa=True, **options)
    with abnkit.monitor_precision(model := Apply(attend)) as report:
        model(query, key, key / 200)
    scores = query.double() @ key.double().repeat_interleave(2, 1).mT
    scores = (scores.tril() if "is_causal" in options else scores) * options.get("scale", 8**-0.5)
    assert report.rows()[0]["attention_logit"] == pytest.approx(float(scores.max()), rel=1e-5)
    assert "attention_logit" in str(report)


def test_gradients_of_every_kind_are_checked():
    weights = [torch.zeros(4, dtype=dtype) for dtype in (torch.float16, torch.cfloat, torch.float)]
    for weight in weights:
        weight.grad = torch.full_like(weight, 60_000)
    weights[2].grad = weights[2].grad.to_sparse()
    optimizer = torch.optim.SGD(weights)

    def finite():
        reading = readings.Reading()
        reading.waiting += readings.totals_of(readings.gradients_of(optimizer))
        return [math.isfinite(total) for total in reading.values()]

    assert finite() == [True] * 3
    for weight in weights:
        weight.grad *= math.inf
    assert finite() == [False] * 3
