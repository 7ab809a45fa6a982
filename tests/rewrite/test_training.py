"""Memory, and the ways in which a converted model is run."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import abnkit
from abnkit.lab.models import build_model
from tests.rewrite.same import (
    STRATEGIES,
    Parts,
    assert_close,
    assert_same,
    blocks,
    conv,
    fused,
    held,
    images,
    pair,
    scrambled,
    step,
)
from tests.rewrite.test_model import FunctionalNormAct
from tests.sync.ranks import Ranks


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("sync", [False, True])
def test_resnet50_meets_its_targets(strategy, sync):
    with torch.device("meta"):
        stock, x = build_model("resnet50"), torch.empty(32, 3, 224, 224)
    converted = abnkit.convert(copy.deepcopy(stock), strategy, sync=sync)
    assert held(converted, x) <= 0.57 * held(stock, x)
    peaks = [abnkit.profile_memory(model, x).peak_bytes for model in (converted, stock)]
    assert peaks[0] <= 0.62 * peaks[1]


def test_turns_recompute_on_for_abnkits_layers():
    model = scrambled(nn.Sequential(conv(), abnkit.ABN(4, activation="relu"), conv()))
    converted, x = abnkit.convert(copy.deepcopy(model)), images(8, 4, 16, 16)
    assert_same(model, converted)
    assert x.nbytes <= held(model, x) - held(converted, x) < 1.01 * x.nbytes


def test_bits_are_passed_on():
    x = images(8, 4, 16, 16).float()
    exact, small = (held(abnkit.convert(blocks(4), bits=bits), x) for bits in (None, 8))
    assert small < 0.5 * exact


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_only_inplace_lets_a_convolutions_output_go(strategy):
    unit, storages = nn.Sequential(conv(), nn.BatchNorm2d(4), nn.LeakyReLU()).double(), []
    unit[0].register_forward_hook(
        lambda *given: storages.append(StorageWeakRef(given[2].untyped_storage()))
    )
    out = abnkit.convert(unit, strategy)(images())
    assert out.requires_grad and storages[0].expired() == (strategy == "inplace")


def test_autocast_matches_stock():
    stock, converted = (model.float() for model in pair(blocks()))
    with torch.autocast("cpu", torch.bfloat16):
        got, expected = (
            step(m, images(2, 4, 4, 4).float().fill_(1).cumsum(2)) for m in (converted, stock)
        )
    assert got["outputs"][0].dtype == expected["outputs"][0].dtype == torch.bfloat16
    torch.testing.assert_close(got["outputs"], expected["outputs"], rtol=0.05, atol=0.05)
    assert fused(converted)["0.bn2"] == "identity"  # its float32 residual promotes the sum


def test_gradient_penalty():
    results, x = [], images().requires_grad_()
    for model in pair(blocks()):
        (slope,) = torch.autograd.grad(model(x).square().sum(), x, create_graph=True)
        results.append(torch.autograd.grad(slope.square().sum(), list(model.parameters())))
    assert_close(*results)


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.blocks, self.reentrant = blocks(3), reentrant

    def forward(self, x):
        x = self.blocks[0](x)
        x = checkpoint(self.blocks[1], x, use_reentrant=self.reentrant)
        return checkpoint(lambda y: self.blocks[2:](y), x, use_reentrant=self.reentrant)


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoints_inside(reentrant, strategy):
    x = images()
    got, expected = (step(m, x) for m in pair(Checkpointed(reentrant), strategy=strategy)[::-1])
    # Stock counts a checkpointed batch twice in its statistics.
    assert got.pop("buffers")["blocks.1.bn.num_batches_tracked"] == 1
    del expected["buffers"]
    assert_close(got, expected)


def test_functional_call_and_vmap():
    x = images()

    def gradients(model):
        def loss(parameters, sample):
            return torch.func.functional_call(model, parameters, sample[None]).square().sum()

        parameters = {name: 2 * weight for name, weight in model.eval().named_parameters()}
        return loss(parameters, x[0]), torch.vmap(torch.func.grad(loss), (None, 0))(parameters, x)

    assert_close(*map(gradients, pair(blocks(1))))


def test_compiles_to_one_graph():
    stock, converted = pair(blocks(1).append(FunctionalNormAct(4)))
    converted.compile(backend="aot_eager", fullgraph=True)
    assert_close(step(converted, x := images()), step(stock, x))


class Breaks(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = blocks(1), blocks(1)

    def forward(self, x):
        return self.second(torch.compiler.disable(self.first)(x))


def test_partly_compiled():
    stock, converted = pair(Breaks(), strategy="inplace")
    converted.compile(backend="aot_eager")
    assert_close(step(converted, x := images()), step(stock, x))
    assert fused(converted)["first.0.bn2"] == "add relu"


def _mixed():
    return blocks().append(FunctionalNormAct(4)).append(abnkit.InPlaceABN(4, inplace=False))


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_replicas_share_statistics(strategy):
    stock, converted = pair(_mixed(), strategy=strategy, sync=True)
    replicated = abnkit.DataParallel(converted, ["cpu"] * 3)
    assert_same(
        stock,
        converted,
        images(7, 4, 3, 3),
        lambda m, x: (m if m is stock else replicated.train(m.training))(x),
    )
    x = images(12, 4, 16, 16)
    assert held(replicated.train(), x) < 0.7 * held(stock.train(), x)


def test_replicas_without_sync_use_their_own_share():
    models = [abnkit.DataParallel(model, ["cpu"] * 2) for model in pair(blocks())]
    assert_same(*models, images(4, 4, 3, 3))


class Projection(Parts):
    def forward(self, x):
        out = self.bn(self.conv(x))
        out += self.bn2(self.conv2(x))
        return self.relu(out)


def _train_on_a_share(source):
    torch.manual_seed(0)
    stock = scrambled((_mixed() if source == "sync=True" else blocks()).append(Projection()))
    x = images(5, 4, 3, 3)
    model = copy.deepcopy(stock)
    if source == "SyncBatchNorm":
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model)
    abnkit.convert(model, sync=source == "sync=True")
    if dist.get_rank() == 0:  # so the ranks fuse differently
        model[-1].bn.register_forward_hook(lambda *_: None)
    share = slice(0, 2) if dist.get_rank() == 0 else slice(2, 5)
    # On a CPU, DistributedDataParallel refuses any SyncBatchNorm.
    wrapped = nn.parallel.DistributedDataParallel(model) if source == "sync=True" else model
    for _ in range(2):
        out, whole = wrapped(x[share]), stock(x)
        (2 * out.square().sum()).backward()
        whole.square().sum().backward()
        assert_close(out, whole[share])
    for weight in model.parameters() if wrapped is model else ():
        dist.all_reduce(weight.grad.div_(2))
    assert_close(*([weight.grad for weight in m.parameters()] for m in (model, stock)))
    assert_close(model.state_dict(), stock.state_dict())
    return fused(model)["1.bn2"], type(abnkit.revert(model)[0].bn).__name__


def test_distributed_data_parallel():
    with Ranks(2) as ranks:
        assert ranks.run(_train_on_a_share, "sync=True") == [("add relu", "BatchNorm2d")] * 2
        assert ranks.run(_train_on_a_share, "SyncBatchNorm") == [("add relu", "SyncBatchNorm")] * 2
