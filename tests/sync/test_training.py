"""Whole models under DistributedDataParallel, and the ways that PyTorch reruns or traces them."""

from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from abnkit import ABNSync, InPlaceABNSync
from tests.oracle import (
    HALVES,
    TOLERANCES,
    Oracle,
    OverwritingABNSync,
    assert_close,
    randomise,
    sample,
)
from tests.sync.joined import (
    StockTwin,
    assert_same_on_all_ranks,
    check_joined,
    share,
    small_model,
)
from tests.sync.ranks import device

both = pytest.mark.parametrize("kind", [ABNSync, OverwritingABNSync])


class Checkpointed(nn.Module):
    def __init__(self, model, reentrant):
        super().__init__()
        self.model, self.reentrant = model, reentrant

    def forward(self, x):
        return checkpoint(self.model[1:], self.model[0](x), use_reentrant=self.reentrant)


def ddp_step(kind, mode, dtype=torch.float32):
    size = dist.get_world_size()
    sizes = [(3, 0, 1, 2)[rank % 4] if size > 2 else 3 - rank for rank in range(size)]
    stored = torch.float32 if mode == "autocast" else dtype
    model = small_model(kind).to(device(), stored)
    twin = StockTwin(model)
    inner = Checkpointed(model, mode == "reentrant") if "entrant" in mode else model
    ddp = DistributedDataParallel(inner)

    def loss():
        x, grad = sample((sum(sizes), 3, 9, 8), stored), sample((sum(sizes), 4, 9, 8), dtype)
        (twin(x) * grad / size).sum().backward()  # DDP averages
        with torch.autocast(device().type, dtype, enabled=mode == "autocast"):
            out = ddp(share(x, sizes).to(device()))
        assert out.dtype == dtype
        return (out.float() * share(grad, sizes).to(device())).sum()

    if mode == "two forwards":
        (loss() + loss()).backward()
    else:
        for step in range(2):
            with ddp.no_sync() if mode == "no_sync" and step == 0 else nullcontext():
                loss().backward()
    twin.check(model, dtype)
    assert_same_on_all_ranks(*model.buffers())


@both
@pytest.mark.parametrize("mode", ["plain", "two forwards", "no_sync", "reentrant", "non-reentrant"])
def test_ddp(two, kind, mode):
    two.run(ddp_step, kind, mode)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("mode", ["autocast", "plain"])
def test_ddp_in_16_bits(two, mode, dtype):
    two.run(ddp_step, InPlaceABNSync, mode, dtype)


@pytest.mark.parametrize("mode", ["plain", "non-reentrant"])
def test_ddp_on_eight_ranks_some_empty(eight, mode):
    eight.run(ddp_step, InPlaceABNSync, mode)


def train_half_then_evaluate():
    model = small_model(InPlaceABNSync).to(device()).half()
    ddp, optimizer = DistributedDataParallel(model), torch.optim.SGD(model.parameters(), lr=0.1)
    x = sample((2, 3, 12, 12), torch.float16, mean=1).to(device())
    target, losses = 3 * x[:, [0, 1, 2, 0]].float() - 3, []
    for _ in range(20):
        optimizer.zero_grad()
        loss = (ddp(share(x, (1, 1))) - share(target, (1, 1))).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
    assert model[1].weight.dtype == torch.float16 and model[1].running_var.dtype == torch.float32
    assert_same_on_all_ranks(*model.state_dict().values())
    out = model.eval()(x)
    assert out.dtype == torch.float16
    assert_close(out, StockTwin(model).eval()(x), TOLERANCES[torch.float16][0])


def test_half_model_with_one_sample_a_rank_trains_then_evaluates(two):
    two.run(train_half_then_evaluate)


def without_gradients(mode):
    layer, x = randomise(InPlaceABNSync(3)), sample((7, 3, 2))
    oracle = Oracle(layer, x)
    with mode():
        assert_close(layer(share(x, (2, 5)).clone()), share(oracle.out, (2, 5)), 1e-5)
    assert_close(layer.running_var, oracle.var, 1e-5)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_mode_without_gradients(two, mode):
    two.run(without_gradients, mode)


def backward_twice():
    layer, x = randomise(InPlaceABNSync(3)), sample((7, 3, 4))
    oracle = Oracle(layer, x)
    grad, mine = oracle.cotangent(x), share(x, (2, 5)).clone().requires_grad_()
    out = layer(mine.clone())
    for _ in range(2):
        out.backward(share(grad, (2, 5)), retain_graph=True)
    assert_close(mine.grad, 2 * share(oracle.gradients(grad)["x"], (2, 5)), 1e-4)


def test_retain_graph(two):
    two.run(backward_twice)


def compiled(kind, backend):
    torch.compiler.reset()
    layer = randomise(kind(5))
    call = torch.compile(lambda x, residual: layer(x * 1, residual) * 1, backend=backend)
    for sizes in [(2, 3), (4, 0), (1, 5)]:
        check_joined(layer, sample((sum(sizes), 5, 3)), sizes, call=call)
    assert layer.num_batches_tracked == 3


@both
def test_compile(two, kind):
    two.run(compiled, kind, "aot_eager")


def refusals(kind):
    layer, x = kind(3), sample((4, 3, 2))
    name = rf"{kind.__name__}\(3\)"
    for attempt in (
        lambda: torch.export.export(layer, (x,), strict=False),
        lambda: torch.func.grad(lambda x: layer(x).sum())(x),
        lambda: torch.jit.trace(layer, x),
    ):
        with pytest.raises(RuntimeError, match=f"{name}.* cannot share statistics"):
            attempt()
    with pytest.raises(RuntimeError, match="_run_with_peers"):
        torch.export.export(layer, (x,), strict=True)
    assert layer.num_batches_tracked == 0

    leaf = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=f"{name}.* no double backward"):
        torch.autograd.grad(layer(leaf.clone()).sum(), leaf, create_graph=True)
    exported = torch.export.export(layer.eval(), (x,)).module()
    assert_close(exported(x), Oracle(layer, x).out, 1e-5)


@both
def test_what_cannot_sync_says_so(two, kind):
    two.run(refusals, kind)


def on_the_meta_device():
    out = InPlaceABNSync(3, device="meta")(torch.empty(4, 3, device="meta"))
    out.sum().backward()
    return out.shape


def test_meta_device(two):
    assert two.run(on_the_meta_device, native=False) == [(4, 3)] * 2
