"""State dicts, casts, copies and pickles."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn

from abnkit import ABN, InPlaceABN
from tests.oracle import assert_close, check_layer, randomise, sample

PRECISE = 123456.789  # beyond fp16's range and bf16's precision


@pytest.mark.parametrize(
    "cast",
    [
        lambda model: model.half(),
        lambda model: model.bfloat16(),
        lambda model: model.to("cpu", torch.float16),
        lambda model: model.type(torch.float16),
        lambda model: model.double().half().float(),
    ],
)
def test_statistics_never_pass_through_16_bits(cast):
    layer = InPlaceABN(2)
    layer.running_var.fill_(PRECISE)
    layer.num_batches_tracked.fill_(70_001)
    cast(nn.Sequential(layer))
    assert torch.equal(layer.running_var, torch.full((2,), PRECISE))
    assert layer.running_var.dtype == torch.float32
    assert layer.num_batches_tracked == 70_001


def test_dtype_of_statistics():
    assert ABN(2).double().running_var.dtype == torch.float64
    assert ABN(2, dtype=torch.bfloat16).running_var.dtype == torch.float32


@pytest.mark.parametrize("assign", [True, False])
def test_loading_keeps_statistics_wide(assign):
    layer, stock = ABN(2).half(), nn.BatchNorm2d(2)
    stock.running_var.fill_(PRECISE)
    layer.load_state_dict(stock.state_dict(), assign=assign)
    assert torch.equal(layer.running_var, stock.running_var)
    layer.load_state_dict(nn.BatchNorm2d(2).half().state_dict(), assign=assign)
    assert layer.running_var.dtype == torch.float32


@pytest.mark.parametrize("assign", [True, False])
def test_built_on_meta_then_loaded(best, assign):
    layer = InPlaceABN(3, device="meta")
    if not assign:
        layer.to_empty(device="cpu")
    layer.load_state_dict(randomise(ABN(3)).state_dict(), assign=assign)
    check_layer(layer, sample((9, 3)))
    assert layer.skipped_batches == 0


def test_checkpoint_without_a_batch_count():
    state = {k: v + 1 for k, v in ABN(2).state_dict().items() if k != "num_batches_tracked"}
    layer = ABN(2)
    layer.load_state_dict(state)
    assert layer.running_var.tolist() == [2, 2]


def saved_and_loaded(thing):
    file = io.BytesIO()
    torch.save(thing, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=not isinstance(thing, nn.Module))


def pair(kind, **arguments):
    return nn.Sequential(randomise(kind(4, **arguments)), randomise(kind(4, **arguments)))


@pytest.mark.parametrize("source", [lambda: pair(nn.BatchNorm1d), lambda: pair(ABN, scale="abs")])
def test_negative_weights_of_unclear_meaning_warn_once(source):
    state = saved_and_loaded(source().state_dict())
    with pytest.warns(UserWarning, match='0.weight.*scale="signed".*scale="abs"') as warned:
        pair(InPlaceABN).load_state_dict(state)
    assert len(warned) == 1


def test_clear_checkpoints_do_not_warn(recwarn):
    for scale in ("signed", "abs"):
        pair(InPlaceABN, scale=scale).load_state_dict(pair(nn.BatchNorm1d).state_dict())
    pair(InPlaceABN).load_state_dict(saved_and_loaded(pair(ABN).state_dict()))
    ABN(4).load_state_dict(nn.BatchNorm1d(4).state_dict())
    assert not recwarn


def test_batchnorm_checkpoint_gives_the_same_function_both_ways(best):
    stock, model = (
        pair(nn.BatchNorm1d).eval(),
        pair(InPlaceABN, activation="identity", scale="signed"),
    )
    model.eval().load_state_dict(stock.state_dict())
    x = sample((9, 4))
    assert_close(model(x.clone()), stock.double()(x.double()), 1e-5)
    stock.load_state_dict(model.state_dict())


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
@pytest.mark.parametrize("inplace", [False, True])
def test_copies(best, duplicate, inplace):
    layer = randomise(InPlaceABN(4, activation="elu", inplace=inplace)).half()
    layer(torch.full((3, 4), torch.nan))
    twin = duplicate(layer)
    assert repr(twin) == repr(layer) and twin.inplace is inplace
    assert twin.skipped_batches == 1
    check_layer(twin, sample((30, 4), torch.float16))
    assert layer.num_batches_tracked == 1
