"""Ranks that die, fall behind or run another layer."""

import copy
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch import nn

from abnkit import InPlaceABNSync
from abnkit.sync.pairing import Label
from tests.oracle import sample
from tests.sync.joined import check_joined
from tests.sync.ranks import DIED, Ranks


def model_of(*channels, **options):
    names = ("first", "second")
    return nn.ModuleDict(
        {
            n: InPlaceABNSync(c, inplace=True, **options)
            for n, c in zip(names, channels, strict=False)
        }
    )


def forward(layer):
    return layer(sample((4, layer.num_features))).sum()


def rank_one_stops(how, when):
    # Its own group has the short timeout, so that a slow start cannot trip it.
    dist.barrier()
    model = model_of(3, group=dist.new_group(timeout=timedelta(seconds=2)))
    forward(model.first).backward()
    loss = forward(model.first) if when == "backward" else None
    if dist.get_rank() == 1:
        return os._exit(1) if how == "dies" else None
    started = time.monotonic()
    with pytest.raises(RuntimeError, match=rf"Sync\(3\) at 'first' on rank 0 .* its {when} exch"):
        forward(model.first) if loss is None else loss.backward()
    return time.monotonic() - started


@pytest.mark.parametrize("how", ["dies", "skips"])
@pytest.mark.parametrize("when", ["forward", "backward"])
def test_the_others_fail_within_the_timeout(how, when):
    with Ranks(2) as ranks:
        seconds, other = ranks.run(rank_one_stops, how, when, may_die=True)
    assert seconds < 10
    assert (other == DIED) == (how == "dies")


def wrong_layer(channels, after_a_step, cloned):
    model = model_of(*channels, group=dist.new_group())
    if cloned:
        model.second = copy.deepcopy(model.first)
    if after_a_step:
        (forward(model.first) + forward(model.second)).backward()
        if dist.get_rank() == 0:
            InPlaceABNSync(1)  # so only the layers' first uses can tell them apart
    name = "second" if dist.get_rank() == 1 else "first"
    x = sample((4, model[name].num_features))
    before = [tensor.clone() for tensor in (x, *model.buffers())]
    with pytest.raises(RuntimeError, match=f"at '{name}' .* paired with the wrong layer"):
        model[name](x)
    assert all(map(torch.equal, (x, *model.buffers()), before))
    torch.manual_seed(0)
    check_joined(model.first, sample((8, channels[0], 2)), (3, 5), group=model.first.group)


@pytest.mark.parametrize(
    ("channels", "after_a_step", "cloned"),
    [
        ((3, 3), False, False),
        ((3, 3), False, True),
        ((3, 3), True, False),
        ((3, 2048), False, False),
    ],
)
def test_another_layer_is_detected_before_anything_is_written(channels, after_a_step, cloned):
    with Ranks(2) as ranks:
        ranks.run(wrong_layer, channels, after_a_step, cloned)


def wrong_pass(case):
    model = model_of(3)
    losses = [forward(model.first), forward(model.first)]
    skips = case == "skipped backward" and dist.get_rank() == 1
    with pytest.raises(RuntimeError, match=r"at 'first' .* paired with the wrong layer or pass"):
        forward(model.first) if skips else losses[dist.get_rank()].backward()


@pytest.mark.parametrize("case", ["skipped backward", "another call's backward"])
def test_another_pass_is_detected(two, case):
    two.run(wrong_pass, case)


def extra_layers_on_one_rank():
    if dist.get_rank() == 0:
        model_of(3, 3)
    model = model_of(3, 3)
    for _ in range(2):
        for layer in model.values():
            check_joined(layer, sample((5, 3, 2)), (2, 3))
        if dist.get_rank() == 0:
            copy.deepcopy(model)  # as for an average of the weights


def test_layers_of_one_ranks_own_are_no_mismatch():
    with Ranks(2) as ranks:
        ranks.run(extra_layers_on_one_rank)


def test_labels_that_only_average_alike_fit_on_no_rank():
    labels = [Label(False, 9, exchange) for exchange in (4, 5, 6)]
    total = [sum(column) for column in zip(*(label.encoded() for label in labels), strict=True)]
    assert not any(label.fits(total, 3) for label in labels)


def one_value_in_all():
    model = model_of(3)
    with pytest.raises(ValueError, match=r"at 'first'.* one in the joined batch"):
        model.first(sample((dist.get_rank(), 3)))
    assert model.first.num_batches_tracked == 0


def test_one_value_in_the_joined_batch_raises_on_every_rank(two):
    two.run(one_value_in_all)


def bad_input():
    with pytest.raises(ValueError, match=r"expected an input of shape \(N, 3"):
        InPlaceABNSync(3)(sample((4, 2)))
    out = InPlaceABNSync(3)(sample((4, 3)))
    out += 1
    with pytest.raises(RuntimeError, match="residual="):
        out.sum().backward()


def test_errors_are_those_of_a_local_layer(two):
    two.run(bad_input)
