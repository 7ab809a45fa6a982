"""Bad input is refused by name, before anything is written."""

import copy

import pytest
import torch

from abnkit import ABN, InPlaceABN
from abnkit.functional import abn, inplace_abn
from tests.oracle import OverwritingABN, sample

SHAPE = (2, 4, 3, 3)


@pytest.mark.parametrize("kind", [ABN, OverwritingABN])
@pytest.mark.parametrize(
    ("x", "residual", "settings", "message"),
    [
        (sample((2, 5, 3, 3)), None, {}, r"\(N, 4, \.\.\.\).*got \(2, 5, 3, 3\)"),
        (torch.ones(4), None, {}, r"got \(4,\)"),
        (torch.ones(SHAPE, dtype=torch.int64), None, {}, "torch.int64"),
        (sample((1, 4, 1, 1)), None, {}, "more than 1 value per channel"),
        (sample(SHAPE), sample((1, 4, 3, 3)), {}, "residual has shape"),
        (sample(SHAPE), 1.0, {}, "residual must be a tensor"),
        (sample(SHAPE), torch.ones(SHAPE, device="meta"), {}, "residual is on meta"),
        (sample(SHAPE), sample(SHAPE).to_sparse(), {}, "sparse"),
        (sample(SHAPE), None, {"activation": "swish"}, "unknown activation 'swish'.*silu"),
        (sample(SHAPE), None, {"activation_param": -0.1}, "activation_param must be"),
        (sample(SHAPE), None, {"eps": -1e-5}, "eps must be"),
        (sample(SHAPE), None, {"running_var": torch.ones(4).half()}, "Keep it in float32"),
    ],
)
def test_bad_call(kind, x, residual, settings, message):
    layer = kind(4)
    for name, value in settings.items():
        setattr(layer, name, value)
    before, state = x.clone(), copy.deepcopy(layer.state_dict())
    with pytest.raises((TypeError, ValueError), match=rf"{kind.__name__}\(4\).*{message}"):
        layer(x, residual)
    assert torch.equal(x, before)
    assert all(map(torch.equal, layer.state_dict().values(), state.values()))


@pytest.mark.parametrize(
    "arguments",
    [
        {"num_features": 0},
        {"num_features": 2.5},
        {"eps": -1},
        {"eps": "1e-5"},
        {"momentum": 1.5},
        {"activation": torch.nn.ReLU()},
        {"activation_param": float("nan")},
        {"activation_param": float("inf")},
        {"scale": "absolute"},
        {"dtype": torch.int32},
    ],
    ids=str,
)
def test_bad_construction(arguments):
    with pytest.raises((TypeError, ValueError), match=f"InPlaceABN.*{next(iter(arguments))}"):
        InPlaceABN(**{"num_features": 4, **arguments})


@pytest.mark.parametrize("function", [abn, inplace_abn])
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"weight": torch.ones(3)}, r"weight has shape \(3,\)"),
        ({"training": False}, "pass both"),
        ({"running_mean": torch.ones(4)}, "pass both"),
        ({"running_mean": torch.ones(4), "running_var": torch.ones(4), "momentum": None}, "1/n"),
    ],
)
def test_bad_functional_call(function, arguments, message):
    with pytest.raises(ValueError, match=f"{function.__name__}: .*{message}"):
        function(sample(SHAPE), **arguments)
