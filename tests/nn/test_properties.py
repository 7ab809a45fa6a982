"""Random shapes, strides, dtypes and activations against the oracle."""

import math
import os

import pytest
import torch
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from tests.nn.test_values import LAYERS
from tests.oracle import DTYPES, LAYOUTS, check_layer, in_layout, randomise, sample

pytestmark = pytest.mark.usefixtures("backend")


def restrided(x, how):
    """Returns the same values with other strides, through differentiable steps."""
    if how in LAYOUTS:
        return in_layout(x, how)
    if how == "unaligned":
        return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)
    if how == "cropped":
        return torch.cat([x, x], dim=-1)[..., : x.size(-1)]
    return x.transpose(0, -1).contiguous().transpose(0, -1)


STRIDES = st.sampled_from([*LAYOUTS, "unaligned", "cropped", "transposed"])


@settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("ABNKIT_TEST_EXAMPLES", "150")),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
@given(
    batch=st.integers(1, 40),
    channels=st.integers(6, 40) | st.sampled_from([64, 257]),
    space=st.lists(st.integers(1, 7), max_size=3),
    dtype=st.sampled_from(DTYPES),
    weight_dtype=st.sampled_from(DTYPES),
    layer=st.sampled_from(LAYERS) | st.sampled_from(LAYERS[-6:]),
    strides=st.tuples(STRIDES, st.none() | STRIDES, STRIDES),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    zero_every=st.sampled_from([None, 2, 5]),
)
def test_any_call(batch, channels, space, dtype, weight_dtype, layer, strides, flags, zero_every):
    assume(3 <= batch * math.prod(space) <= 40_000 / channels)
    torch.manual_seed(0)
    (kind, activation), (training, affine, tracks) = layer, flags
    layer = kind(channels, 1e-5, 0.1, affine, tracks, activation, dtype=weight_dtype)
    randomise(layer).train(training)
    if affine and zero_every:
        layer.weight.data[::zero_every] = 0
    shape = (batch, channels, *space)
    check_layer(
        layer,
        sample(shape, dtype, mean=0.5),
        strides[1] and sample(shape, dtype),
        call=lambda x, r: layer(restrided(x, strides[0]), strides[1] and restrided(r, strides[1])),
        grad=lambda grad: restrided(grad, strides[2]),
    )
