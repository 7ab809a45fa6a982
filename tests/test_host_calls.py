"""Python calls stand for the host's time, which a test cannot measure."""

import pytest
import torch

from abnkit.lab.bench.host import SHAPE, narrow_networks, python_calls


@pytest.mark.parametrize(
    ("network", "method", "most_added"),
    [
        ("ResNet-50", "convert", 200),
        ("chain", "ABN", 500),
        ("chain", "InPlaceABN", 1200),
        ("chain", "InPlaceABNSync", 1700),
    ],
)
def test_calls_beyond_stocks(network, method, most_added):
    models, x = narrow_networks(), torch.randn(SHAPE)
    counts = []
    for model in (models[network, "stock"], models[network, method]):
        python_calls(model, x)  # the first step sets things up
        counts.append(python_calls(model, x))
    assert counts[0] > 500 and counts[1] - counts[0] <= most_added
