"""Fails when PyTorch changes what abnkit/sync/_private.py relies on."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook

from abnkit.sync import _private as private

CPU = torch.device("cpu")


def groups():
    parent = dist.new_group(timeout=timedelta(seconds=41))
    group = private.unregistered_group(parent, [0, 1], CPU, "test")
    dist.all_reduce(total := torch.ones(1), dist.ReduceOp.SUM, group)
    assert total == 2 and group._get_backend(CPU).options._timeout == timedelta(seconds=41)
    assert private.unregistered_group(parent, [0, 1], torch.device("meta"), "test") is None


def ddp_state():
    seen, wrapped = [], nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    wrapped.module.register_forward_pre_hook(lambda *_: seen.append(private.running_ddp()))
    wrapped(torch.ones(1)).backward()
    assert seen.pop() is wrapped and private.running_ddp() is None
    for options in ({}, {"enable": False}, {"throw_on_early_termination": True}):
        with wrapped.join(**options):
            assert private.goes_on_without_joined_ranks(wrapped) == (not options)


def place_in_the_join_hook():
    wrapped, seen = nn.parallel.DistributedDataParallel(nn.Linear(1, 1)), []
    wrapped.register_comm_hook(
        None, lambda _, bucket: seen.append("bucket") or noop_hook(_, bucket)
    )
    with (
        private.after_forward_collectives(wrapped, lambda: seen.append("callback")),
        wrapped.join(),
    ):
        for _ in range(dist.get_rank()):
            wrapped(torch.ones(1)).backward()
    assert seen == ["callback", "bucket"]


def test_after_forward_collectives(two):
    two.run(place_in_the_join_hook, native=False)


def test_unregistered_group(two):
    two.run(groups, native=False)


def test_state_of_distributed_data_parallel(two):
    two.run(ddp_state, native=False)
