"""Tests what only a real GPU can show. The layer tests run on it too, as their `cuda` backend."""

import contextlib
import copy
import math

import pytest
import torch

import abnkit
from abnkit import ABN, GroupNormAct, InPlaceABN
from abnkit.lab.bench import steps
from abnkit.lab.bench.parts import PARTS
from abnkit.lab.bench.runner import BenchSettings, run_benchmark
from tests.groups import oracle as group_oracle
from tests.oracle import LAYOUTS, OverwritingABN, assert_close, check_layer, randomise, sample
from tests.processes import run

pytestmark = pytest.mark.gpu

# The first fits in shared memory, the second needs over 48 KiB of it, and the third is streamed.
SHAPES = [(8, 512, 7, 7), (32, 256, 14, 14), (4, 3, 257, 255)]


def every_path(test):
    kinds = [ABN, InPlaceABN, OverwritingABN, GroupNormAct]
    for name, values in {"kind": kinds, "shape": SHAPES, "layout": LAYOUTS}.items():
        test = pytest.mark.parametrize(name, values)(test)
    return test


def case(kind, shape, layout, device="cuda"):
    assert abnkit.backend(device) == "cuda"
    if kind is GroupNormAct:
        layer = group_oracle.randomised(kind(math.gcd(shape[1], 32), shape[1]))
    else:
        layer = randomise(kind(shape[1]))
    layer.weight.data[1] = 0
    tensors = (sample(shape, torch.float16, layout).to(device) for _ in range(3))
    return layer.to(device), *tensors


def step(layer, x, residual, grad):
    leaf = x.detach().requires_grad_()
    out = layer(leaf.clone(), residual)
    return out.detach(), *torch.autograd.grad(out, [leaf, *layer.parameters()], grad)


@contextlib.contextmanager
def no_host_wait():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@every_path
def test_paths_of_a_full_size_card(kind, shape, layout):
    layer, x, residual, _ = case(kind, shape, layout)
    check = group_oracle.check_layer if kind is GroupNormAct else check_layer
    for _ in range(2):  # the first call counts kept channels, and the second has room for them
        check(layer, x, residual)


@every_path
def test_steady_state_repeats_bit_for_bit_with_no_host_wait(kind, shape, layout):
    layer, *tensors = case(kind, shape, layout)
    first = step(layer, *tensors)
    with no_host_wait():
        later = [step(layer, *tensors) for _ in range(3)]
    assert all(all(map(torch.equal, first, results)) for results in later)


@every_path
def test_side_stream(kind, shape, layout):
    layer, x, residual, grad = case(kind, shape, layout)
    expected = step(layer, x, residual, grad)
    late, stream = torch.zeros_like(x), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)  # a kernel on any other stream would see zeros
        results = step(layer, late.copy_(x), residual, grad)
    stream.synchronize()
    assert all(map(torch.equal, expected, results))


@every_path
def test_graph_capture(kind, shape, layout):
    layer, x, residual, grad = case(kind, shape, layout)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(layer, x, residual, grad)
    torch.cuda.synchronize()
    eager = copy.deepcopy(layer)
    with torch.cuda.graph(graph, stream=stream):
        results = step(layer, x, residual, grad)
    for _ in range(2):
        x.normal_()
        graph.replay()
        for value, truth in zip(results, step(eager, x, residual, grad), strict=True):
            assert_close(value, truth, 1e-2)
    if kind is not GroupNormAct:
        assert layer.num_batches_tracked == 3
        assert_close(layer.running_var, eager.running_var, 1e-6)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_card_that_is_not_the_current_one():
    layer, x, residual, _ = case(InPlaceABN, SHAPES[1], "planar", "cuda:1")
    check_layer(layer, x, residual)
    assert torch.cuda.current_device() == 0


def test_warm_import_leaves_cuda_usable_after_a_fork():
    assert abnkit.backend("cuda") == "cuda"
    code = """
import os, torch, abnkit
if os.fork() == 0:
    print(abnkit.backend("cuda"), flush=True)
    os._exit(0)
os.wait()
"""
    assert run(code)[0] == "cuda"


def test_whole_step_table(monkeypatch):
    monkeypatch.setattr(steps, "AUTOCAST_NETWORKS", [steps.Network("resnet18", 32, 128)])
    rows = run_benchmark(PARTS["card"], BenchSettings(torch.device("cuda", 0), 1, peers=())).rows()
    _, _, converted, _, planned = rows
    assert max(converted["peak_share"], planned["peak_share"]) < 1
    assert all(row["launches"] > 100 and row["busy_seconds"] > 0 for row in rows)
