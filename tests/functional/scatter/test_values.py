"""Results and gradients, on every backend."""

import pytest
import torch

import abnkit
from abnkit.ops import backends
from tests.conftest import NATIVE, load_backend
from tests.functional.scatter.oracle import (
    DTYPES,
    REDUCTIONS,
    check_scatter,
    cloud,
    same_bits,
    step,
)

INF, NAN = torch.inf, torch.nan
every_reduction = pytest.mark.parametrize("reduce", REDUCTIONS)
every_dtype = pytest.mark.parametrize("dtype", DTYPES)


@every_dtype
@every_reduction
def test_matches_float64(backend, dtype, reduce):
    for points, channels in [(40, 1), (300, 3), (290, 16), (270, 37)]:
        check_scatter(*cloud(points, channels, 9, dtype), 9, reduce)


@every_reduction
def test_voxels_on_either_side_of_whole_chunks(backend, reduce):
    counts = torch.tensor([127, 128, 0, 129, 1, 255, 256, 257, 128, 128])
    for dropped in (0, 1, 127):
        index = torch.cat([torch.repeat_interleave(counts), torch.full((dropped,), -1)])
        index = index[torch.randperm(len(index))]
        check_scatter(torch.randn(len(index), 2), index, len(counts), reduce)


@every_reduction
@pytest.mark.parametrize("shape", [(0, 4, 3), (0, 4, 0), (5, 4, 0), (5, 0, 3), (200, 4, 3)])
def test_nothing_to_pool_gives_zeros(backend, reduce, shape):
    points, channels, size = shape
    src, index = torch.full((points, channels), NAN), torch.full((points,), -1)
    out, grad = step(src, index, size, reduce, torch.full((size, channels), INF))
    assert torch.equal(out, torch.zeros(size, channels))
    assert torch.equal(grad, torch.zeros(points, channels))


@every_reduction
def test_any_strides_and_int32(backend, reduce):
    src, index = cloud(60, 16, 5, torch.float16)
    unaligned = src.flatten()[1 : 1 + 30 * 16].view(30, 16)
    for view in (src[::2], src[:30, 3:8], src.T[:, :30].T.contiguous().T.contiguous().T, unaligned):
        check_scatter(view, index[::2], 5, reduce)
    check_scatter(src[:1].expand(60, 16), index.int(), 5, reduce)
    broadcast = torch.ones(1, dtype=src.dtype).expand(5, 16)
    grads = [step(src, index, 5, reduce, grad)[1] for grad in (broadcast, broadcast.contiguous())]
    assert torch.equal(*grads)


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_crowded_voxel_neither_overflows_nor_stalls(hardware, dtype):
    points = 528_392
    src, index = torch.full((points, 1), 1000.1, dtype=dtype), torch.zeros(points).long()
    incoming = torch.tensor([[30_000.0]], dtype=dtype)
    for reduce in ("mean", "max"):  # every point ties, so the gradients are the same
        out, grad = step(src, index, 1, reduce, incoming)
        assert out == src[0]
        expected = (incoming.double() / points).expand(points, 1)
        torch.testing.assert_close(grad.double(), expected, rtol=torch.finfo(dtype).eps, atol=0)
    total = (src[0].double() * points).to(dtype)
    assert abnkit.scatter(src, index, 1, "sum") == total
    assert total.isinf() == (dtype == torch.float16)  # the sum itself does not fit


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_mean_of_the_largest_values_is_finite(backend, dtype):
    src = torch.full((300, 9), torch.finfo(dtype).max, dtype=dtype)
    assert torch.equal(abnkit.scatter(src, torch.zeros(300).long(), 1), src[:1])


@every_dtype
@pytest.mark.parametrize("padding", [0, 200])
def test_infinities_and_nans_stay_in_their_voxel(backend, dtype, padding):
    voxels = [[1, NAN, 2], [NAN, INF, NAN], [-INF, -INF, -INF], [INF, -INF, 0], [-3, -1, -1]]
    src = torch.tensor(voxels).view(15, 1)
    index = torch.arange(5).repeat_interleave(3)
    # More of voxel 0's lowest value puts its NaN in a whole chunk.
    src = torch.cat([src, torch.ones(padding, 1)]).to(dtype)
    index = torch.cat([index, torch.zeros(padding).long()])

    def check(values, expected):
        expected = torch.tensor(expected, dtype=dtype)
        torch.testing.assert_close(values.flatten(), expected, rtol=0, atol=0, equal_nan=True)

    check(abnkit.scatter(src, index, 5, "sum"), [NAN, NAN, -INF, NAN, -5])
    out, grad = step(src, index, 5, "max", torch.full((5, 1), 6, dtype=dtype))
    check(out, [NAN, NAN, -INF, INF, -1])
    check(grad, [0, 6, 0, 3, 0, 3, 2, 2, 2, 6, 0, 0, 0, 3, 3] + [0] * padding)


def test_peak_of_zero_keeps_its_whole_gradient(backend):
    src = torch.tensor([[0.0], [-1.0]])
    _, grad = step(src, torch.zeros(2).long(), 1, "max", torch.ones(1, 1))
    assert grad.tolist() == [[1], [0]]


@every_reduction
def test_gradcheck(backend, reduce):
    src, index = cloud(7, 2, 4, torch.float64)

    def pooled(src):
        return abnkit.scatter(src, index, 4, reduce)

    inputs = [src.requires_grad_()]
    assert torch.autograd.gradcheck(pooled, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(pooled, inputs)


@every_dtype
@every_reduction
def test_native_backends_give_the_same_bits(native, dtype, reduce, monkeypatch):
    src, index = cloud(700, 19, 6, dtype)
    grad = torch.randn(6, 19).to(dtype)
    runs = [step(src, index, 6, reduce, grad) for _ in range(3)]  # the emulation's three orders
    monkeypatch.setitem(backends.chosen, torch.device("cpu"), load_backend(NATIVE[-1]))
    expected = step(src.cpu(), index.cpu(), 6, reduce, grad.cpu())
    assert all(same_bits(*pair) for run in runs for pair in zip(run, expected, strict=True))


@every_reduction
@pytest.mark.parametrize("size", [3, 900, 80_000])
def test_number_of_threads_changes_no_bit(best, threads, reduce, size):
    src, index = cloud(70_000, 3, size, torch.float64)
    grad, runs = torch.randn(size, 3, dtype=torch.float64), []
    for count in (1, 2, 5):
        threads(count)
        runs.append(step(src, index, size, reduce, grad))
    assert all(same_bits(*pair) for run in runs[1:] for pair in zip(run, runs[0], strict=True))


def test_voxel_depends_only_on_its_own_points(native):
    src, index = cloud(900, 3, 5, torch.float64)
    alone = abnkit.scatter(src[index == 1], index[index == 1], 5, "sum")
    assert same_bits(abnkit.scatter(src, index, 5, "sum")[1], alone[1])


@every_reduction
def test_result_may_be_overwritten(best, reduce):
    src, index = cloud(50, 4, 5)
    grad = torch.randn(5, 4)
    _, doubled = step(src, index, 5, reduce, grad, lambda *given: abnkit.scatter(*given).mul_(2))
    assert torch.equal(doubled, 2 * step(src, index, 5, reduce, grad)[1])


@pytest.mark.parametrize(("reduce", "floats"), [("sum", 0), ("mean", 0), ("max", 1)])
def test_only_max_keeps_the_points(best, reduce, floats):
    src, index = cloud(50, 4, 5)
    out = abnkit.scatter(src.requires_grad_(), index, 5, reduce)
    saved = out.grad_fn.saved_tensors
    assert sum(t is not None and t.is_floating_point() for t in saved) == floats


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_autocast_changes_nothing(backend, dtype):
    src, index = cloud(50, 4, 5, dtype)
    for reduce in REDUCTIONS:
        with torch.autocast(src.device.type, torch.float16):
            out = abnkit.scatter(src, index, 5, reduce)
        assert same_bits(out, abnkit.scatter(src, index, 5, reduce))
