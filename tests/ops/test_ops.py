"""Tests the ops themselves: their schemas, fakes and checks, and the steps that sync layers use."""

import re

import pytest
import torch

from abnkit import ABN, ops
from abnkit.jit.spec import KERNELS
from abnkit.ops.activations import ACTIVATIONS, CODES
from tests.conftest import BEST
from tests.oracle import LAYOUTS, Oracle, assert_close, randomise, sample

SHAPE = (4, 6, 5, 5)
LEAKY = (CODES["leaky_relu"], 0.01)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("keep_limit", [None, 8.0])
def test_opcheck(backend, layout, dtype, keep_limit):
    x, residual, grad = (sample(SHAPE, dtype, layout) for _ in range(3))
    weight, bias = torch.arange(6.0), torch.ones(6)
    running = torch.zeros(6), torch.ones(6), torch.tensor(0), torch.zeros(7, dtype=torch.int64)
    operands, settings = (
        (x, residual, weight, bias, None),
        (True, 0.1, 1e-5, *LEAKY, keep_limit, None),
    )
    traceable = torch.ops.abnkit
    out, table, kept, slots, *_ = traceable.pure_forward(*operands, *running, *settings)
    start = (x, None, None) if keep_limit is None else (out, kept, slots)
    saved = (grad, start[0], residual, table, *start[1:], *LEAKY)

    calls = [
        (traceable.moments, (x,)),
        (traceable.pure_forward, (*operands, *running, *settings)),
        (traceable.forward, (*operands, torch.zeros_like(x), *running, *settings)),
        (traceable.backward_sums, saved),
        (traceable.backward, (*saved, None, True, [True, True], None, bias.dtype)),
    ]
    # Tracing runs only the fakes, so it is the same for every backend.
    checks = {} if backend == BEST else {"test_utils": ("test_schema", "test_faketensor")}
    for op, arguments in calls:
        assert set(torch.library.opcheck(op.default, arguments, **checks).values()) == {"SUCCESS"}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("keep_limit", [None, 8.0])
def test_part_of_a_batch_with_the_whole_batchs_sums(backend, layout, keep_limit):
    layer, x = randomise(ABN(6)), sample(SHAPE, layout=layout, mean=2)
    layer.weight.data[1] = 0
    oracle = Oracle(layer, x)
    grad = oracle.cotangent(x)
    truth = oracle.gradients(grad)
    kernels, affine = ops.kernels_for(x), (layer.weight.detach(), layer.bias.detach())

    out, table, kept, slots = ops.forward(
        x[:1],
        None,
        *affine,
        kernels.moments(x),
        False,
        ops.Running(),
        True,
        0.1,
        1e-5,
        *LEAKY,
        keep_limit,
        None,
    )
    sums = kernels.backward_sums(grad, x, None, table, None, None, *LEAKY)
    start = (x[:1], None, None) if keep_limit is None else (out, kept, slots)
    grad_x, *_ = kernels.backward(
        grad[:1], start[0], None, table, *start[1:], *LEAKY, sums, True, [True] * 2, None, None
    )
    assert_close(out, oracle.out[:1], 1e-5)
    assert_close(sums[1:], torch.stack([truth["bias"], truth["weight"]]), 1e-4)
    assert_close(grad_x, truth["x"][:1], 1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(3, 5, 9), (7, 3, 2), (5, 259, 1), (2, 2, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_forward_writes_all_of_out_and_nothing_else(native, layout, shape, dtype):
    x = sample(shape, dtype, layout)
    buffer = torch.full((x.numel() + 66,), torch.nan, dtype=dtype)
    out = buffer.as_strided(x.shape, x.stride(), 33)
    ops.kernels_for(x).forward(
        x, *[None] * 4, out, *[None] * 4, True, 0.1, 1e-5, *LEAKY, None, None
    )
    assert out.isfinite().all()
    assert buffer.isnan().sum() == 66


@pytest.mark.parametrize(
    ("position", "value"),
    [
        (0, sample((4, 6, 5, 10))[..., ::2]),
        (1, sample((3, 6, 5, 5))),
        (2, torch.ones(5)),
        (4, torch.ones(3, 5, dtype=torch.float64)),
        (5, sample(SHAPE, torch.float16)),
        (6, torch.ones(6)),
        (13, 99),
    ],
)
def test_kernels_refuse_operands_that_do_not_fit(best, position, value):
    x = sample(SHAPE)
    arguments = [x, *[None] * 4, x.clone(), *[None] * 4, True, 0.1, 1e-5, *LEAKY, None, None]
    arguments[position] = value
    with pytest.raises(RuntimeError, match="abnkit: "):
        ops.kernels_for(x).forward(*arguments)


def test_activation_table_matches_the_kernels():
    header = (KERNELS / "common" / "activations.h").read_text()
    names = re.search(r"enum class Activation \{(.*), End \}", header)[1].lower().split(",")
    assert [name.strip() for name in names] == [a.name.replace("_", "") for a in ACTIVATIONS]
