"""The first finding is the op whose values matter. The others are listed apart."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from abnkit.precision.trace.op_location import Locator
from tests.precision.models import Apply, half, traced

KEEP = torch.tensor([True, True, False])


def buckets(x):
    distance = torch.arange(len(x))
    far = torch.minimum(2 + (distance / 2).log().long(), torch.tensor(7))
    return x + torch.arange(8.0).half()[torch.where(distance < 2, distance, far)]


def overwritten(x):
    y = x * 300
    y[2] = 0
    return y


def unused(x):
    (x * x).sum().sqrt()
    return x + 1


HARMLESS = {
    "buckets": (buckets, "aten.log"),
    "where": (lambda x: torch.where(x > 10, x, x.exp().log1p()), "aten.exp"),
    "masked_fill": (lambda x: (x * x).masked_fill(~KEEP, -math.inf).softmax(0), "aten.mul"),
    "in place": (lambda x: (x * x).masked_fill_(~KEEP, 0).sum(), "aten.mul"),
    "index": (lambda x: (x * x)[KEEP].sum(), "aten.mul"),
    "slice": (lambda x: (x * x)[:2].sum(), "aten.mul"),
    "joined": (lambda x: torch.cat([x * x, x]).flip(0)[:3] + 1, "aten.mul"),
    "overwritten": (overwritten, "aten.mul"),
    "unused": (unused, "aten.mul"),
    "relu": (lambda x: (x * -300).relu(), "aten.mul"),
    "relu6": (lambda x: F.relu6(x * 300), "aten.mul"),
    "tanh": (lambda x: (x * 300).tanh_(), "aten.mul"),
    "softmax": (lambda x: (x[:, None] @ -x[None]).softmax(1), "aten.mm"),
    "wrong, then masked": (lambda x: (x / (x * x)) * KEEP, "aten.mul"),
    "a pole that float64 has": (lambda x: (x - 1).log().exp(), "aten.log"),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(("function", "op"), HARMLESS.values(), ids=HARMLESS)
def test_values_that_do_no_harm_are_listed_apart(function, op, mode):
    x = half(1, 2, 300)
    assert torch.allclose(function(x).double(), function(x.double()).double(), 1e-2, 1e-2)
    with mode():
        report = traced(function, x)
    assert report.first is None and len(report.harmless) == 1
    assert mode is torch.inference_mode or report.harmless[0].op == op
    assert "Harmless: " in str(report) and "NaN that" not in str(report)


@pytest.mark.parametrize("function", [f for f, _ in HARMLESS.values()], ids=HARMLESS)
def test_they_do_not_take_the_headline_from_a_real_fault(function):
    report = traced(lambda x: (function(x).sum() * 0 + x).cosh(), half(1, 2, 300))
    assert [finding.op for finding in report.findings] == ["aten.cosh"]


WRONG_AND_FINITE = {
    "divided": lambda x: x / (x * x),
    "in place": lambda x: x.clone().div_(x * x),
    "nan_to_num": lambda x: (x * x).nan_to_num(),
    "NaN replaced": lambda x: ((y := x * x) - y + 1).nan_to_num(),
    "isinf": lambda x: torch.where((y := x * x).isinf(), 0, y),
    "shrunk before tanh": lambda x: ((x * x) * 1e-5).tanh(),
    "compared": lambda x: ((x * x) / 1000 > 100).half(),
    "nansum": lambda x: ((y := x * x) - y + 1).nansum(),
    "number": lambda x: x / (x * x).sum().item(),
    "through a layer": lambda x: (x / (x * x) * x)[None] @ torch.ones(3, 2, dtype=x.dtype),
    "copied whole": lambda x: x[2] / (x[:, None] * x).T.reshape(-1),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("function", WRONG_AND_FINITE.values(), ids=WRONG_AND_FINITE)
def test_an_overflow_that_ends_as_a_wrong_number_counts(function, mode):
    x = half(1, 2, 300)
    assert function(x).isfinite().all()
    assert not torch.allclose(function(x).double(), function(x.double()).double(), rtol=1e-2)
    with mode():
        assert traced(function, x).first.op == "aten.mul"


def test_a_clamp_to_the_dtypes_range_only_hides_an_overflow():
    limit = torch.finfo(torch.float16).max - 1000
    assert traced(lambda x: (x * x).clamp(-limit, limit), half(300)).first.op == "aten.mul"


def test_garbage_from_a_pole_counts_if_it_is_used():
    assert traced(lambda x: x.log().long().clamp(-5, 5), half(0, 1)).first.op == "aten.log"


def test_two_faults_in_one_tensor_are_told_apart():
    report = traced(lambda x: torch.where(x > 0, x.reciprocal() * 1000, 0), half(0, 1e-3))
    assert [finding.op for finding in report.findings] == ["aten.mul"]
    assert [finding.op for finding in report.harmless] == ["aten.reciprocal"]


def test_a_fault_that_goes_through_numpy_still_counts():
    assert traced(lambda x: torch.tensor((x * x).numpy() + 1), half(1, 300)).first.op == "aten.mul"


def test_a_fault_that_ends_in_an_error_counts():
    def checked(x):
        if not math.isfinite(sum((x * x).tolist())):
            raise ArithmeticError

    model = Apply(checked)
    with pytest.raises(ArithmeticError), abnkit.trace_precision(model) as report:
        model(half(300))
    assert report.first.op == "aten.mul"


@pytest.mark.parametrize("target", [0, 2])
def test_masked_logits_are_judged_by_the_loss(target):
    model = Apply(lambda x: x + KEEP.half().log())
    with abnkit.trace_precision(model) as report:
        loss = F.cross_entropy(model(half(1, 2, 3, grad=True)), torch.tensor(target))
        loss.backward()
    assert (report.first and report.first.op) == (None if loss.isfinite() else "aten.log")


def test_a_loss_that_guards_against_its_own_nan():
    model = nn.Identity()
    with abnkit.trace_precision(model) as report:
        ratio = model(half(0)).sum() / half(0).sum()
        torch.where(ratio.isfinite(), ratio, 0)
    assert report.first is None and report.harmless[0].op == "aten.div"


class Tracking(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("energy", half(0))

    def forward(self, x):
        self.energy = 0.9 * self.energy + 0.1 * (x * x).mean()
        return x


def test_a_statistic_of_the_users_own():
    model = nn.Sequential(Tracking())
    with abnkit.trace_precision(model) as report:
        model(half(300))
    assert (report.first.module, report.first.op) == ("0", "aten.mul")


@pytest.mark.parametrize("gate", [torch.relu, lambda x: x * (x > 0)])
def test_an_infinite_derivative_counts_only_if_it_reaches_a_gradient(gate):
    x = torch.tensor([-1.0, 1], requires_grad=True)
    report = traced(lambda: gate(x).sqrt(), backward=True)
    assert (report.first is None) == bool(x.grad.isfinite().all()) == (gate is torch.relu)


def test_gradients_that_are_returned_count():
    model, x = Apply(torch.sqrt), torch.zeros(2, requires_grad=True)
    with abnkit.trace_precision(model) as report:
        torch.autograd.grad(model(x).sum(), x)
    assert report.first.node == "SqrtBackward0"


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("guarded", [True, False])
def test_a_scaled_overflow_counts_only_if_it_is_applied(guarded, fused):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    optimizer = torch.optim.Adam(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cpu", 2.0**19)
    with abnkit.trace_precision(model) as report:
        for _ in range(8 if guarded else 1):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(1, 2)).float().mean()
            scaler.scale(loss).backward()
            if guarded:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_norm_(model.parameters(), 1).item()
                scaler.step(optimizer)
                scaler.update()
            else:
                optimizer.step()
    assert bool(model[0].weight.isfinite().all()) == guarded
    assert (report.first is None) == bool(report.scaler_skips) == guarded


def test_a_pole_in_backward_is_no_routine_skip():
    model, x = Apply(torch.sqrt), torch.zeros(2, requires_grad=True)
    with abnkit.trace_precision(model) as report:
        torch.amp.GradScaler("cpu").scale(model(x).sum()).backward()
    assert report.first.kind == "division by zero" and not report.scaler_skips


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3)

    def forward(self, x):
        y = F.relu(self.norm(self.conv(x)))
        large = y * 60_000
        return x + y / large.sum()


@pytest.mark.parametrize("strategy", ["recompute", "inplace"])
def test_a_converted_models_own_ops_are_the_users(strategy, monkeypatch):
    model = abnkit.convert(nn.Sequential(Block()).half(), strategy)
    places, locate = [], Locator.locate
    monkeypatch.setattr(Locator, "locate", lambda *a: places.append(locate(*a)) or places[-1])
    with abnkit.trace_precision(model) as report:
        model(torch.randn(4, 3, 4, 4).half())
    first = report.first
    assert (first.module, first.op, first.source.code) == ("0", "aten.mul", "large = y * 60_000")
    own = [place for place in places if place.module in ("0", "0.conv")]
    assert len(own) >= 5 and not any(place.in_abnkit for place in own)
    assert {place.source.file for place in own} == {__file__}
    assert "0.norm" in {p.module for p in places}
