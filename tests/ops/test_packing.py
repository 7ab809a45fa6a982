"""Tests each op on bit masks, which the kernels call sides, and on 8-bit codes."""

import pytest
import torch

from abnkit import ABN, ops
from abnkit.ops import packing, reference
from abnkit.ops.activations import CODES
from tests.oracle import LAYOUTS, TOLERANCES, Oracle, assert_close, randomise, sample

# Small planes, planes with ragged ends, lines that fold, and a last octet that is not whole.
SHAPES = [(5, 6, 7, 7), (2, 3, 23, 23), (300, 9), (3, 43, 17), (2, 3, 4, 4)]
RELU = (CODES["relu"], 1.0)


def forward(x, residual, activation, bits, weight=None, bias=None, moments=None):
    settings = (True, 0.1, 1e-5, *activation, None, None, bits)
    return ops.forward(x, residual, weight, bias, moments, False, ops.Running(), *settings)


def backward(grad, saved, table, kept, activation):
    operands = (grad, saved, None, table, kept, None, *activation, None, True)
    return ops.kernels_for(grad).backward(*operands, [True] * 2, torch.float32, torch.float32)


def check_sides(layer, x, residual):
    oracle, activation = Oracle(layer, x, residual), (CODES[layer.activation], 0.25)
    out, table, sides, _ = forward(x, residual, activation, 1, layer.weight.data, layer.bias.data)
    assert sides.nbytes == (x.numel() + 7) // 8
    assert torch.equal(out, ops.kernels_for(x).rebuild(x, residual, table, *activation))
    assert_close(out, oracle.out, TOLERANCES[x.dtype][0])
    grad = oracle.cotangent(out)
    gradients = backward(grad, x, table, sides, activation)
    for value, (name, truth) in zip(gradients, oracle.gradients(grad).items(), strict=True):
        assert_close(value, truth, TOLERANCES[x.dtype][1], name)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_sides_stand_in_for_the_residual(backend, layout, shape, dtype):
    layer = randomise(ABN(shape[1], activation="relu"))
    check_sides(layer, sample(shape, dtype, layout, mean=5), sample(shape, dtype, layout))


@pytest.mark.parametrize(("activation", "param"), [("relu6", None), ("leaky_relu", 0.25)])
def test_sides_of_other_activations(backend, activation, param):
    layer = randomise(ABN(6, activation=activation, activation_param=param))
    check_sides(layer, sample(SHAPES[0]), sample(SHAPES[0], std=5))


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_unaligned_operands(native, shape):
    count = torch.Size(shape).numel()
    x, residual = (sample((count + 1,), torch.float16)[1:].view(shape) for _ in range(2))
    check_sides(randomise(ABN(shape[1], activation="relu")), x, residual)


def test_a_relu_stops_a_gradient_that_is_not_finite(backend):
    x = sample(SHAPES[0])
    out, table, sides, _ = forward(x, sample(SHAPES[0]), RELU, 1)
    grad = torch.ones_like(x).masked_fill(out == 0, torch.inf)
    assert all(value.isfinite().all() for value in backward(grad, x, table, sides, RELU))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_backends_share_the_format(native, layout, shape, activation):
    x = sample(shape, layout=layout)
    x[0] *= 1e9
    x[-1] *= 1e-9
    table = torch.ones(4, shape[1], dtype=torch.float64)
    table[0] = 0
    arguments = (x, None, table, CODES[activation], 1.0)
    _, codes, scales = ops.kernels_for(x).pack(*arguments)
    _, expected_codes, expected_scales = reference.pack(*arguments)
    assert torch.equal(scales, expected_scales)
    assert (codes.int() - expected_codes).abs().max() <= 1
    assert (codes != expected_codes).float().mean() < 0.01


@pytest.mark.parametrize("shape", SHAPES[:3], ids=str)
def test_packing_again_from_the_table_or_from_given_moments(backend, shape):
    x, residual = sample(shape, mean=3), sample(shape)
    kernels = ops.kernels_for(x)
    for moments in (None, kernels.moments(2 * x)):
        out, table, scales, codes = forward(x, residual, RELU, 8, moments=moments)
        again = kernels.pack(x, residual, table, *RELU)
        assert all(map(torch.equal, again, (out, codes, scales)))
    assert_close(table[0], moments[1], 1e-15)


def test_every_scale_covers_its_values_closely(backend):
    scales = packing.scale_table(torch.get_default_device())
    largest = torch.cat([scales, scales[:-1].nextafter(scales[1:])])
    x = largest[:, None] * sample((1, 8)).tanh().index_fill(1, torch.tensor(3), -1)
    table = torch.tensor([0.0, 1, 1, 0], dtype=torch.float64)[:, None].repeat(1, 8)
    kernels, identity = ops.kernels_for(x), (CODES["identity"], 1.0)
    _, codes, bytes_ = kernels.pack(x, None, table, *identity)
    assert bytes_.flatten().tolist() == [*range(256), *range(1, 256)]
    error = kernels.unpack(codes, None, table, bytes_, *identity, x.dtype) - x
    assert (error.abs() <= scales[bytes_.long()] / 253.9).all()


@pytest.mark.parametrize("value", [torch.inf, torch.nan, 1e30])
def test_a_value_that_no_scale_covers_reads_as_nan_and_spares_its_neighbours(backend, value):
    x, identity = sample((2, 8)), (CODES["identity"], 1.0)
    x[1, 2] = value
    table = torch.tensor([0.0, 1, 1, 0], dtype=torch.float64)[:, None].repeat(1, 8)
    _, codes, scales = ops.kernels_for(x).pack(x, None, table, *identity)
    read = ops.kernels_for(x).unpack(codes, None, table, scales, *identity, x.dtype)
    assert read.isnan().nonzero().tolist() == [[1, 2]]
    assert (read - x).nan_to_num(0).abs().max() < 0.02


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("bits", [1, 8])
def test_opcheck(best, layout, bits):
    x, residual, grad = (sample((2, 5, 7, 7), torch.float16, layout) for _ in range(3))
    traceable, settings = torch.ops.abnkit, (True, 0.1, 1e-5, *RELU, None, None, bits)
    pure = (x, residual, *[None] * 7, *settings)
    _, table, kept, codes, *_ = traceable.pure_forward(*pure)
    saved = (grad, codes if bits == 8 else x, None, table, kept, None, *RELU)
    calls = [
        (traceable.pure_forward, pure),
        (
            traceable.forward,
            (x, residual, *[None] * 3, torch.zeros_like(x), *[None] * 4, *settings),
        ),
        (traceable.backward_sums, saved),
        (traceable.backward, (*saved, None, True, [True, True], torch.float32, None)),
    ]
    if bits == 8:
        calls += [
            (traceable.rebuild, (x, residual, table, *RELU)),
            (traceable.pack, (x, residual, table, *RELU)),
            (traceable.unpack, (codes, residual, table, kept, *RELU, x.dtype)),
        ]
    for op, arguments in calls:
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_sides_are_not_read_in_another_layout(best):
    x, grad = sample(SHAPES[0], layout="interleaved"), sample(SHAPES[0])
    _, table, sides, _ = forward(x, x, RELU, 1)
    with pytest.raises(RuntimeError, match="do not belong"):
        backward(grad, x.contiguous(), table, sides, RELU)
    restored = packing.as_packed(x.contiguous(), sides)
    results = (backward(grad, saved, table, sides, RELU) for saved in (x, restored))
    assert all(map(torch.equal, *results))


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "bits"),
    [
        ((4, 6, 5, 5), torch.float64, "relu", 8),
        ((4, 6, 7), torch.float32, "relu", 8),
        ((4, 6, 5, 5), torch.float32, "silu", 1),
        ((4, 6, 5, 5), torch.float32, "relu", 4),
    ],
)
def test_kernels_refuse_what_they_cannot_pack(best, shape, dtype, activation, bits):
    with pytest.raises(RuntimeError, match="abnkit: "):
        forward(sample(shape, dtype), None, (CODES[activation], 1.0), bits)
