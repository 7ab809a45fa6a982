"""Checkpoints of inplace_abn: loaded as they are, and rewritten for signed weights."""

import warnings
from collections import OrderedDict

import pytest
import torch
from torch import nn

import abnkit
from abnkit import compat
from tests.oracle import randomise, sample


def model_of(package, dtype=torch.float32):
    shared = package.InPlaceABN(4, eps=1e-2)
    layers = [
        nn.BatchNorm1d(4),
        package.ABN(4),
        shared,
        package.InPlaceABNSync(4, eps=1e-3),
        package.InPlaceABN(4, affine=False),
        shared,
    ]
    model = nn.Sequential(*map(randomise, layers)).to(dtype)
    shared.weight.data[1] = 0
    return model


def as_that_package_saves(model):
    """Returns the state dict without abnkit's metadata."""
    state = OrderedDict((key, value.clone()) for key, value in model.state_dict().items())
    state._metadata = {name: {"version": 2} for name, _ in model.named_modules()}
    return state


def load_quietly(model, state, **options):
    with warnings.catch_warnings(action="error"):
        model.load_state_dict(state, **options)
    return model


@pytest.mark.parametrize("metadata", [True, False])
def test_checkpoint_without_batch_counts(best, metadata):
    old, x = model_of(compat)[1:].eval(), sample((5, 4))
    state = as_that_package_saves(old)
    for key in [key for key in state if key.endswith("num_batches_tracked")]:
        del state[key]
    new = load_quietly(model_of(compat)[1:], state if metadata else dict(state))
    assert torch.equal(new.eval()(x), old(x))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("guide", ["old", "new"])
@pytest.mark.parametrize("source", [as_that_package_saves, nn.Module.state_dict, "dict"])
def test_to_signed_is_exact(best, dtype, guide, source):
    old, new = model_of(compat, dtype), model_of(abnkit, dtype)
    state = dict(old.state_dict()) if source == "dict" else source(old)
    before = {key: value.clone() for key, value in state.items()}
    metadata = repr(getattr(state, "_metadata", None))

    signed = compat.to_signed(old if guide == "old" else new, state)
    assert all(torch.equal(state[key], before[key]) for key in before)
    assert repr(getattr(state, "_metadata", None)) == metadata
    load_quietly(new, compat.to_signed(new, signed))  # a second time changes nothing
    for training in (False, True):
        x = sample((9, 4), dtype)
        assert torch.equal(new.train(training)(x), old.train(training)(x))


def test_to_signed_keeps_eps_beside_16_bit_weights(best):
    old, x = randomise(compat.InPlaceABN(4)).half().eval(), sample((9, 4))
    new = load_quietly(abnkit.InPlaceABN(4), compat.to_signed(old, old.state_dict()))
    assert torch.equal(new.eval()(x.clone()), old(x))


def test_to_signed_refuses_a_model_that_does_not_fit():
    model = model_of(compat)
    with pytest.raises(ValueError, match=r"no '2\.weight'.*'module\.'"):
        compat.to_signed(model, {f"module.{k}": v for k, v in model.state_dict().items()})
    with pytest.raises(ValueError, match="no InPlaceABN"):
        compat.to_signed(model[:2], model.state_dict())
