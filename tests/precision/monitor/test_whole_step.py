"""Faults outside the model's training calls: in the loss, the optimizer and inference."""

import copy
import math
import os
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack as dispatch_modes
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import abnkit
from abnkit.precision.monitor import monitoring
from abnkit.precision.monitor.bundles import load_bundle, trace_bundle
from abnkit.precision.monitor.readings import Reading
from tests.precision.models import Apply
from tests.precision.monitor.runs import Network, assert_identical, batch, made, state_of, train

pytestmark = pytest.mark.filterwarnings("ignore:abnkit.monitor_precision")


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize("side", ["prediction", "target"])
def test_a_dice_sum_that_overflows_on_one_batch(scale, side):
    model, optimizer, scaler = made(scale, lambda: nn.Linear(1, 1), lr=0)
    with abnkit.monitor_precision(model, optimizer) as report:
        for step in range(7):
            size = 80_000 if step == 5 else 8
            p = (model(torch.zeros(size, 1)) + (9 if side == "prediction" else -9)).sigmoid().half()
            y = torch.full_like(p, side == "target")
            y[0] = 1
            overlap = (p * y).sum()
            total = p.sum() + y.sum()
            optimizer.zero_grad()
            scaler.scale(1 - 2 * overlap / total).backward()
            scaler.step(optimizer)
            scaler.update()
    first = report.first
    assert (first.step, first.op, first.source.code) == (5, "aten.sum", "total = p.sum() + y.sum()")


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(4, 8), nn.Linear(4, 4)

    def training_step(self, x):
        mean, log_variance = self.encoder(x).chunk(2, -1)
        deviation = log_variance.exp()
        return self.decoder(mean + torch.randn_like(mean) * deviation).float().square().mean()


def test_an_op_between_two_parts_of_the_model():
    model, optimizer, _ = made(model=lambda: Autoencoder().half(), eps=1e-3)
    with abnkit.monitor_precision(model, optimizer) as report:
        for gain in (1, 1, 50):
            model.training_step(torch.randn(16, 4).half() * gain).backward()
            optimizer.step()
    assert [(x.step, x.op, x.source.code) for x in report.findings] == [
        (2, "aten.exp", "deviation = log_variance.exp()")
    ]


def test_an_op_that_is_given_an_infinity_is_not_the_cause():
    model, optimizer, _ = made(model=lambda: nn.Linear(4, 4))
    with abnkit.monitor_precision(model, optimizer) as report:
        model(torch.full((2, 4), torch.inf))
    assert [finding.op for finding in report.findings] == ["the data"]


def test_a_skip_leads_to_an_overflow_that_ends_as_a_finite_number():
    def network():
        return nn.Sequential(Apply(lambda x: x + 1 / (x * x).sum()), nn.Linear(8, 3))

    model, optimizer, scaler = made(model=network)
    with abnkit.monitor_precision(model, optimizer) as report:
        for gain in (1, 1, 3000):
            with torch.autocast("cpu", torch.float16):
                scaler.scale(model(torch.ones(8).half() * gain).float().sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    assert (report.first.step, report.first.module, report.scaler_skips) == (2, "0", 0)


@pytest.mark.parametrize(
    ("eps", "gain", "op"), [(1e-8, 1e-4, "aten.addcdiv_"), (1e-3, 2e4, "aten.addcmul_")]
)
def test_a_fault_in_the_optimizer(eps, gain, op):
    model, optimizer, _ = made(model=lambda: nn.Sequential(nn.Linear(2, 1)).half(), eps=eps)
    with abnkit.monitor_precision(model, optimizer) as report:
        for step in range(5):
            optimizer.zero_grad()
            optimizer.state.clear()
            (model(torch.ones(2).half()).sum() * (gain if step == 3 else 1)).backward()
            optimizer.step()
    (first,) = report.findings
    assert (first.step, first.phase, first.module, first.op) == (3, "optimizer", "0", op)
    assert first.source.code == "optimizer.step()"


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("trains", [True, False])
def test_a_call_without_gradients(context, trains, tmp_path):
    model, optimizer, _ = run = made()
    with abnkit.monitor_precision(model, optimizer if trains else None, folder=tmp_path) as report:
        train(*run, 2)
        with context(), torch.autocast("cpu", torch.float16):
            model.eval()(batch(0, 500)[0])
    assert (report.first.step, report.first.source.code) == (2, "return x * x")
    assert report.rows() and not report.remarks
    again = trace_bundle(load_bundle(report.bundles[0]), Network(), torch.device("cpu"))
    assert again.first.module == "square"


class Cache:
    def __init__(self):
        self.layers = [torch.zeros(0, 2)]


def test_a_replay_leaves_a_cache_alone():
    def append(x, cache):
        cache.layers[0] = torch.cat([cache.layers[0], x])
        return cache.layers[0].sum(0)

    model, cache = Apply(append), Cache()
    with abnkit.monitor_precision(model, every=1) as report, torch.no_grad():
        for _ in range(3):
            model(torch.ones(1, 2), cache)
    assert len(cache.layers[0]) == 3 and [row["largest"] for row in report.rows()] == [1, 2, 3]


class Image(torch.Tensor):
    pass


def test_the_loss_of_a_tensor_subclass():
    model, optimizer, _ = made(model=lambda: nn.Linear(1, 1))
    with abnkit.monitor_precision(model, optimizer) as report:
        out = model(torch.zeros(80_000, 1).as_subclass(Image)) + 9
        dice(out, torch.ones_like(out).half()).backward()
        optimizer.step()
    assert report.first.source.code.startswith("total = shares.sum()")


def test_a_batch_of_a_tensor_subclass_gets_its_bundle(tmp_path):
    def network():
        return nn.Sequential(nn.Linear(2, 2, False), Apply(lambda x: x.abs().sqrt()))

    model, optimizer, _ = made(model=network)
    with abnkit.monitor_precision(model, optimizer, folder=tmp_path) as report:
        model(torch.zeros(2).as_subclass(Image)).sum().backward()
        optimizer.step()
    again = trace_bundle(load_bundle(report.bundles[0]), network(), torch.device("cpu"))
    assert again.first.node == report.first.node == "SqrtBackward0"


def compiled_loss():
    return torch.compile(lambda out, y: F.cross_entropy(out.tanh(), y), backend="aot_eager")


def awkward_loss(out, y):
    """It draws, writes in place, logs 0 / 0, and has ops that change under a dispatch mode."""
    out[:, 0] += torch.rand(len(out))
    torch.zeros(()).half() / torch.zeros(()).half()
    with torch.inference_mode():
        out.argmax()
    with FlopCounterMode(display=False) as counter:
        square = out.mT @ out
    assert counter.get_total_flops()
    (slope,) = torch.autograd.grad(square.prod(), out, create_graph=True)
    return F.cross_entropy(out, y) + slope.mean() + square.prod()


def critic_loss():
    """A second model, with statistics and a checkpoint, that is not the monitored one."""
    torch.manual_seed(1)
    critic = nn.Sequential(
        nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(), nn.Linear(8, 1)
    )
    critic = abnkit.convert(critic)

    def loss(out, _):
        with torch.no_grad():
            critic[0].bias.mul_(0.9)
        return checkpoint(critic, out, use_reentrant=False).mean() * critic[1].running_var.sum()

    return loss


def transformed_loss():
    def loss(out, _):
        slopes = torch.vmap(torch.func.grad(lambda row: row.sin().sum()))(out)
        spectrum = torch.fft.rfft(out).abs() + out.detach().to_sparse().sum()
        return slopes.mean() + spectrum.mean() + out[out > 0].sum() * out.max().item()

    return loss


@pytest.mark.parametrize(
    "loss", [lambda: awkward_loss, compiled_loss, critic_loss, transformed_loss]
)
def test_recording_the_loss_changes_nothing(loss):
    states = []
    for watched in (False, True):
        torch.compiler.reset()
        model, optimizer, _ = run = made()
        watch = abnkit.monitor_precision(model, optimizer, every=2)
        with watch if watched else nullcontext() as report:
            train(*run, 4, loss=loss())
        states.append(state_of(*run))
    assert_identical(*states)
    assert report.title() == "No fault in 4 steps.", report


@pytest.mark.parametrize("scale", [None, 64.0])
@pytest.mark.parametrize("shares_the_graph", [True, False])
def test_the_op_of_a_second_loss_is_named(shares_the_graph, scale):
    model, optimizer, scaler = made(scale, lambda: nn.Linear(2, 2))
    with abnkit.monitor_precision(model, optimizer) as report:
        for shift in (-100, -100, 100):
            first = model(torch.ones(2))
            second = first if shares_the_graph else model(torch.ones(2))
            scaler.scale(first.sum()).backward(retain_graph=shares_the_graph)
            logs = (second - shift).log()
            scaler.scale(logs.sum()).backward()
            scaler.step(optimizer)
            scaler.update()
    (found,) = report.findings
    assert (found.step, found.op, report.non_finite_steps) == (2, "aten.log", 1)
    assert found.source.code == "logs = (second - shift).log()"


def test_a_loss_that_was_not_recorded_is_known_by_its_backward():
    model, optimizer, _ = made(model=lambda: nn.Linear(2, 2))
    with abnkit.monitor_precision(model, optimizer) as report:
        model(torch.ones(2)).sum().backward()
        penalty = (model.weight - 100).log().sum()
        penalty.backward()
        optimizer.step()
    assert (report.first.op, report.first.source.code) == ("the loss", "penalty.backward()")


class Idle(torch.optim.Optimizer):
    def step(self):
        """Leaves the weights alone, so that the run survives a bad gradient."""


@pytest.mark.parametrize("term", [torch.log, torch.sqrt])
@pytest.mark.parametrize(
    ("quick_step", "bad_steps", "named_at"),
    [(0, [5], 5), (math.inf, [2], 2), (math.inf, [8], 8), (math.inf, [5, 7], 7)],
    ids=["slow steps", "at the start", "sampled", "after a suspicious step"],
)
def test_which_steps_record_their_loss(quick_step, bad_steps, named_at, term, monkeypatch):
    monkeypatch.setattr(monitoring, "QUICK_STEP", quick_step)
    monkeypatch.setattr(monitoring, "STEPS_ON_ALERT", 3)
    model, recorded = nn.Linear(2, 2), []
    optimizer = Idle(model.parameters(), {})
    with abnkit.monitor_precision(model, optimizer, every=8) as report:
        for step in range(10):
            out = model(torch.ones(2))
            recorded.append(bool(dispatch_modes()))
            term(out.abs() * (step not in bad_steps)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert {x.step for x in report.findings} == set(bad_steps)
    assert {x.step for x in report.findings if x.op != "the loss"} == {named_at}
    assert all("term(out.abs()" in x.source.code for x in report.findings)
    assert all(recorded) == (quick_step == 0)


def test_a_replay_has_the_training_flag_of_its_call():
    model, optimizer, _ = made(model=lambda: nn.Sequential(nn.PReLU(), nn.Dropout(0.5)).half())
    with abnkit.monitor_precision(model, optimizer) as report:
        model(torch.full((32,), 4e4).half())
        model.eval()
    assert report.first.module == "1"


def dice(out, target):
    shares = out.sigmoid().half()
    total = shares.sum() + target.sum()
    return 1 - 2 * (shares[:1] * target[:1]).sum() / total


def ignored_targets(out, target):
    labels = torch.full((len(out),), 0 if len(out) < 100 else -100)
    return F.cross_entropy(out, labels)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("then", ["validates", "trains", "ends"])
@pytest.mark.parametrize(
    ("loss", "line"), [(dice, "total = shares.sum()"), (ignored_targets, "return F.cross_entropy")]
)
def test_the_loss_of_a_validation_pass(loss, line, then, context):
    model, optimizer, _ = made(model=lambda: nn.Linear(1, 1))
    nn.init.constant_(model.bias, 9)
    with abnkit.monitor_precision(model, optimizer) as report:
        for size in (8, 80_000, 8)[: 3 if then == "validates" else 2]:
            assert report.first is None
            with context():
                target = torch.eye(size, 1).half()
                loss(model(torch.zeros(size, 1)), target).item()
        if then == "trains":
            model(torch.ones(1))
        assert (report.first is None) == (then == "ends")
    (found,) = report.findings
    assert found.source.code.startswith(line) and not report.remarks and not dispatch_modes()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_the_metrics_of_a_validation_pass_raise_no_alarm_and_do_not_change(context):
    def validate():
        with context(), torch.autocast("cpu", torch.float16):
            out = model.eval()(batch(0)[0])
            found = (out > 1e4).float().sum()
            precision = (found * 0) / found
            guarded = torch.where(found > 0, out.sum() / found, 0)
            # Autocast acts on the products inside this op, which has no rule of its own.
            product = torch.linalg.multi_dot([out.float().T, out.float()])
            return precision, guarded, product, out.masked_fill(out < 9, -torch.inf).max()

    model, optimizer, _ = run = made()
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 2)
        results = validate(), validate()
    assert_identical(results[1], validate())
    assert results[0][0].isnan() and report.title() == "No fault in 2 steps."


def test_an_op_between_two_parts_in_validation():
    model, optimizer, _ = made(model=lambda: Autoencoder().half(), eps=1e-3)
    with abnkit.monitor_precision(model, optimizer) as report:
        for _ in range(2):
            model.training_step(torch.randn(16, 4).half()).backward()
            optimizer.step()
        with torch.no_grad():
            model.training_step(torch.randn(16, 4).half() * 50)
    assert report.first.source.code == "deviation = log_variance.exp()"


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_a_forked_data_loader_records_nothing():
    model, optimizer, _ = made(model=lambda: nn.Linear(1, 1))
    with abnkit.monitor_precision(model, optimizer), torch.no_grad():
        model(torch.ones(1))
        if not (child := os.fork()):
            os._exit(len(dispatch_modes()))
        assert (len(dispatch_modes()), os.waitpid(child, 0)[1]) == (1, 0)


def test_a_teacher_in_inference_mode_between_forward_and_backward():
    model, optimizer, _ = made(model=lambda: nn.Linear(2, 2))
    with abnkit.monitor_precision(model, optimizer) as report:
        out = model(torch.ones(2))
        with torch.inference_mode():
            target = model(torch.ones(2))
        (out - target.clone()).log().sum().backward()
        optimizer.step()
    assert report.first.op == "aten.log", report


@pytest.mark.parametrize(
    ("options", "op"), [({"fused": True}, "aten.div"), ({"scale": None}, "the gradients")]
)
def test_gradients_that_a_gpu_has_not_finished_are_read_a_step_later(options, op, monkeypatch):
    def network():
        return nn.Sequential(nn.Linear(8, 3, False), Apply(lambda x: (x * x).mean(1).sqrt()))

    monkeypatch.setattr(Reading, "is_ready", False)
    model, optimizer, _ = run = made(model=network, **options)
    with abnkit.monitor_precision(model, optimizer) as report:
        train(*run, 3, {2: 0})
        assert report.first is None
        train(*run, 1)
    assert [(x.step, x.phase, x.op) for x in report.findings] == [(2, "backward", op)]


def test_nothing_is_read_in_a_graph_capture(monkeypatch):
    for file in ("calls", "monitoring"):
        monkeypatch.setattr(f"abnkit.precision.monitor.{file}.is_capturing", lambda _: True)
    for method in ("start", "values"):
        monkeypatch.setattr(Reading, method, lambda *_: pytest.fail("it read a tensor"))
    model, optimizer, _ = run = made()
    with abnkit.monitor_precision(model, optimizer, every=1) as report:
        train(*run, 2)
    assert report.steps == 2


@pytest.mark.gpu
def test_a_sample_keeps_the_dropout_of_cudnns_rnn():
    start, results = nn.LSTM(8, 8, 2, dropout=0.5), []
    for watched in (False, True):
        torch.manual_seed(0)
        model = copy.deepcopy(start).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        with abnkit.monitor_precision(model, optimizer, every=1) if watched else nullcontext():
            for _ in range(3):
                model(torch.ones(4, 2, 8, device="cuda"))[0].sum().backward()
                optimizer.step()
        results.append([*model.parameters()])
    assert_identical(*results)


@pytest.mark.slow
@pytest.mark.parametrize("part", ["encoder", "decoder"])
def test_generate(part):
    transformers = pytest.importorskip("transformers")
    sizes = {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 2}
    config = transformers.T5Config(vocab_size=50, decoder_start_token_id=0, **sizes)
    model, ids = transformers.T5ForConditionalGeneration(config).eval(), torch.randint(50, (2, 6))
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True}

    def generate():
        with torch.autocast("cpu", torch.float16):
            return model.generate(ids, return_dict_in_generate=True, **options).logits

    expected = generate()
    with abnkit.monitor_precision(model, every=1) as report:
        assert_identical(generate(), expected)
    assert report.title() == "No fault in 5 steps."
    name = f"{part}.block.1.layer.{1 if part == 'encoder' else 2}.DenseReluDense.wo"
    model.get_submodule(name).weight.data *= 1e6
    with abnkit.monitor_precision(model, torch.optim.SGD(model.parameters())) as report:
        generate()
    assert report.first.module == name
    abnkit.keep_float32(model, "")
    assert torch.stack(generate()).isfinite().all()
