import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.precision import Policy
from tests.oracle import OverwritingABN
from tests.precision.models import Apply, half, traced


class Variance(nn.Module):
    def forward(self, x):
        centred = x - x.mean()
        total = (centred * centred).sum()
        return x / (total / x.numel()).sqrt()


def test_names_op_module_line_ranges_and_cure():
    model = nn.Sequential(nn.Identity(), nn.Sequential(nn.ReLU(), Variance()))
    with abnkit.trace_precision(model) as report:
        out = model(half(0, 20).repeat(500))
    assert out.isfinite().all()  # x / inf: the fault leaves no mark on the output
    (first,) = report.findings
    assert (first.module, first.op, first.phase) == ("1.1", "aten.sum", "forward")
    assert first.kind == "overflow" and first.output.infinite
    assert first.source.file == __file__
    assert first.source.code == "total = (centred * centred).sum()"
    assert [(x.dtype, x.low, x.high) for x in first.inputs] == [(torch.float16, 100, 100)]
    assert "float32" in first.cure
    assert all(text in str(report) for text in ("1.1", "aten.sum", "test_faults.py", "100 to 100"))


@pytest.mark.parametrize(
    ("function", "op", "kind"),
    [
        (lambda x: x.exp() * 2 - x.exp(), "aten.exp", "overflow"),
        (lambda x: (x + 1).mul_(300).sin(), "aten.mul_", "overflow"),
        (lambda x: x.clone()[1:].mul_(300), "aten.mul_", "overflow"),
        (lambda x: torch.mul(x, x, out=torch.full_like(x, math.nan)), "aten.mul", "overflow"),
        (lambda x: torch.empty_like(x).copy_(x.float() * 300), "aten.copy_", "overflow"),
        (lambda x: torch._foreach_mul_([x / 300, x + 0], 300), "aten._foreach_mul_", "overflow"),
        (lambda x: x[None] @ x[:, None], "aten.mm", "overflow"),
        (lambda x: -(x * -300).mean(), "aten.mul", "overflow"),
        (lambda x: (x * 300).nan_to_num(), "aten.mul", "overflow"),
        (lambda x: x / (x * 0 + 1e-8), "aten.div", "division by zero"),
        (lambda x: -x.log().mean(), "aten.log", "division by zero"),
        (lambda x: x.clone().rsqrt_(), "aten.rsqrt_", "division by zero"),
        (lambda x: (x - 1).sqrt(), "aten.sqrt", "invalid value"),
        (lambda x: torch.fft.fft(x.float() * 1e36).mul(9).abs(), "aten.mul", "overflow"),
    ],
)
def test_blames_the_cause_and_nothing_after_it(function, op, kind):
    report = traced(function, half(0, 300))
    assert (report.first.op, report.first.kind, report.first.module) == (op, kind, "1")
    assert {finding.op for finding in report.findings} == {op}


def test_two_overflows_that_meet_and_end_as_a_finite_number():
    report = traced(lambda x: 100 / (x.sum() + (x + 1).cumsum(0)[-1]), half(4e4, 4e4))
    assert [finding.op for finding in report.findings] == ["aten.sum", "aten.cumsum"]


def test_an_in_place_op_shows_the_range_that_it_overwrote():
    first = traced(lambda x: (x + 1).mul_(300), half(0, 300)).first
    assert [(x.low, x.high) for x in first.inputs] == [(1, 301), (300, 300)]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_autocast(mode):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    nn.init.constant_(model[1].weight, 1e5)
    with abnkit.trace_precision(model) as report, mode(), torch.autocast("cpu", torch.float16):
        model(torch.ones(1, 2))
    first = report.first
    assert (first.module, first.inputs[0].high, first.inputs[0].dtype) == ("1", 1e5, torch.float32)
    assert "cast" in first.cure


def test_an_op_outside_the_model():
    model = nn.Identity()
    with abnkit.trace_precision(model) as report:
        nn.MSELoss()(model(half(300)), half(0))
    assert (report.first.module, report.first.op) == (None, "aten.mse_loss")


class Amplifier(nn.Module):
    def forward(self, x):
        small = x * 1000
        return small * 1000


class AmplifierOfAView(nn.Module):
    def forward(self, x):
        y = x.clone()
        y[:1].mul_(1000)
        return y * 1000


@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    ("kind", "line"), [(Amplifier, "small = x * 1000"), (AmplifierOfAView, "y[:1].mul_(1000)")]
)
def test_backward_names_the_forward_line(kind, line, reentrant):
    model = nn.Sequential(nn.Tanh(), kind(), nn.Identity())
    x = half(1e-3, 1e-3, grad=True)
    with abnkit.trace_precision(model) as report:
        out = model(x) if reentrant is None else checkpoint(model, x, use_reentrant=reentrant)
        out.sum().backward()
    (first,) = report.findings
    assert (first.module, first.phase, first.op) == ("1", "backward", "aten.mul")
    assert first.source.code == line


class Steep(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad * 300 * 300


def test_a_custom_backward_names_its_own_line():
    first = traced(Steep.apply, half(1, grad=True), backward=True).first
    assert (first.module, first.node) == ("1", "SteepBackward")
    assert first.source.code == "return grad * 300 * 300"


def test_an_infinite_derivative():
    first = traced(torch.sqrt, torch.zeros(2, requires_grad=True), backward=True).first
    assert (first.kind, first.node) == ("division by zero", "SqrtBackward0")


def test_where_hides_a_fault_only_in_forward():
    def guarded(x):
        return torch.where(x > 0, x.log(), 0)

    report = traced(guarded, half(0, 1, grad=True), backward=True)
    assert [(f.phase, f.node) for f in report.findings] == [("backward", "LogBackward0")]


def test_gradients_that_overflow_as_they_accumulate():
    model = nn.Sequential(nn.Linear(1, 1, bias=False)).half()
    nn.init.zeros_(model[0].weight)
    with abnkit.trace_precision(model) as report:
        for _ in range(2):
            assert report.first is None
            model(half(40_000)).sum().backward()
    assert (report.first.module, report.first.phase) == ("0", "backward")


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_loss_scaling_and_a_later_fault(level):
    policy = Policy(level)
    model = policy.prepare(nn.Sequential(nn.Linear(2, 2), Apply(torch.square)))
    stepper = policy.stepper(torch.optim.SGD(model.parameters(), lr=0), loss_scale=2.0**20)
    with abnkit.trace_precision(model) as report:
        for size in (1, 10_000):
            with policy.context("cpu"):
                loss = model(torch.full((4, 2), float(size))).float().mean()
            stepper.backward(loss)
            assert not stepper.step()
    skip, first = report.scaler_skips[0], report.first
    assert (skip.phase, skip.loss_scale) == ("backward", 2**20) and "skips" in skip.cure
    assert (first.phase, first.module, first.loss_scale) == ("forward", "1", 1)
    assert "optimizer" not in {finding.phase for finding in report.findings}


@pytest.mark.parametrize("foreach", [False, True])
def test_adam_in_float16(foreach):
    model = nn.Sequential(nn.Linear(2, 2)).half()
    optimizer = torch.optim.Adam(model.parameters(), foreach=foreach)
    with abnkit.trace_precision(model) as report:
        model(half(0, 1)).sum().backward()
        optimizer.step()
    first = report.first
    assert (first.phase, first.module, first.kind) == ("optimizer", "0", "division by zero")
    assert first.source.code == "optimizer.step()" and "eps" in first.cure


def test_running_statistics():
    model = nn.Sequential(nn.BatchNorm1d(1)).half()
    with abnkit.trace_precision(model) as report:
        assert model(half(-2000, 2000)[:, None]).isfinite().all()
    assert (report.first.module, report.first.output.name) == ("0", "running_var")
    assert "O2" in report.first.cure


@pytest.mark.parametrize("layer", [abnkit.ABN, abnkit.InPlaceABN, OverwritingABN])
@pytest.mark.parametrize("phase", ["forward", "backward", None])
def test_abnkits_layers(backend, layer, phase):
    model = nn.Sequential(Apply(torch.clone), layer(3))
    model[1].weight.data = torch.tensor([1e5 if phase == "forward" else 100.0, 1, 0])
    x = (torch.randn(16, 3) * torch.tensor([0.01, 0, 1])).half().requires_grad_()
    with abnkit.trace_precision(model) as report:
        model(x).backward(torch.randn_like(x) * (1000 if phase == "backward" else 0.01))
    if phase is None:
        assert report.first is None and "NaN" not in str(report)
        return
    first = report.first
    assert (first.module, first.phase, first.kind) == ("1", phase, "overflow")
    if backend != "reference":
        assert first.op == f"abnkit.{phase}"
    if backend != "reference" and phase == "forward":
        assert (first.inputs[0].low, first.inputs[0].high) == (x.min().item(), x.max().item())


def test_nan_in_the_data_is_nobodys_fault():
    report = traced(lambda x: (x * 2).exp(), half(math.nan, 1))
    assert report.first is None
    assert "first read by aten.mul in 1" in str(report)


def attention(scores, mask):
    return (scores + mask).softmax(-1)


KEEP = torch.ones(3, 3).tril().bool()
MASKS = {
    "masked_fill": lambda x: torch.zeros_like(x).masked_fill(~KEEP, -math.inf),
    "in place": lambda x: torch.zeros_like(x).masked_fill_(~KEEP, -math.inf),
    "triu": lambda x: torch.full_like(x, -math.inf).triu(1),
    "where": lambda x: torch.where(KEEP, 0, -math.inf).half(),
    "literal": lambda x: torch.tensor([0, 0, -math.inf]).half(),
    "negated": lambda x: -torch.tensor([0, 0, math.inf]).half(),
    "negated in place": lambda x: torch.tensor([0, 0, math.inf]).half().neg_(),
    "log": lambda x: KEEP.half().log(),
    "cast": lambda x: (~KEEP * -1e9).half(),
    "two of finfo.min": lambda x: (~KEEP).half() * -65504 + (~KEEP).half() * -65504,
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(
    "use",
    [
        attention,
        lambda x, mask: attention(attention(x, mask), mask),
        lambda x, mask: F.cross_entropy(x + mask, torch.zeros(3, dtype=torch.long)),
        lambda x, mask: (x + mask).logsumexp(-1),
        lambda x, mask: F.scaled_dot_product_attention(*[x[None, None]] * 3, mask.expand(3, 3)),
    ],
    ids=["softmax", "twice", "cross_entropy", "logsumexp", "sdpa"],
)
def test_masks_are_not_blamed(mask, use):
    x = torch.randn(3, 3).half().requires_grad_()
    report = traced(lambda: use(x, mask(x)), backward=True)
    assert x.grad.isfinite().all()
    assert report.first is None and "NaN" not in str(report)


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
@pytest.mark.parametrize(
    ("faulty", "op"),
    [
        (lambda x, mask: attention(x @ x, mask), "aten.mm"),
        (lambda x, mask: attention(attention(x, mask) * 0 + x @ x, mask), "aten.mm"),
        (lambda x, mask: (x + mask).pow(3).softmax(-1), "aten.pow"),
        (lambda x, mask: (x + mask).mul_(300).softmax(-1), "aten.mul_"),
    ],
)
def test_a_mask_does_not_hide_an_overflow(mask, faulty, op):
    x = torch.full((3, 3), 300.0).half()
    assert traced(lambda: faulty(x, mask(x))).first.op == op


def test_a_row_that_is_masked_throughout():
    x = torch.zeros(1, 2).half()
    first = traced(lambda: attention(x, torch.full_like(x, -math.inf))).first
    assert first.op == "aten._softmax" and "masked" in first.cure
    # Here -1e9 would have worked, so the cast is the cause.
    assert traced(lambda: attention(x, torch.full((2,), -1e9).half())).first.op == "aten._to_copy"


def ctc(x):
    return F.ctc_loss(x[:, None].log_softmax(-1), torch.tensor([[1, 2]]), [3], [2])


def filled_by_rows(x):
    torch.use_deterministic_algorithms(True)  # It makes torch.empty give NaN.
    try:
        out = torch.empty_like(x)
    finally:
        torch.use_deterministic_algorithms(False)
    for row in range(len(x)):
        out[torch.tensor([row])] = x[row]
    return out * 2


@pytest.mark.parametrize(
    "function",
    [torch.norm, torch.std, lambda x: x.norm(dim=1), lambda x: x**x, F.normalize, ctc],
)
def test_infinities_inside_torchs_formulas_are_not_blamed(function):
    x = torch.zeros(3, 3, requires_grad=True)
    report = traced(function, x, backward=True)
    assert (report.first is None) == bool(x.grad.isfinite().all())


def test_unset_memory_is_not_blamed():
    report = traced(filled_by_rows, torch.ones(3, 3))
    assert report.first is None and "NaN" not in str(report)
    assert max(layer.largest for layer in report.layers) == 2


def inverse_degrees(x):
    inverse = x.pow(-0.5)
    inverse[inverse.isinf()] = 0
    return inverse


@pytest.mark.parametrize(
    "function",
    [
        inverse_degrees,
        lambda x: x.log().clamp(min=-100),
        lambda x: (x / x).nan_to_num(),
        lambda x: torch.where(x > 0, 1 / x, 1 / (x - 1)),
        lambda x: torch.where(x > 0, x, torch.tensor(math.inf, dtype=x.dtype)).min(),
    ],
)
def test_poles_that_the_code_deals_with_are_not_blamed(function):
    assert traced(function, half(0, 1)).first is None


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (lambda x: x.sum() / torch.tensor(528_392, dtype=x.dtype), "torch.tensor"),
        (lambda x: x.sum() / x.new_tensor([528_392]), "torch.tensor"),
        (lambda x: x.sum() / torch.tensor(528_392).to(x.dtype), "aten._to_copy"),
    ],
)
def test_a_size_held_in_float16(function, op):
    (first,) = traced(function, half(1, 2)).findings
    assert (first.op, first.kind, first.module) == (op, "overflow", "1")
    assert [x.high for x in first.inputs] == ([] if op == "torch.tensor" else [528_392])


@pytest.mark.parametrize("x", [half(1, 1), torch.ones(2, dtype=torch.long)])
def test_a_count_of_zero(x):
    assert traced(lambda: x / torch.arange(2)).first.kind == "division by zero"


def test_scatter_and_float32_op():
    index = torch.zeros(2, dtype=torch.long)
    first = traced(lambda x: abnkit.scatter(x[:, None], index, 1, "sum"), half(4e4, 4e4)).first
    assert (first.op, first.module, first.source.file) == ("abnkit.scatter", "1", __file__)
    assert traced(lambda x: abnkit.scatter(x[:, None], index, 1), half(4e4, 4e4)).first is None
    assert traced(abnkit.float32_op(lambda x: (x * x).sqrt()), half(300)).first is None


def test_a_fault_at_every_step_is_listed_once():
    report = traced(lambda x: [x.exp() for _ in range(50)], half(12))
    assert len(report.findings) == 1


class Square(nn.Module):
    def forward(self, x):
        return (x * 300).square()


@pytest.mark.parametrize("strategy", ["recompute", "inplace"])
def test_a_converted_model_names_the_same_modules(strategy):
    def block():
        return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.ReLU(), Square())

    model, x = nn.Sequential(block(), block()).half(), torch.randn(4, 3, 8, 8).half()
    with abnkit.trace_precision(model) as stock:
        model(x)
    with abnkit.trace_precision(abnkit.convert(model, strategy)) as converted:
        model(x)
    assert converted.first.module == stock.first.module == "0.3"
    assert {row.module for row in converted.layers} == {row.module for row in stock.layers}


@pytest.mark.parametrize("options", [{}, {"strategy": "inplace"}, {"budget": "min"}])
@pytest.mark.parametrize("norm", [lambda: nn.BatchNorm2d(3), lambda: nn.GroupNorm(1, 3)])
def test_an_overflow_in_a_fused_norm_belongs_to_the_norm(norm, options):
    model = nn.Sequential(nn.Conv2d(3, 3, 1), norm(), nn.LeakyReLU(), nn.Conv2d(3, 3, 1)).half()
    nn.init.constant_(model[1].weight, 6e4)
    with abnkit.trace_precision(abnkit.convert(model, **options)) as report:
        model(torch.randn(4, 3, 8, 8).half())
    assert [(x.module, x.phase) for x in report.findings] == [("1", "forward")]


def test_a_harmless_overflow_stays_harmless_when_a_budget_recomputes_it():
    def block():
        gate = Apply(lambda x: x * (x.detach() * 300 * 300).tanh())
        return nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), gate

    model = abnkit.convert(nn.Sequential(*block(), *block(), *block()).half(), budget="min")
    with abnkit.trace_precision(model) as report:
        for _ in range(3):
            model(torch.randn(4, 3, 8, 8).half()).mean().backward()
    assert report.first is None and report.harmless


@pytest.mark.parametrize(("dtype", "limit"), [("float8_e4m3fn", "448"), ("float8_e5m2", "57,344")])
@pytest.mark.parametrize("how", ["cast", "copy", "clamped", "scaled"])
def test_a_cast_to_float8(dtype, limit, how):
    dtype = getattr(torch, dtype)
    largest = torch.finfo(dtype).max

    def quantise(x):
        x = x * (largest / x.abs().max()) if how == "scaled" else x
        x = x.clamp(-largest, largest) if how in ("clamped", "scaled") else x
        narrow = torch.empty_like(x, dtype=dtype).copy_(x) if how == "copy" else x.to(dtype)
        return narrow.float() @ torch.tensor([1.0, 0, -1])

    findings = traced(quantise, torch.tensor([1.0, -1.7, 3]) * largest).findings
    assert len(findings) == (how != "scaled")
    for finding in findings:
        assert (finding.kind, finding.output.dtype) == ("overflow", dtype)
        assert finding.inputs[0].high == 3 * largest and f"pass {limit}," in finding.cure
