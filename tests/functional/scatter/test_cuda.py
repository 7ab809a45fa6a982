"""What is particular to the CUDA kernels."""

import re

import pytest
import torch

import abnkit
from abnkit.jit.spec import KERNELS
from abnkit.ops import scatter as ops
from abnkit.ops.scatter_reference import REDUCTIONS
from tests.emulation.card import emulated_backend
from tests.functional.scatter.oracle import cloud, same_bits, step

CPU = torch.device("cpu")


def test_reductions_match_the_kernels():
    header = (KERNELS / "common" / "scatter.h").read_text()
    names = re.search(r"enum class Reduction \{ (.*), End \}", header)[1]
    assert tuple(names.lower().split(", ")) == REDUCTIONS


def test_each_point_is_read_once_in_whole_packs(emulated):
    machine = emulated_backend()[1]
    src, index = torch.randn(100, 64).half(), torch.arange(100) % 10
    before = machine.launches, machine.vector_bytes
    out = abnkit.scatter(src, index, 10)
    assert machine.launches - before[0] == 1
    assert machine.vector_bytes - before[1] == src.nbytes + out.nbytes


def test_first_use_trusts_right_kernels(emulated):
    kernels = ops.FAMILY.on(CPU)
    assert ops.FAMILY.checked_on(CPU, kernels) is kernels


def _no_kernel_image(*_):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize("fault", ["no kernel image", "gradient .* is off by"])
def test_first_use_falls_back_from_wrong_kernels(best, monkeypatch, fault):
    monkeypatch.delenv("ABNKIT_BACKEND", raising=False)
    right = ops.FAMILY.on(CPU)
    backward = (
        _no_kernel_image if "image" in fault else lambda *a: right.scatter_backward(*a) * 1.01
    )
    with pytest.warns(UserWarning, match=f"scatter kernels failed their self-check.*{fault}"):
        chosen = ops.FAMILY.checked_on(CPU, right._replace(scatter_backward=backward))
    assert chosen.scatter.__module__ == "abnkit.ops.scatter_reference"


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_graph_capture_on_a_side_stream(gpu, reduce):
    (src, index), grad = cloud(5000, 16, 30), torch.randn(30, 16)
    graph = torch.cuda.CUDAGraph()
    step(src, index, 30, reduce, grad)
    with torch.cuda.graph(graph):
        captured = step(src, index, 30, reduce, grad)
    for old, new in zip((src, index), cloud(5000, 16, 30), strict=True):
        old.copy_(new)
    graph.replay()
    assert all(map(same_bits, captured, step(src, index, 30, reduce, grad)))


def test_more_than_two_billion_elements(gpu):
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB free")
    points = 2**25 + 3
    src, index = torch.ones(points, 64, dtype=torch.float16), torch.arange(points) % 2
    src[-1] = 2
    out, grad = step(src, index, 2, "max", torch.ones(2, 64, dtype=torch.float16))
    assert out[:, -1].tolist() == [2, 1] and grad[-1, -1] == 1 and grad[-3, -1] == 0
