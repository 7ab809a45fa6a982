"""Sync layers beside DistributedDataParallel's own collectives."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._python_dispatch import TorchDispatchMode

import abnkit
from tests.rewrite.same import assert_close, conv, images, scrambled
from tests.sync.joined import StockTwin, small_model
from tests.sync.ranks import Ranks


@pytest.fixture(scope="module")
def three():
    with Ranks(3) as ranks:
        yield ranks


def chain():
    return scrambled(
        nn.Sequential(*(m for _ in "abc" for m in (conv(), nn.BatchNorm2d(4), nn.ELU())))
    )


def uneven_epochs(counts, broadcast_buffers):
    stock, rank = chain(), dist.get_rank()
    model = abnkit.convert(copy.deepcopy(stock), sync=True)
    wrapped = DistributedDataParallel(model, broadcast_buffers=broadcast_buffers)
    optimizers = [torch.optim.SGD(m.parameters(), 0.01) for m in (model, stock)]
    for epoch in (counts, counts[::-1], [1, 1, 1]):
        batches = images(max(epoch), 3, 2, 4, 3, 3)
        with wrapped.join():
            for x in batches[: epoch[rank], rank]:
                optimizers[0].zero_grad()
                (3 * wrapped(x).sin().sum()).backward()
                optimizers[0].step()
        for number, x in enumerate(batches):
            optimizers[1].zero_grad()
            stock(x[[count > number for count in epoch]].flatten(0, 1)).sin().sum().backward()
            optimizers[1].step()
        assert_close(model.state_dict(), stock.state_dict())
    assert not model._forward_pre_hooks


@pytest.mark.parametrize("broadcast_buffers", [True, False])
@pytest.mark.parametrize("counts", [[1, 4, 2], [0, 2, 2]], ids=str)
def test_join_finishes_with_the_joined_statistics(three, counts, broadcast_buffers):
    three.run(uneven_epochs, counts, broadcast_buffers)


class CollectiveLog(TorchDispatchMode):
    """Lists the collectives that this rank starts, each with its group's size."""

    def __init__(self):
        super().__init__()
        self.entries = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "c10d":
            group = dist.ProcessGroup.unbox(args[1])
            size = sum(tensor.numel() for tensor in args[0])
            self.entries.append((group.size(), group is dist.group.WORLD, op.__name__, size))
        return op(*args, **(kwargs or {}))


def collectives_under_join(counts, options):
    model = abnkit.convert(chain(), sync=True)
    wrapped = DistributedDataParallel(model, bucket_cap_mb=1e-4, **options)
    with CollectiveLog() as log, wrapped.join():
        for _ in range(counts[dist.get_rank()]):
            wrapped(images()).sum().backward()
    return log.entries


@pytest.mark.parametrize(
    "options", [{}, {"broadcast_buffers": False}, {"find_unused_parameters": True}], ids=str
)
@pytest.mark.parametrize("counts", [[1, 4, 3], [0, 2, 2]], ids=str)
def test_join_starts_collectives_in_one_order_over_all_groups(three, counts, options):
    """NCCL needs that. Rank 0 runs out first, so it is in no group of two."""
    first, *others = three.run(collectives_under_join, counts, options)
    assert others[0] == others[1] and any(size == 2 for size, *_ in others[0])
    assert first == [entry for entry in others[0] if entry[0] == 3]


def synchronised_by_torch(kind):
    model, x, rank = (
        small_model(kind, scale="signed").double(),
        images(3, 2, 3, 4, 4),
        dist.get_rank(),
    )
    stock = StockTwin(model)
    wrapped = DistributedDataParallel(nn.SyncBatchNorm.convert_sync_batchnorm(model))
    (3 * wrapped(x[rank]).sin().sum()).backward()
    stock(x.flatten(0, 1)).sin().sum().backward()
    stock.check(model, torch.float64)

    pair, layer = dist.new_group([0, 1]), model[1]
    joined = x[:2].flatten(0, 1).repeat(1, 2, 1, 1) if rank < 2 else x[2].repeat(1, 2, 1, 1)
    nn.SyncBatchNorm.convert_sync_batchnorm(model, pair)
    nn.SyncBatchNorm.convert_sync_batchnorm(model)  # which leaves a chosen group alone
    layer.momentum = 1.0
    layer(x[rank].repeat(1, 2, 1, 1))
    assert_close(layer.running_mean, joined.mean((0, 2, 3)))
    abnkit.set_active_group(model, None)
    layer(x[rank].repeat(1, 2, 1, 1))
    assert_close(layer.running_mean, x.mean((0, 1, 3, 4)).repeat(2))


@pytest.mark.parametrize("kind", [abnkit.ABN, abnkit.InPlaceABN, abnkit.InPlaceABNSync])
def test_convert_sync_batchnorm_synchronises_the_layers(three, kind):
    three.run(synchronised_by_torch, kind)


def join_that_throws_or_is_off():
    wrapped = DistributedDataParallel(abnkit.convert(chain(), sync=True))
    with wrapped.join(enable=False):
        wrapped(images()).sum().backward()
    with (
        pytest.raises(RuntimeError, match="exhausted"),
        wrapped.join(throw_on_early_termination=True),
    ):
        [wrapped(images()).sum().backward() for _ in range(1 + dist.get_rank())]


def test_join_that_throws_does_so_on_every_rank(three):
    three.run(join_that_throws_or_is_off)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.middle, self.top = chain(), conv().double(), chain()

    def forward(self, x, uses_middle):
        y = self.body(x)
        return self.top(torch.where(uses_middle, self.middle(y), y) if uses_middle.any() else y)


def with_unused_parameters():
    stock, x, rank = Heads(), images(3, 4, 3, 3), dist.get_rank()
    model = abnkit.convert(copy.deepcopy(stock), sync=True)
    wrapped = DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1e-5)
    uses_middle = torch.tensor([True, False, False]).view(3, 1, 1, 1)
    for _ in range(2):
        (3 * wrapped(x[rank, None], uses_middle[rank, None]).sin().sum()).backward()
        stock(x, uses_middle).sin().sum().backward()
    assert_close(*([weight.grad for weight in m.parameters()] for m in (model, stock)))


def test_buckets_that_fill_at_different_moments(three):
    three.run(with_unused_parameters)


def after_a_subgroup_of_some():
    dist.new_group([0, 2])
    stock, x = chain(), images(3, 4, 3, 3)
    model = abnkit.convert(copy.deepcopy(stock), sync=True)
    abnkit.set_active_group(model, dist.new_group())
    assert_close(model(x[dist.get_rank(), None]), stock(x)[dist.get_rank(), None])
    dist.barrier(dist.new_group())  # the ranks still number their groups alike


def test_ranks_with_different_subgroups(three):
    three.run(after_a_subgroup_of_some)
