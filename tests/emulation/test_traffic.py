"""Counts the CUDA kernels' launches and passes over memory, on the emulated GPU."""

from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch
from torch import nn

from abnkit import ABN, convert, ops, recompute
from abnkit.ops.activations import CODES
from tests.emulation.card import emulated_backend
from tests.oracle import LAYOUTS, OverwritingABN, sample

SHAPE = (4, 32, 16, 16)
RELU = (CODES["relu"], 1.0)


class Traffic(NamedTuple):
    launches: int
    passes: float  # the passes over x that move 16 bytes at a time
    narrow: float  # all other traffic but the workspace's, in passes over x
    scratch: float
    bytes_a_lane: float  # in each load or store of a warp; 16 at best


def traffic(run, x):
    machine = emulated_backend()[1]
    machine.launches = machine.lane_slots = 0
    machine.vector_bytes = machine.scalar_bytes = machine.scratch_bytes = 0
    result = run()
    moved = machine.vector_bytes, machine.scalar_bytes, machine.scratch_bytes
    passes = (size / x.nbytes for size in moved)
    return result, Traffic(machine.launches, *passes, sum(moved[:2]) / machine.lane_slots)


def forward(x):
    running = ops.Running(
        *torch.ones(2, x.size(1)), torch.tensor(0), torch.zeros(x.size(1) + 1, dtype=torch.int64)
    )
    settings = (True, None, 1e-5, *RELU, None, None)
    return ops.forward(x, None, None, None, None, False, running, *settings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("kind", "activation", "streaming"),
    [
        (ABN, "relu", (2, 3)),
        (ABN, "silu", (2, 3)),
        (OverwritingABN, "leaky_relu", (3, 3)),
        (OverwritingABN, "elu", (5, 4)),
    ],
)
def test_passes_and_launches(emulated, layout, dtype, kind, activation, streaming):
    layer = kind(32, activation=activation)
    x, grad = (sample(SHAPE, dtype, layout) for _ in range(2))
    on_chip = emulated == "emulated-on-chip"

    out, seen = traffic(lambda: layer(x.requires_grad_().clone()), x)
    assert seen[:2] == ((2, 2) if on_chip else streaming)
    _, seen = traffic(lambda: out.backward(grad), x)
    assert seen[:2] == ((1, 3) if on_chip else (2, 5))
    assert seen.narrow < 0.25


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_rebuild_and_eval_are_one_launch(emulated, layout):
    x = sample(SHAPE, torch.float16, layout)
    out, table, *_ = forward(x)
    rebuilt, seen = traffic(lambda: ops.kernels_for(x).rebuild(x, None, table, *RELU), x)
    assert seen[:2] == (1, 2) and torch.equal(rebuilt, out)
    assert traffic(lambda: ABN(32).eval()(x), x)[1][:2] == (1, 2)


class Tail(nn.Module):
    """The end of a residual block, in stock layers."""

    def __init__(self):
        super().__init__()
        self.bn = nn.BatchNorm2d(32)

    def forward(self, x, residual=None):
        return torch.relu(self.bn(x) if residual is None else self.bn(x) + residual)


def hooked(layer):
    """Sends a call through the Python node."""
    return torch.autograd.graph.saved_tensors_hooks(lambda t: t, lambda t: t), layer


CALLERS = {
    "layer": lambda: (nullcontext(), ABN(32, activation="relu")),
    "hooked layer": lambda: hooked(ABN(32, activation="relu")),
    "recompute": lambda: (recompute(), ABN(32, activation="leaky_relu")),
    "converted": lambda: (nullcontext(), convert(Tail())),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("caller", CALLERS)
def test_a_residuals_backward_takes_six_passes(emulated, layout, dtype, caller):
    x, residual, grad = (sample(SHAPE, dtype, layout).requires_grad_() for _ in range(3))
    context, layer = CALLERS[caller]()
    with context:
        layer(x, residual)  # a converted norm's first step writes its output more than once
        out, seen = traffic(lambda: layer(x, residual), x)
    # The engine makes the table in a launch of its own.
    assert seen[:2] == (2 + (caller in ("recompute", "converted")), 4)
    _, seen = traffic(lambda: out.backward(grad), x)
    sides = 1 / 8 / x.itemsize  # of a pass. The rest is values for each channel
    assert seen[:2] == (2, 6) and seen.narrow - 2 * sides < 0.25


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("converted", [False, True])
def test_8_bits_launch_as_often_as_the_exact_path_and_move_less(emulated, layout, dtype, converted):
    x, grad = (sample(SHAPE, dtype, layout).requires_grad_() for _ in range(2))
    packed = 9 / 8 / x.itemsize  # of a pass
    tail = Tail() if converted else ABN(32, activation="relu")
    model = nn.Sequential(tail, nn.Conv2d(32, 32, 1, groups=32).to(dtype))
    model = convert(model, bits=8) if converted else model
    with nullcontext() if converted else recompute(bits=8):
        model(x)
        out, seen = traffic(lambda: model(x), x)
    assert seen[:2] == (3, 3) and seen.narrow == pytest.approx(packed, abs=0.12)
    _, seen = traffic(lambda: out.backward(grad), x)  # one rebuild, and the layer's backward
    assert seen[:2] == (1 + 2, 1 + 3) and seen.narrow == pytest.approx(3 * packed, abs=0.24)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", [(80, 16, 7, 7), (40, 8, 14, 14)], ids=str)
def test_small_planes_move_in_whole_packs_by_full_warps(emulated, shape, dtype):
    x, grad = (sample(shape, dtype) for _ in range(2))
    layer = ABN(shape[1], activation="relu")
    _, seen = traffic(lambda: layer(x.requires_grad_()).backward(grad), x)
    assert seen.passes in (2 + 3, 2 + 5, 3 + 5)  # on chip both ways, forward, or neither
    assert seen.bytes_a_lane > 12


@pytest.mark.parametrize("shape", [(3000, 64), (40000, 3), (300, 16, 7, 7)], ids=str)
def test_merging_the_sums_stays_cheap_on_a_full_size_card(emulated, shape):
    emulated_backend()[1].multiprocessors = 132
    x = sample(shape, torch.bfloat16)
    _, seen = traffic(lambda: forward(x), x)
    assert 0 < seen.scratch < 0.75
