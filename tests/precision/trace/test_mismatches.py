import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abnkit
from tests.precision.models import Apply


def refusal(module, x, error=RuntimeError):
    model = nn.Sequential(nn.Identity(), module)
    with pytest.raises(error) as caught, abnkit.trace_precision(model) as report:
        model(x).sum().backward()
    assert report.first is None or report.first.op in "".join(caught.value.__notes__)
    assert len(report.findings) <= 1
    return report.first


def gather_matmul_scatter(x):
    out = torch.zeros(2, 2)
    return out.index_add_(0, torch.arange(2), x)


def attend(q):
    k = q.float()
    return F.scaled_dot_product_attention(q, k, k)


def test_an_op_names_both_dtypes():
    first = refusal(Apply(gather_matmul_scatter), torch.ones(2, 2).half())
    assert (first.kind, first.op, first.module) == ("dtype mismatch", "aten.index_add_", "1")
    assert first.source.code.startswith("return out.index_add_")
    assert [x.dtype for x in first.inputs[::2]] == [torch.float32, torch.float16]
    assert "float32_op" in first.cure and "Half" in first.error


@pytest.mark.parametrize(
    ("module", "error"),
    [
        (nn.Linear(2, 2), RuntimeError),
        (nn.Conv1d(2, 2, 1), RuntimeError),
        (nn.BatchNorm1d(2).bfloat16().eval(), RuntimeError),
        (nn.LSTM(2, 2), (ValueError, RuntimeError)),
        (Apply(attend), RuntimeError),
        (Apply(lambda x: torch.linalg.inv(x)), RuntimeError),
    ],
)
def test_stock_layers(module, error):
    first = refusal(module, torch.ones(2, 2, 2).half(), error)
    assert (first.kind, first.module, first.phase) == ("dtype mismatch", "1", "forward")
    assert (torch.float16, 1, 1) in [(x.dtype, x.low, x.high) for x in first.inputs]
    assert first.source.file == __file__


def test_a_check_that_runs_before_any_op():
    first = refusal(Apply(attend), torch.ones(2, 2, 2).half())
    assert first.op == "F.scaled_dot_product_attention"
    assert {x.name: x.dtype for x in first.inputs} == {"q": torch.float16, "k": torch.float32}


class Float32Backward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, check):
        ctx.check = check
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        if ctx.check and grad.dtype != torch.float32:
            raise TypeError("expected float32")
        return grad @ torch.eye(2), None


@pytest.mark.parametrize(("check", "error"), [(False, RuntimeError), (True, TypeError)])
def test_in_backward(check, error):
    module = Apply(lambda x: Float32Backward.apply(x, check))
    first = refusal(module, torch.ones(2, 2).half().requires_grad_(), error)
    assert (first.kind, first.module, first.phase) == ("dtype mismatch", "1", "backward")
    assert first.node == "Float32BackwardBackward" and first.source.file == __file__


def test_a_constant_that_does_not_fit():
    first = refusal(Apply(lambda x: x.masked_fill(x > 0, -1e9)), torch.ones(2).half())
    assert (first.kind, first.op) == ("overflow", "aten.masked_fill") and "finfo" in first.cure


def test_other_errors_pass_untouched():
    assert refusal(nn.Linear(3, 2).half(), torch.ones(2, 2).half()) is None
