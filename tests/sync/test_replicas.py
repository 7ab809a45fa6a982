"""abnkit.DataParallel with replicas on the CPU. Most run in a rank, which can be timed out."""

import copy
import gc
import os
import pickle
import signal
import threading
import time
import weakref
from collections import namedtuple
from contextlib import suppress
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from abnkit import ABNSync, DataParallel, InPlaceABNSync, compat
from abnkit import _torch_private as private
from abnkit.compat.functions import inplace_abn_sync
from tests.oracle import (
    DTYPES,
    HALVES,
    LAYOUTS,
    OverwritingABNSync,
    assert_close,
    check_layer,
    randomise,
    sample,
)
from tests.sync.joined import StockTwin, check_joined, collectives, small_model
from tests.sync.ranks import Ranks
from tests.sync.stock_replicas import in_stock_threads

both = pytest.mark.parametrize("kind", [ABNSync, OverwritingABNSync])


@pytest.fixture(scope="module")
def process():
    with Ranks(1, backend=None) as ranks:
        yield ranks


class Calls(nn.Module):
    """`function(self, *inputs)` as a model, with the given submodules."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs, **options):
        return self.function(self, *inputs, **options)


def number():
    return int(threading.current_thread().name.split()[-1])


def replicated_layer(kind, devices, shape, dtype=torch.float32, layout="planar", mean=1.0):
    layer = randomise(kind(shape[1])).to(devices[0], dtype)
    layer.weight.data[1] = 0
    parallel = DataParallel(layer, devices)
    x = sample(shape, dtype, layout, mean)
    x += torch.linspace(-1, 1, len(x)).view(-1, *[1] * (x.dim() - 1)).to(dtype)
    for residual in (None, sample(shape, dtype).to(devices[0])):
        check_layer(layer, x.to(devices[0]), residual, call=parallel)
    assert layer.num_batches_tracked == 2
    check_layer(layer.eval(), x.to(devices[0]), call=parallel)


@both
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("replicas", "batch"), [(1, 3), (2, 5), (8, 11), (8, 3)])
def test_replicas_equal_one_batch(process, kind, dtype, layout, replicas, batch):
    process.run(replicated_layer, kind, ["cpu"] * replicas, (batch, 5, 4, 3), dtype, layout)


def test_two_fp16_replicas_with_528392_values_a_channel(process):
    shape = (8, 2, 257, 257)
    process.run(replicated_layer, InPlaceABNSync, ["cpu"] * 2, shape, torch.float16, "planar", 3.0)


def test_one_value_a_channel_on_each_replica(process):
    process.run(replicated_layer, InPlaceABNSync, ["cpu"] * 8, (8, 32, 1, 1), torch.bfloat16)


@both
@pytest.mark.parametrize("layout", LAYOUTS)
def test_cuda_kernels_take_joined_sums(emulated, kind, layout):
    replicated_layer(kind, ["cpu"] * 3, (7, 5, 4, 3), torch.float16, layout)


def test_kernels_of_a_gpu_with_an_empty_replica(emulated):
    uneven_needs()


def test_compat_layer(process):
    process.run(replicated_compat_layer)


def replicated_compat_layer():
    layer = randomise(compat.InPlaceABNSync(5))
    check_layer(layer, sample((6, 5, 3)), call=DataParallel(layer, ["cpu"] * 3))


def model_step(kind, mode, dtype=torch.float32, devices=("cpu",) * 4):
    model = small_model(kind).to(devices[0])
    twin, parallel = StockTwin(model), DataParallel(model, devices)
    if mode == "compiled":
        parallel = torch.compile(parallel, backend="aot_eager")
    losses = []
    for _ in range(2):
        x, grad = sample((6, 3, 9, 8)), sample((6, 4, 9, 8), dtype)
        (twin(x) * grad).sum().backward()
        x = x.to(devices[0]).requires_grad_()
        with torch.autocast(x.device.type, dtype, enabled=dtype in HALVES):
            if "entrant" in mode:
                out = checkpoint(parallel, x, use_reentrant=mode == "reentrant")
            else:
                out = parallel(x)
        assert out.dtype == dtype
        losses.append((out.float() * grad.to(x.device)).sum())
    sum(losses).backward()
    twin.check(model, dtype)
    return [weight.grad.cpu() for weight in model.parameters()]


@both
@pytest.mark.parametrize("mode", ["plain", "reentrant", "non-reentrant", "compiled"])
def test_model_with_two_forwards_before_one_backward(process, kind, mode):
    process.run(model_step, kind, mode)


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast(process, dtype):
    process.run(model_step, InPlaceABNSync, "plain", dtype)


def test_gradients_repeat_bit_for_bit(process):
    runs = [process.run(model_step, InPlaceABNSync, "plain")[0] for _ in range(5)]
    assert all(all(map(torch.equal, run, runs[0])) for run in runs)


def modes():
    def report(self, x):
        out = self.layer(x)
        return out.requires_grad, out.is_inference(), torch.is_autocast_enabled("cpu")

    parallel = DataParallel(Calls(report, layer=InPlaceABNSync(3)), ["cpu"] * 2)
    seen = []
    for mode in (
        torch.enable_grad(),
        torch.no_grad(),
        torch.inference_mode(),
        torch.autocast("cpu"),
    ):
        with mode:
            seen.append(parallel(sample((4, 3))))
    return seen


def test_replicas_inherit_modes(process):
    assert process.run(modes)[0] == [(1, 0, 0), (0, 0, 0), (0, 1, 0), (1, 0, 1)]


def uneven_needs():
    def forward(self, x):
        # Replica 0 has no gradient to find, and replica 1 no samples.
        return self.layer([x.detach(), x[:0].clone(), x][number()])

    layer, x = InPlaceABNSync(3, affine=False), sample((9, 3, 4)).requires_grad_()
    out = DataParallel(Calls(forward, layer=layer), ["cpu"] * 3)(x)
    joined = torch.cat([x[:3].detach(), x[6:]]).double()
    truth = nn.functional.leaky_relu(nn.functional.batch_norm(joined, None, None, training=True))
    grad = sample(out.shape)
    assert_close(out, truth, 1e-5)
    assert_close(*(torch.autograd.grad(y, x, grad.to(y))[0] for y in (out, truth)), 1e-4)


def test_an_empty_replica_and_one_that_needs_no_gradient(process):
    process.run(uneven_needs)


def inside_ranks():
    layer = randomise(InPlaceABNSync(3))
    parallel = DataParallel(layer, ["cpu"] * 3)
    check_joined(layer, sample((8, 3, 4)), (7, 1), call=parallel)
    with collectives() as calls:
        parallel(sample((3 + dist.get_rank(), 3))).sum().backward()
    assert len(calls) == 2


def test_replicas_inside_ranks(two):
    two.run(inside_ranks)


def one_fails(culprit, when):
    activations = []

    def forward(self, x):
        activations.append(weakref.ref(x))
        for step in range(3):
            if (number(), step) == (culprit, when):
                time.sleep(0.05)  # so that the others are waiting by now
                raise KeyError("mine")
            if step < 2:
                x = self.layer(x + 1)
        return x

    parallel = DataParallel(Calls(forward, layer=InPlaceABNSync(3)), ["cpu"] * 4)
    before = threading.active_count()
    with pytest.raises(KeyError, match="mine") as caught:
        parallel(sample((8, 3)))
    assert caught.value.__notes__ == [f"Raised in replica {culprit} of abnkit.DataParallel."]
    assert threading.active_count() == before
    del caught
    gc.collect()
    assert not any(activation() is not None for activation in activations)
    when = None
    assert parallel(sample((8, 3))).isfinite().all()


@pytest.mark.parametrize("culprit", [0, 3])
@pytest.mark.parametrize("when", [0, 1, 2])
def test_an_exception_reaches_the_caller_and_leaves_no_thread(process, culprit, when):
    process.run(one_fails, culprit, when)


def interrupted():
    def forward(self, x):
        for step in range(10**9):
            if (number(), step) == (1, 20):
                os.kill(os.getpid(), signal.SIGINT)
            self.layer(x.clone())

    signal.signal(signal.SIGINT, signal.default_int_handler)
    before = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        DataParallel(Calls(forward, layer=InPlaceABNSync(3)), ["cpu"] * 3)(sample((6, 3)))
    assert threading.active_count() == before


def test_ctrl_c_stops_the_replicas(process):
    process.run(interrupted)


def penalised(parallel, x):
    torch.autograd.grad(parallel(x).sum(), x, create_graph=True)


def carries_on(model, x):
    with suppress(RuntimeError):
        (model.a, model.b)[number()](x)
    return model.a(x)


MISUSES = {
    "same order, settings and grad mode": carries_on,
    "at 'a' waited for replica 1": lambda m, x: x if number() == 1 else m.a(x),
    "waited for replica 0": lambda m, x: x if number() == 0 else m.a(x),
    "'a' in replica 0 was paired with .*'b' in replica 1": lambda m, x: (m.a, m.b)[number()](x),
    "checkpointed segment of a replica": lambda m, x: checkpoint(m.a, x, use_reentrant=False),
    "Put the checkpoint around": lambda m, x: checkpoint(m.a, x, use_reentrant=True),
    "one in the joined batch": lambda m, x: m.a(x[: number()]),
    "no double backward": lambda m, x: m.a(x),
    "residual=": lambda m, x: m.a(x).add_(1),
}


def misuse(message):
    model = Calls(MISUSES[message], a=InPlaceABNSync(3), b=InPlaceABNSync(3))
    before = threading.active_count()
    with pytest.raises((RuntimeError, ValueError), match=message):
        penalised(DataParallel(model, ["cpu"] * 2), sample((4, 3)).requires_grad_())
    assert threading.active_count() == before


@pytest.mark.parametrize("message", MISUSES)
def test_misuse_is_named(process, message):
    process.run(misuse, message, native=False)


@pytest.mark.parametrize("kind", [ABNSync, InPlaceABNSync, compat.InPlaceABNSync])
def test_stock_data_parallel_is_refused(best, kind):
    layer = kind(3)
    replica = private.replica_of(layer, {id(t): t for t in (*layer.parameters(), *layer.buffers())})
    with pytest.raises(RuntimeError, match=r"nn\.DataParallel.*Use abnkit\.DataParallel"):
        replica(sample((4, 3)))
    assert layer.num_batches_tracked == 0
    check_layer(replica.eval(), sample((4, 3, 2)))


def test_stock_data_parallel_is_refused_by_the_function():
    inputs = [(sample((4, 3)), None, None, None, None)] * 2
    with pytest.raises(RuntimeError, match=r"Use abnkit\.DataParallel"):
        in_stock_threads([inplace_abn_sync] * 2, inputs)


Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Boxed:
    content: object


def test_nested_arguments_and_results():
    def forward(self, pair, *, extra):
        assert extra["scale"] == 2 and pair.left.shape == (4, 1)
        return {"pair": pair, "boxed": Boxed([pair.left.sum(), None]), "name": extra["name"]}

    x = sample((4, 3))
    parallel = DataParallel(Calls(forward), ["cpu"] * 3, dim=1)
    out = parallel(Pair(x, -x), extra={"scale": torch.tensor(2), "name": "n"})
    assert torch.equal(out["pair"].right, -x) and out["name"] == "n"
    assert_close(out["boxed"].content[0], x.sum(0), 1e-6)


def test_other_layers_act_as_under_stock_data_parallel():
    model = nn.Sequential(nn.ReLU(inplace=True), nn.BatchNorm1d(3), nn.LSTM(3, 2))
    twin, x = copy.deepcopy(model), sample((4, 3))
    out = DataParallel(model, ["cpu"] * 2)(x)[0]
    first = twin(x[:2].clone())[0]
    assert torch.equal(model[1].running_mean, twin[1].running_mean)
    truth = torch.cat([first, twin(x[2:].clone())[0]])
    for result in (out, truth):
        result.sum().backward()
    assert_close(model[2].weight_hh_l0.grad, twin[2].weight_hh_l0.grad, 1e-6)


def test_it_is_a_stock_data_parallel_to_other_code():
    parallel = pickle.loads(pickle.dumps(DataParallel(nn.Linear(2, 2), ["cpu"] * 2)))
    assert isinstance(parallel, nn.DataParallel)
    assert list(parallel.state_dict()) == ["module.weight", "module.bias"]
    assert parallel(torch.empty(0, 2)).shape == (0, 2)


@pytest.mark.parametrize("devices", [[], "cpu", 2, ["meta"], [99]])
def test_bad_devices(devices):
    with pytest.raises(ValueError, match=r"\['cpu'\] \*"):
        DataParallel(nn.Identity(), devices)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: nn.Linear(2, 2, device="meta"), "weight is on meta"),
        (lambda: nn.Sequential(torch.compile(nn.Linear(2, 2))), "module.0, which is compiled"),
        (lambda: DataParallel(nn.Identity(), ["cpu"] * 2), "another DataParallel"),
        (lambda: Calls(lambda _, x: len(x)), "can only join tensors"),
        (lambda: Calls(lambda _, x: list(x)), "differ in structure"),
    ],
)
def test_what_cannot_be_replicated_or_joined(make, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        DataParallel(make(), ["cpu"] * 2)(sample((5, 2)))
