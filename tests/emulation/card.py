"""Builds the CUDA kernels for the host, as a backend for CPU tensors."""

import contextlib
import ctypes
import dataclasses
import platform
from functools import cache

import pytest

from abnkit.jit import toolchain
from abnkit.jit.spec import BuildSpec
from abnkit.ops import backends
from tests.processes import ROOT

# Each has (multiprocessors, shared bytes). With few of the first, small tensors reach every path.
CARDS = {"emulated-on-chip": (4, 227 << 10), "emulated-streaming": (3, 16 << 10)}

FLAGS = (
    *("-O1", "-fvisibility=hidden", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"),
    *("-Itests/emulation/include", "-fsanitize=kernel-address"),
    *("--param=asan-instrumentation-with-call-threshold=0", "--param=asan-stack=0"),
    *("--param=asan-globals=0", "-fno-tree-sra"),  # which would split a 16-byte load in four
)


class Machine(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("multiprocessors", "shared_bytes", "order"),
            *("launches", "vector_bytes", "scalar_bytes", "scratch_bytes", "lane_slots"),
            "checks_races",
        )
    )


@cache
def emulated_backend(name="emulated", root=ROOT):
    """Returns the backend, and the settings and counters of the GPU that it emulates."""
    if platform.system() != "Linux" or "clang" in toolchain.version_text(*toolchain.compiler()):
        pytest.skip("the emulation needs GCC on Linux")
    spec = BuildSpec(
        f"abnkit_{name}",
        root,
        ("tests/emulation", "kernels/common", "kernels/binding", "kernels/cuda"),
        (*FLAGS, f"-DABN_NAMESPACE=abnkit_{name}"),
    )
    backend = backends.native_backend(name, spec, "under test")
    machine = Machine.in_dll(ctypes.CDLL(str(backend.library)), "abnkit_machine")
    return dataclasses.replace(backend, asynchronous=True, saves_sides=True), machine


@contextlib.contextmanager
def checking_races(*build):
    machine = emulated_backend(*build)[1]
    machine.checks_races = True
    try:
        yield
    finally:
        machine.checks_races = False


def emulated_card(card, *build):
    backend, machine = emulated_backend(*build)
    machine.multiprocessors, machine.shared_bytes = CARDS[card]
    return backend
