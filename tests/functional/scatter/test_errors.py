"""Bad input is refused, and the kernels stay in bounds even where nothing refuses it."""

import numpy
import pytest
import torch

import abnkit
from abnkit.ops import scatter as ops
from abnkit.ops.scatter_reference import MAX, MEAN, SUM
from tests.functional.scatter.oracle import cloud

SRC, INDEX = torch.ones(3, 2), torch.tensor([0, 1, 1])
OUT_OF_RANGE = [4, 5, -2, 2**31, 2**32, 2**32 - 1, 2**63 - 1, -(2**32), -(2**63)]


def test_index_out_of_range(backend):
    src, index = cloud(200, 3, 4)
    abnkit.scatter(src, index, 4)
    for value in OUT_OF_RANGE:
        index[77] = value
        with pytest.raises(IndexError, match=rf"index\[77\] is {value}, .* size 4"):
            abnkit.scatter(src, index, 4)
    with pytest.raises(IndexError, match="size 0"):
        abnkit.scatter(src[:1], torch.tensor([0]), 0)


@pytest.mark.parametrize("value", OUT_OF_RANGE)
def test_index_out_of_range_where_the_host_cannot_look(monkeypatch, value):
    index = torch.tensor([0, value, 1])
    with pytest.raises(RuntimeError, match="out of bounds"):
        torch.func.grad(lambda src: abnkit.scatter(src, index, 4).sum())(SRC)
    monkeypatch.setattr(ops, "is_capturing", lambda device: True)
    assert abnkit.scatter(SRC, INDEX, 2).tolist() == [[1, 1], [1, 1]]
    with pytest.raises(RuntimeError, match="out of bounds"):
        abnkit.scatter(SRC, index, 4)


@pytest.mark.parametrize("reduction", [SUM, MEAN, MAX])
def test_kernels_drop_what_is_out_of_range(native, reduction):
    src, index = cloud(400, 3, 4)
    kernels, grad = ops.FAMILY.on(src.device), torch.randn(4, 3)

    def results():
        out, counts = kernels.scatter(src, index, 4, reduction)
        saved = (counts if reduction == MEAN else None, src if reduction == MAX else None)
        return out, counts, kernels.scatter_backward(grad, index, *saved, reduction)

    index[:180] = -1
    expected = results()
    index[:180] = torch.tensor(OUT_OF_RANGE).repeat(20)
    assert all(torch.equal(*pair) for pair in zip(results(), expected, strict=True))


def test_index_changed_before_backward(best):
    index = INDEX.clone()
    out = abnkit.scatter(SRC.clone().requires_grad_(), index, 2)
    index[0] = 99
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (([[1.0]], INDEX, 2), TypeError, "src must be a tensor, got list"),
        ((SRC, [0, 1, 1], 2), TypeError, "index must be a tensor"),
        ((SRC.long(), INDEX, 2), TypeError, "got torch.int64. Convert it with .float"),
        ((SRC.to_sparse(), INDEX, 2), TypeError, "src is sparse"),
        ((SRC, INDEX.float(), 2), TypeError, "index must be int64 or int32"),
        ((SRC, INDEX.bool(), 2), TypeError, "index must be int64 or int32"),
        ((SRC[:, 0], INDEX, 2), ValueError, r"got \(3,\) and \(3,\)"),
        ((SRC, INDEX[:2], 2), ValueError, r"got \(3, 2\) and \(2,\)"),
        ((SRC, INDEX[:, None], 2), ValueError, r"index of shape \(P,\)"),
        ((SRC, INDEX.to("meta"), 2), ValueError, "index is on meta"),
        ((SRC, INDEX, -1), ValueError, "must not be negative"),
        ((SRC, INDEX, 2.0), TypeError, "size must be an integer, got float"),
        ((SRC, INDEX, True), TypeError, "size must be an integer"),
        ((SRC, INDEX, None), TypeError, "size must be an integer"),
        ((SRC, INDEX, 2, "amax"), ValueError, "'sum', 'mean' or 'max', got 'amax'"),
    ],
)
def test_bad_arguments(arguments, error, words):
    with pytest.raises(error, match=f"abnkit.scatter: .*{words}"):
        abnkit.scatter(*arguments)


@pytest.mark.parametrize("size", [INDEX.max() + 1, numpy.int32(2)])
def test_size_may_be_any_integer(best, size):
    assert abnkit.scatter(SRC, INDEX, size, "sum").tolist() == [[1, 1], [2, 2]]


@pytest.mark.parametrize(
    ("op", "arguments"),
    [
        ("scatter", (SRC, INDEX[:2], 2, SUM)),
        ("scatter", (SRC, INDEX.int(), 2, SUM)),
        ("scatter", (SRC, torch.zeros(6).long()[::2], 2, SUM)),
        ("scatter", (torch.ones(2, 3).T, INDEX, 2, SUM)),
        ("scatter", (SRC.long(), INDEX, 2, SUM)),
        ("scatter", (SRC, INDEX, -1, SUM)),
        ("scatter", (SRC, INDEX, 2, 3)),
        ("scatter_backward", (SRC, INDEX, None, None, MEAN)),
        ("scatter_backward", (SRC, INDEX, INDEX[:2], None, MEAN)),
        ("scatter_backward", (SRC, INDEX, None, None, MAX)),
        ("scatter_backward", (SRC, INDEX, None, SRC[:2], MAX)),
        ("scatter_backward", (SRC, INDEX, None, SRC.half(), MAX)),
    ],
)
def test_kernels_refuse_operands_that_do_not_fit(best, op, arguments):
    with pytest.raises(RuntimeError, match="abnkit: "):
        getattr(ops.FAMILY.on(SRC.device), op)(*arguments)
