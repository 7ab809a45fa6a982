"""Scatter under the compiler, the other tracers and the function transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend

import abnkit
from abnkit.ops.scatter import TRACEABLE
from abnkit.ops.scatter_reference import MAX, MEAN
from tests.functional.scatter.oracle import REDUCTIONS, cloud, looped, step
from tests.processes import run


@pytest.mark.parametrize("reduction", range(3))
def test_opcheck(backend, reduction):
    src, index = cloud(20, 3, 4, torch.bfloat16)
    out, counts = TRACEABLE.scatter(src, index, 4, reduction)
    saved = (counts if reduction == MEAN else None, src if reduction == MAX else None)
    calls = [
        (TRACEABLE.scatter, (src.T.contiguous().T.requires_grad_(), index, 4, reduction)),
        (TRACEABLE.scatter_backward, (out.T.contiguous().T, index, *saved, reduction)),
    ]
    for op, arguments in calls:
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_meta_device(reduce):
    src = torch.empty(10**9, 64, dtype=torch.float16, device="meta")
    index = torch.empty(10**9, dtype=torch.int64, device="meta")
    out, grad = step(src, index, 7, reduce, src[:7])
    assert (out.shape, out.dtype, grad.shape) == ((7, 64), torch.float16, src.shape)


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_one_graph_serves_clouds_of_any_size(best_or_gpu, reduce):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(abnkit.scatter, backend=counter, fullgraph=True, dynamic=True)
    for points, size in [(50, 6), (300, 11), (17, 40)]:
        arguments = (*cloud(points, 4, size), size, reduce, torch.randn(size, 4))
        pairs = zip(step(*arguments, compiled), step(*arguments), strict=True)
        assert all(torch.equal(*pair) for pair in pairs)
    assert counter.frame_count == 1
    with pytest.raises(IndexError, match="out of range"):
        compiled(torch.ones(9, 4, requires_grad=True), torch.arange(9), 5, reduce)


def test_inductor(best_or_gpu):
    def pooled(src, index, size, reduce):
        return abnkit.scatter(src.T, index, size, reduce)

    src, index = cloud(50, 4, 6)
    arguments = (src.T.contiguous(), index, 6, "max", torch.randn(6, 4))
    compiled = torch.compile(pooled, fullgraph=True)
    torch.testing.assert_close(step(*arguments, compiled), step(*arguments, pooled))


def test_first_use_may_be_inside_a_compiled_function():
    code = """
import abnkit, torch
pooled = lambda x: abnkit.scatter(x, torch.tensor([0, 0]), 1, "sum")
print(torch.compile(pooled, backend="eager", fullgraph=True)(torch.ones(2, 1)).item())
"""
    assert run(code)[0] == "2.0"


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_export_needs_only_torch(reduce):
    class Pool(torch.nn.Module):
        def forward(self, src, index):
            return abnkit.scatter(src, index, 6, reduce)

    points = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(Pool(), cloud(50, 4, 6), dynamic_shapes=(points, points))
    assert "abnkit" not in program.graph_module.code
    other = cloud(31, 4, 6)
    torch.testing.assert_close(program.module()(*other), looped(*other, 6, reduce))


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_gradients_of_each_cloud_by_vmap(reduce):
    clouds = [cloud(30, 2, 5, torch.float16) for _ in range(3)]
    for src, index in clouds:
        src[index < 0] = torch.nan  # padding may hold anything
        src[index == 1] = 0
    weights = torch.randn(5, 2).half()

    def loss(src, index):
        return (abnkit.scatter(src, index, 5, reduce) * weights).sum()

    grads = torch.vmap(torch.func.grad(loss))(*map(torch.stack, zip(*clouds, strict=True)))
    for grad, (src, index) in zip(grads, clouds, strict=True):
        expected = step(src.double(), index, 5, reduce, weights.double(), looped)[1]
        torch.testing.assert_close(grad, expected.half())


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_between_layers_that_recompute_and_overwrite(best, reduce):
    before, after = abnkit.ABN(4).double(), abnkit.InPlaceABN(4, inplace=True).double()

    def network(src, index, size, reduce):
        with abnkit.recompute():
            return after(abnkit.scatter(before(src), index, size, reduce))

    def stock(src, index, size, reduce):
        def norm(x):
            return F.leaky_relu(F.batch_norm(x, None, None, training=True))

        return norm(looped(norm(src), index, size, reduce))

    arguments = (*cloud(200, 4, 9, torch.float64), 9, reduce, torch.randn(9, 4).double())
    torch.testing.assert_close(step(*arguments, network), step(*arguments, stock))
