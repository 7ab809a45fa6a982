"""The step, module, op and line of a fault, in a run that goes on as if unwatched."""

import copy
import io
import math
import random
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.precision import Policy
from abnkit.precision.monitor import calls, monitoring
from tests.precision.models import Apply
from tests.precision.monitor.runs import Network, assert_identical, batch, made, state_of, train

pytestmark = pytest.mark.filterwarnings("ignore:abnkit.monitor_precision")


class Checkpointed(Network):
    reentrant = False

    def forward(self, x):
        return checkpoint(super().forward, x.requires_grad_(), use_reentrant=self.reentrant)


class Reentrant(Checkpointed):
    reentrant = True


RUNS = {
    "scaled": {},
    "unscaled": {"scale": None},
    "fused": {"fused": True},
    "converted": {"model": lambda: abnkit.convert(Network())},
    "in place": {"model": lambda: abnkit.convert(Network(), "inplace")},
    "budget": {"model": lambda: abnkit.convert(Network(), budget="min")},
    "checkpointed": {"model": Checkpointed},
    "reentrant": {"model": Reentrant},
}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("options", RUNS.values(), ids=RUNS)
def test_names_the_fault_and_changes_nothing(options, parts):
    gains = {4 * parts + parts // 2: 500}
    train(*(plain := made(**options)), 6, gains, parts)
    expected = state_of(*plain)
    model, optimizer, scaler = run = made(**options)
    with (
        pytest.warns(UserWarning, match=r"overflow in aten.mul\n  step    4\n  module  square"),
        abnkit.monitor_precision(model, optimizer, scaler=scaler, every=3) as report,
    ):
        train(*run, 6, gains, parts)
    assert_identical(state_of(*run), expected)
    first = report.first
    assert (first.step, first.phase, first.source.code) == (4, "forward", "return x * x")
    assert report.steps == 6 and not report.remarks and len(report.findings) == 1
    assert {row["step"] for row in report.rows()} == {0, 3}


@pytest.mark.parametrize("wrap", ["outside", "inside", "method"])
def test_a_compiled_model_is_compiled_once_to_train_and_once_to_validate(wrap):
    def run(monitored):
        torch.compiler.reset()
        (model, optimizer, scaler), graphs = made(), []
        backend = lambda graph, _: graphs.append(graph) or graph.forward  # noqa: E731
        compiled = model.compile(backend=backend) or model if wrap == "method" else None
        compiled = compiled or torch.compile(model, backend=backend, fullgraph=wrap == "outside")
        watch = abnkit.monitor_precision(compiled if wrap == "outside" else model, optimizer)
        with watch if monitored else nullcontext() as report:
            train(compiled, optimizer, scaler, 4, {2: 500})
            with torch.no_grad():
                losses = [compiled(batch(step)[0]).square().mean() for step in range(2)]
        return report, (state_of(model, optimizer, scaler), losses), len(graphs)

    (_, expected, _), (report, state, graphs) = run(False), run(True)
    assert_identical(state, expected)
    assert (report.first.step, report.first.module, graphs) == (2, "square", 2)


class Stateful(nn.Module):
    """It overflows at its fourth call, if every draw and all its state are as they were."""

    def __init__(self):
        super().__init__()
        self.weight, self.teacher = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2), False)
        self.calls, self.generator, self.seen = 0, torch.Generator().manual_seed(1), []
        self.register_buffer("total", torch.zeros(()))
        self.register_buffer("replaced", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        self.total += 1
        self.replaced = self.replaced + 1
        self.teacher.data.mul_(0.5)
        draws = torch.rand(1) + torch.rand(1, generator=self.generator) + random.random()
        self.seen.append(float(draws))
        fourth = self.calls == self.total == self.replaced == 4
        return (x.mul_(20).half() * (draws + 1).half()) * (4000 if fourth else 1) * self.weight


def test_the_replay_has_the_steps_inputs_state_and_draws():
    def run(watch):
        random.seed(0)
        model, optimizer, _ = made(model=Stateful)
        with watch(model, optimizer) as report:
            for _ in range(5):
                model(torch.ones(2)).clamp(-1, 1).sum().backward()
                optimizer.step()
        return report, model, (model.state_dict(), model.seen, model.calls, random.random())

    report, model, state = run(lambda *run: abnkit.monitor_precision(*run, every=2))
    assert_identical(state, run(lambda *_: nullcontext())[2])
    assert report.first.step == 3
    assert report.first.inputs[0].high == pytest.approx(20 * (model.seen[3] + 1), rel=2e-3)


def test_routine_skips_are_counted_and_are_no_fault():
    model, optimizer, scaler = run = made(scale=2.0**24)
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 16)
    assert report.first is None and report.non_finite_steps == 0 and not report.remarks
    assert report.scaler_skips == 24 - math.log2(scaler.get_scale()) > 4


@pytest.mark.parametrize("scale", [None, 64.0])
def test_a_fault_in_backward(scale):
    def network():
        return nn.Sequential(nn.Linear(8, 3, False), Apply(lambda x: (x * x).mean(1).sqrt()))

    model, optimizer, _ = run = made(scale, network)
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 3, {2: 0})
    first = report.first
    assert (first.step, first.module, first.node) == (2, "1", "SqrtBackward0")


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize(
    "term", [lambda out: (out * 0).log().mean(), lambda out: (out[0, 0] * 0).sqrt()]
)
def test_a_fault_in_the_loss(scale, term):
    model, optimizer, _ = run = made(scale)
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 2)
        train(*run, 1, loss=lambda out, y: F.cross_entropy(out, y) + term(out))
    first = report.first
    assert (first.step, first.module, first.kind) == (2, None, "division by zero")
    assert first.source.line == term.__code__.co_firstlineno


def test_faults_in_the_data_and_in_the_weights():
    model, optimizer, _ = run = made(model=lambda: abnkit.convert(Network()))
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 2, {1: math.nan})
        model.last.bias.data[0] = math.nan
        train(*run, 1)
    found = [(x.step, x.op, x.module) for x in report.findings]
    assert found == [(1, "the data", None), (2, "the weights", "last")]


def test_a_gradient_that_no_replay_explains_is_said_to_be_so():
    model, optimizer, _ = run = made(None)
    model.last.bias.register_hook(lambda gradient: gradient / 0)
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 3)
    assert report.first is None and report.non_finite_steps == 3
    assert "Step 0 was not finite" in str(report) and "a hook" in str(report)


class OwnLoss(nn.Linear):
    def forward(self, x):
        logits = super().forward(x).half() * 40_000
        return {"loss": logits.float().sum(), "logits": logits}


def test_a_gradient_through_the_models_own_loss_is_not_counted_twice():
    model, optimizer, _ = made(model=lambda: OwnLoss(1, 1, False))
    with abnkit.monitor_precision(model, optimizer) as report:
        output = model(torch.full((1,), 1e-3))
        output["loss"] *= 1.5  # as a trainer does, in place
        output["loss"].backward()
        model.weight.grad.fill_(math.nan)
        optimizer.step()
    assert report.non_finite_steps == 1 and report.first is None


def test_masked_logits_do_not_take_the_blame():
    def masked(x):
        return x.relu().mul(x > 1e9).sqrt() + torch.tensor([1.0, 1, 0]).log()

    model, optimizer, _ = made(model=lambda: nn.Sequential(nn.Linear(2, 3), Apply(masked)))
    with abnkit.monitor_precision(model, optimizer) as report:
        F.cross_entropy(model(torch.randn(9, 2)), torch.zeros(9).long()).backward()
        optimizer.step()
    assert report.first.node == "SqrtBackward0"


@pytest.mark.parametrize("leave", ["break", "raise"])
def test_a_loop_that_stops_at_a_bad_loss(leave):
    model, optimizer, _ = run = made()
    with (
        pytest.raises(FloatingPointError) if leave == "raise" else nullcontext(),
        abnkit.monitor_precision(model, optimizer) as report,
    ):
        train(*run, 2)
        with torch.autocast("cpu", torch.float16):
            model(batch(2, 500)[0])
        if leave == "raise":
            raise FloatingPointError
    assert (report.first.step, report.first.module) == (2, "square")


def test_a_running_statistic_under_a_stepper():
    model = Policy("O3").prepare(nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 1)))
    stepper = Policy("O3").stepper(torch.optim.SGD(model.parameters(), 1e-3))
    with abnkit.monitor_precision(model, stepper) as report:
        for gain in (1, 1, 3000, 1):
            stepper.backward(model(torch.randn(16, 8) * gain).mean())
            stepper.step()
    assert (report.first.step, report.first.module, report.steps) == (2, "0", 4)
    assert report.non_finite_steps == 2 and "model(torch.randn" in report.first.source.code


def test_a_sample_finds_an_overflow_that_ends_as_a_finite_number():
    def network():
        return nn.Sequential(
            nn.Linear(2, 2), Apply(lambda x: x + 1 / (x.detach().half() + 300) ** 2)
        )

    model, optimizer, _ = made(model=network)
    with abnkit.monitor_precision(model, optimizer) as report:
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    assert (report.first.module, report.first.op) == ("1", "aten.pow")


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.LBFGS])
def test_a_closure(kind):
    model = Network()
    optimizer = kind(
        model.parameters(), 1e-3, **({"max_iter": 2} if kind.__name__ != "SGD" else {})
    )

    def closure():
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            (loss := model(batch(0, gain)[0]).float().square().mean()).backward()
        return loss

    with abnkit.monitor_precision(model, optimizer) as report:
        for gain in (1, 1, 500):
            optimizer.step(closure) if gain == 1 else optimizer.step(closure=closure)
    assert (report.first.step, report.first.module, report.steps) == (2, "square", 3)


def test_a_model_whose_part_is_called():
    outer, optimizer, scaler = made(model=lambda: nn.Sequential(Network()))
    with abnkit.monitor_precision(outer, optimizer) as report:
        train(outer[0], optimizer, scaler, 3, {2: 500})
    assert (report.first.step, report.first.module) == (2, "0.square")
    with abnkit.monitor_precision(Network(), optimizer) as report:
        train(*made(), 1) or optimizer.step()
    assert "saw no call" in str(report)


def test_copies_of_the_model_are_not_watched_and_nothing_stays_behind():
    model, optimizer, scaler = made()
    methods, functions = dict(vars(torch.amp.GradScaler)), dict(vars(torch.autograd))
    with abnkit.monitor_precision(model, optimizer) as report:
        torch.save(model, file := io.BytesIO())
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        for twin in (copy.deepcopy(model), loaded):
            twin(batch(0, math.nan)[0])
        train(model, optimizer, scaler, 1)
    assert not report.non_finite_steps and dict(vars(torch.amp.GradScaler)) == methods
    assert functions.items() <= vars(torch.autograd).items()
    assert not (model._forward_hooks or model._forward_pre_hooks)
    assert not (optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def test_a_fault_that_repeats_is_not_replayed_at_every_step(monkeypatch):
    replays, diagnose = [], monitoring.diagnose
    monkeypatch.setattr(monitoring, "diagnose", lambda *a: replays.append(1) or diagnose(*a))
    model, optimizer, _ = run = made(None)
    with abnkit.monitor_precision(model, optimizer, every=10) as report:
        train(*run, 30, {1: 500})
    assert (report.non_finite_steps, len(replays), len(report.findings)) == (29, 11, 1)


def test_calls_without_a_step_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(calls, "MOST_BYTES", 10_000)
    recorder = calls.CallRecorder(model := nn.Linear(100, 100), print, trains=True)
    for _ in range(50):
        model(torch.ones(100))
    recorder.close()
    assert len(recorder.calls) == 10_000 // 800 and recorder.dropped_a_call


def test_a_replay_that_fails_does_not_end_the_run():
    once = iter([1])
    model, optimizer, _ = made(
        model=lambda: nn.Sequential(nn.Linear(1, 1), Apply(lambda x: x * next(once)))
    )
    weight = model[0].weight
    with abnkit.monitor_precision(model, optimizer) as report:
        model(torch.ones(1)).backward()
        optimizer.step()
    assert "StopIteration" in report.remarks[0] and model[0].weight is weight


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": print}, "takes an nn.Module"),
        ({"optimizer": "adam"}, "takes an optimizer"),
        ({"scaler": 1024}, "scaler must be"),
        ({"every": 0}, "every must be"),
        ({"every": 2.5}, "every must be"),
    ],
)
def test_bad_input(change, message, tmp_path):
    model, optimizer, _ = made()
    arguments = {"model": model, "optimizer": optimizer, "folder": tmp_path / "new"} | change
    with pytest.raises((TypeError, ValueError), match=message):
        abnkit.monitor_precision(**arguments).__enter__()
    assert not any(tmp_path.iterdir()) and not model._forward_hooks
