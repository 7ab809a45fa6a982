"""The emulation catches faults: each case plants one in a copy of the kernels."""

import shutil

import pytest
import torch

from abnkit import ABN, InPlaceABN
from abnkit.ops import backends
from tests.emulation.card import checking_races, emulated_card
from tests.oracle import LAYOUTS, check_layer, sample
from tests.processes import ROOT

# All go into one build, each behind a switch that is read from the environment.
FAULTS = {
    "reduction barrier": (
        "reduce.cuh",
        "__syncthreads();",
        "if (!planted(0)) __syncthreads();",
        "is off by",
    ),
    "publishing barrier": (
        "tile.cuh",
        "__syncthreads();  // the columns",
        "if (!planted(1)) __syncthreads();  // the columns",
        "is off by",
    ),
    "tail check on loads": (
        "pack.cuh",
        "if (has(valid, e)) pack",
        "if (planted(2) || has(valid, e)) pack",
        "read out of bounds",
    ),
    "tail check on stores": (
        "pack.cuh",
        "if (has(valid, e)) to",
        "if (planted(3) || has(valid, e)) to",
        "write out of bounds",
    ),
    "alignment check": (
        "plan.h",
        "% kPackBytes == 0",
        "% (planted(4) ? 1 : kPackBytes) == 0",
        "misaligned",
    ),
    "shared memory's size": (
        "launcher.cuh",
        "size_t(shared_bytes)",
        "size_t(planted(5) ? 64 : shared_bytes)",
        "overrun",
    ),
    "count of batches put aside": (
        "forward.cuh",
        "problem.batches ? before : nullptr",
        "planted(6) ? problem.batches : before",
        "a race between threads",
    ),
}
SWITCH = """#pragma once
#include <cstdlib>
__attribute__((no_sanitize("kernel-address"), noinline)) inline bool planted(int fault) {
  const char* chosen = std::getenv("PLANTED_FAULT");
  return chosen && *chosen == '0' + fault;
}
"""
NO_GROUP_KERNELS = "".join(
    "\ntemplate <abnkit::DType kDType> void abnkit::cuda::GroupKernels<kDType>::run("
    f"const GroupRun&, const {problem}&, cudaStream_t) {{}}"
    for problem in ("GroupForward", "GroupBackward")
)


@pytest.fixture(scope="module")
def faulty_sources(tmp_path_factory):
    root = tmp_path_factory.mktemp("faulty")
    for folder in ("kernels", "tests/emulation"):
        shutil.copytree(ROOT / folder, root / folder)
    for name, right, wrong, _ in [*FAULTS.values(), ("plan.h", "#pragma once\n", SWITCH, None)]:
        path = root / "kernels" / "cuda" / name
        assert path.read_text().count(right) == 1
        path.write_text(path.read_text().replace(right, wrong))
    path = root / "tests/emulation/src/emulated_groups.cpp"  # slow to build, and not called here
    path.write_text(path.read_text().replace('groups.cuh"', 'groups.h"' + NO_GROUP_KERNELS))
    return root


def layer_test(build):
    for layout in LAYOUTS:
        check_layer(InPlaceABN(7, inplace=True), sample((9, 7, 9, 9), layout=layout))
    unaligned = sample((1 + 8 * 16,))[1:].view(8, 16)
    InPlaceABN(16)(unaligned)
    with checking_races(*build):
        ABN(3, momentum=None)(sample((2, 3, 8, 8)))


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_caught(faulty_sources, monkeypatch, fault):
    backend = emulated_card("emulated-streaming", *(build := ("faulty", faulty_sources)))
    monkeypatch.setitem(backends.chosen, torch.device("cpu"), backend)
    layer_test(build)
    monkeypatch.setenv("PLANTED_FAULT", str(list(FAULTS).index(fault)))
    with pytest.raises((AssertionError, RuntimeError), match=FAULTS[fault][-1]):
        layer_test(build)
