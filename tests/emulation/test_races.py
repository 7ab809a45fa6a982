"""Two threads of a launch must have a barrier between them, if one writes what the other uses."""

import pytest
import torch

from abnkit import ABN, ops, recompute
from abnkit.ops.activations import CODES
from tests.emulation.card import checking_races
from tests.oracle import OverwritingABN, check_layer, randomise, sample

# Each shape takes another path through memory, and spans several blocks when it is streamed.
SHAPES = {
    "columns": (300, 72),
    "folded lines": (3301, 3),
    "small planes": (45, 8, 7, 7),
    "folded small planes": (91, 3, 7, 7),
    "ragged rows": (3, 2, 53, 53),
}
every_shape = pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)


@every_shape
@pytest.mark.parametrize(
    ("kind", "activation"), [(ABN, "relu"), (OverwritingABN, "leaky_relu"), (OverwritingABN, "elu")]
)
def test_layers(emulated, shape, kind, activation):
    layer = randomise(kind(shape[1], activation=activation))
    layer.weight.data[1] = 0  # a channel to keep
    with checking_races():
        check_layer(layer, sample(shape, torch.float16), sample(shape, torch.float16))


@every_shape
def test_counters_and_overwriting_in_the_launch_that_settles_the_statistics(emulated, shape):
    channels = shape[1]
    x, skipped = sample(shape, mean=3), torch.zeros(channels + 1, dtype=torch.int64)
    running = ops.Running(torch.zeros(channels), torch.ones(channels), torch.tensor(0), skipped)
    means = x.transpose(0, 1).flatten(1).mean(1)
    settings = (True, None, 1e-5, CODES["relu"], 1.0, None, None)
    with checking_races():
        for poison in (torch.inf, 0):
            batch = x + 2 * (poison == 0)
            batch[0, [0, -1]] += poison
            ops.forward(batch, None, None, None, None, True, running, *settings)
    assert running.batches == 2 and skipped.tolist() == [1, *[0] * (channels - 2), 1, 1]
    torch.testing.assert_close(running.mean, means + 1 + skipped[:-1])


@every_shape
def test_8_bits(emulated, shape):
    x = sample(shape, torch.bfloat16).requires_grad_()
    with checking_races():
        with recompute(bits=8):
            out = ABN(shape[1], activation="relu")(x, sample(shape, torch.bfloat16))
            loss = out.sin().sum()
        loss.backward()
    assert x.grad.isfinite().all()
