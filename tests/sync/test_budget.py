"""A budget beside DDP, both kinds of FSDP, and synchronised norms."""

import copy

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import abnkit
from abnkit.rewrite.budgeting import planner_of
from tests.remat.budget.models import loss_of, replays, residual, twins
from tests.rewrite.same import Block, assert_close, images, scrambled
from tests.sync.test_sharded import gradients, shard


def synchronised(strategy, exclude):
    """Each rank has its own batch size and budget, and so its own plan."""
    rank, stock = dist.get_rank(), scrambled(residual(8))
    model = DistributedDataParallel(copy.deepcopy(stock))
    abnkit.convert(model, strategy, sync=True, budget=["min", 0.6][rank], exclude=exclude)
    for _ in range(2):
        x = images(5, 4, 8, 8)
        loss_of(model(x.split(3)[rank])).backward()
        (sum(map(loss_of, stock(x).split(3))) / 2).backward()
        for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
            assert_close(ours.grad, theirs.grad)
        assert_close(list(model.buffers()), list(stock.buffers()))
    return replays(model)


@pytest.mark.parametrize(("strategy", "exclude"), [("recompute", "module.1"), ("inplace", None)])
def test_ddp_with_synchronised_norms(two, strategy, exclude):
    assert all(two.run(synchronised, strategy, exclude))


class Wide(nn.Sequential):
    """With a weight that would be borrowed, and not copied, if it were not sharded."""

    def __init__(self):
        super().__init__(nn.Linear(72, 72), nn.GELU(), nn.LayerNorm(72))


def sharded(version, options):
    model = nn.Sequential(Block(), Block(), Wide(), Wide(), Wide(), Block())
    models = [shard(m, version, (Block, Wide), **options) for m in twins(model)]
    x = images(2, 8, 4, 12, 72)[dist.get_rank()]
    for _ in range(2):
        assert_close(*(gradients(model, x) for model in models))
    return {part.ops for part in abnkit.summary(models[1]).plan.modules}


@pytest.mark.parametrize(
    ("version", "options"),
    [(1, {}), (1, {"use_orig_params": True}), (2, {"reshard_after_forward": True})],
)
def test_fsdp(two, version, options):
    for ops in two.run(sharded, version, options):
        assert {"convolution", "addmm"} <= ops


def test_replicas():
    stock, planned = twins(residual(), sync=True)
    parallel = abnkit.DataParallel(planned, ["cpu", "cpu"])
    for _ in range(2):
        x = images(4, 4, 8, 8)
        assert_close(gradients(parallel, x), gradients(stock, x))
    # The first replica records the synchronised norms, and the summary has whichever ended last.
    assert any(plan.solution.seconds > 0 for plan in planner_of(planned).plans)
