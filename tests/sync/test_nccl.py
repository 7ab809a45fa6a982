"""Tests sync on this machine's GPUs. NCCL takes one rank per GPU, so one GPU gets two on gloo."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from abnkit import ABNSync, InPlaceABNSync
from abnkit.sync.groups import GroupChoice
from tests.oracle import (
    DTYPES,
    HALVES,
    LAYOUTS,
    TOLERANCES,
    Oracle,
    OverwritingABNSync,
    assert_close,
    in_layout,
    randomise,
    sample,
)
from tests.sync.joined import collectives, joined_batch, share
from tests.sync.ranks import Ranks, device
from tests.sync.test_replicas import model_step, replicated_layer
from tests.sync.test_training import ddp_step, train_half_then_evaluate
from tests.sync.test_values import non_finite

CARDS = min(torch.cuda.device_count(), 8)
BUILD_SECONDS = 1200  # the first call may have to compile the kernels

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a GPU and NCCL"),
]
both = pytest.mark.parametrize("kind", [ABNSync, OverwritingABNSync])


def started(size, backend):
    with Ranks(size, backend, "cuda", group_timeout=BUILD_SECONDS) as ranks:
        ranks.run(joined_batch, ABNSync, (2,) * size, (3, 4), timeout=BUILD_SECONDS)
        yield ranks


@pytest.fixture(scope="module")
def nccl():
    yield from started(CARDS, "nccl")


@pytest.fixture(scope="module")
def pair():
    yield from started(2, "nccl" if CARDS > 1 else "gloo")


def exchanging(function, *arguments):
    """Makes even a single rank go through NCCL."""
    with mock.patch.object(GroupChoice, "peers", return_value=dist.group.WORLD):
        return function(*arguments)


def uneven(size):
    return (3, 0, 1, 5, 2, 1, 4, 2)[:size]


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_equals_the_joined_batch(nccl, pair, kind, dtype, layout):
    nccl.run(exchanging, joined_batch, kind, uneven(nccl.size), (19, 9, 7), dtype, layout)
    pair.run(joined_batch, kind, (1, 4), (19, 9, 7), dtype, layout)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("sizes", [(1, 1), (0, 2)])
def test_40000_values_a_sample(pair, dtype, sizes):
    pair.run(joined_batch, InPlaceABNSync, sizes, (3, 200, 200), dtype, "planar", 3.0)


def test_a_non_finite_value_is_skipped_on_all_ranks(pair):
    pair.run(non_finite, torch.inf, torch.float16)


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [("autocast", torch.float16), ("plain", torch.bfloat16), ("non-reentrant", torch.float32)],
)
def test_ddp(pair, mode, dtype):
    pair.run(ddp_step, InPlaceABNSync, mode, dtype)


def test_half_model_trains_then_evaluates(pair):
    pair.run(train_half_then_evaluate)


def beside_sync_batch_norm(dtype, layout):
    sizes = [2 + rank for rank in range(dist.get_world_size())]
    ours = randomise(InPlaceABNSync(16)).to(device())
    stock = nn.SyncBatchNorm(16).to(device())
    stock.load_state_dict(ours.state_dict())
    x = sample((sum(sizes), 16, 14, 14), dtype, mean=1)
    x, grad = (
        in_layout(share(tensor, sizes), layout).to(device())
        for tensor in (x, Oracle(ours, x).cotangent(x))
    )
    results = []
    for layer, call in ((ours, ours), (stock, lambda x: nn.functional.leaky_relu(stock(x)))):
        leaf = x.clone().requires_grad_()
        out = call(leaf.clone())
        results.append([out, *torch.autograd.grad(out, [leaf, *layer.parameters()], grad)])

    output_tolerance, gradient_tolerance = TOLERANCES[dtype]
    for index, (value, truth) in enumerate(zip(*results, strict=True)):
        assert_close(value, truth, gradient_tolerance if index else output_tolerance)
    assert_close(ours.running_mean, stock.running_mean, 1e-5)
    assert_close(ours.running_var, stock.running_var, 1e-5)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_agrees_with_sync_batch_norm(nccl, dtype, layout):
    nccl.run(exchanging, beside_sync_batch_norm, dtype, layout)


def steps_without_a_wait(kind):
    layer = kind(16).to(device())
    x = sample((4, 16, 8, 8), torch.float16).to(device()).requires_grad_()
    layer(x.clone()).sum().backward()  # an in-place layer's first call counts its kept channels
    torch.cuda.synchronize()
    torch.cuda.set_sync_debug_mode("error")
    try:
        with collectives() as calls:
            layer(x.clone()).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return calls


@both
def test_one_collective_each_way_and_no_host_wait(nccl, kind):
    for calls in nccl.run(exchanging, steps_without_a_wait, kind):
        assert calls == [(3 * 16, torch.float64)] * 2


def under_stock_data_parallel(devices):
    with pytest.raises(RuntimeError, match=r"Use abnkit\.DataParallel"):
        nn.DataParallel(InPlaceABNSync(3).cuda(), devices)(sample((4, 3)).cuda())


def test_replicas():
    devices = ["cuda:0", f"cuda:{min(1, CARDS - 1)}"]
    with Ranks(1, backend=None, device="cuda") as process:
        large = (InPlaceABNSync, devices, (8, 2, 257, 257), torch.float16, "planar", 3.0)
        process.run(replicated_layer, *large, timeout=BUILD_SECONDS)
        process.run(model_step, InPlaceABNSync, "plain", torch.float16, devices)
        process.run(under_stock_data_parallel, [0, min(1, CARDS - 1)], native=False)
