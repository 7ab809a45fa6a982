"""Checks as much of building for a GPU as can be checked without one."""

import dataclasses
import re
import shutil
import subprocess
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from abnkit.jit import gpus
from abnkit.jit.spec import BuildSpec, cuda_spec
from tests.jit.compilers import compiler_output
from tests.processes import run

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")


SPEC = cuda_spec("")
# The kernels include nothing from binding/, so a change there does not compile them again.
KERNEL_SPEC = dataclasses.replace(SPEC, folders=("cuda", "common"))
KERNELS = [name for name in SPEC.sources if name.endswith(".cu")]


@needs_nvcc
@pytest.mark.parametrize("gpu", ["sm_75", "sm_90", "sm_120"])
@pytest.mark.parametrize("source", KERNELS)
def test_kernels_compile_without_warnings_or_spills(gpu, source):
    if gpu not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc does not know {gpu}")
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "-Xptxas=-v"]
    command = ["nvcc", *SPEC.cuda_flags, *strict, f"-arch={gpu}", "-c", SPEC.root / source]
    report = compiler_output(command, KERNEL_SPEC)
    # A stack frame is an array that did not fit in registers.
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", report)) == {"0"}, report


def test_every_dtype_has_kernels():
    assert {Path(name).stem for name in KERNELS} >= {"float16", "bfloat16", "float32", "float64"}


@needs_nvcc
def test_scatter_kernels_have_no_atomics():
    command = ["nvcc", *SPEC.cuda_flags, "-ptx", SPEC.root / "cuda" / "scatter.cu", "-o", "-"]
    ptx = compiler_output(command, KERNEL_SPEC)
    assert "ld.global.v4" in ptx
    assert not re.search(r"\b(atom|red)\.", ptx)


@needs_nvcc
@pytest.mark.parametrize("binding", ["cuda_binding.cpp", "scatter_binding.cpp"])
def test_binding_compiles_without_warnings(binding):
    command = ["nvcc", "-std=c++20", "-isystem", Path(torch.__file__).parent / "include"]
    command += ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DABN_NAMESPACE=abnkit_cuda"]
    command += ["-Xcompiler=-Wall,-Wextra,-Werror", "-c", SPEC.root / "cuda" / binding]
    compiler_output(command, SPEC)


def test_only_a_success_on_the_same_sources_is_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("ABNKIT_CACHE", str(tmp_path / "cache"))
    source, runs = tmp_path / "src" / "one.cpp", tmp_path / "runs"
    source.parent.mkdir()
    command = ["sh", "-c", f"echo >> {runs}; grep good {source}"]
    for text, total in [("good", 1), ("good", 1), ("bad", 2), ("bad", 3), ("good again", 4)]:
        source.write_text(text)
        with pytest.raises(AssertionError) if text == "bad" else nullcontext():
            spec = BuildSpec("one", tmp_path, ("src",), ())
            assert compiler_output(command, spec).strip() == text
        assert len(runs.read_text()) == total


@pytest.mark.skipif(
    torch.version.cuda is None, reason="needs a CUDA build of torch: make test-full"
)
def test_import_builds_links_and_registers_the_extension():
    """With NVIDIA's wheels under `make test-full`, or with the toolkit in CUDA_HOME."""
    code = """
import ctypes, torch
real = ctypes.CDLL
class Nvml:  # one H100
    def __getattr__(self, name): return lambda *arguments: 0
    def nvmlDeviceGetCount_v2(self, count): count._obj.value = 1
    def nvmlDeviceGetCudaComputeCapability(self, handle, major, minor):
        major._obj.value = 9
        return 0
ctypes.CDLL = lambda name, *a, **k: Nvml() if "nvidia-ml" in str(name) else real(name, *a, **k)
from abnkit.ops import backends, scatter
ops = (*backends._cuda.kernels, *scatter.FAMILY.native("abnkit_cuda"))
registered = torch._C._dispatch_has_kernel_for_dispatch_key
print(backends._cuda.reason, torch.cuda.is_initialized(),
      {registered(op.name(), "CUDA") for op in ops})
"""
    out, _ = run(
        code, ABNKIT_BACKEND="native", TORCH_CUDA_ARCH_LIST=None, CUDA_VISIBLE_DEVICES=None
    )
    assert out == "built for 9.0 False {True}"


def test_architectures(monkeypatch):
    monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(
        gpus, "nvml_capabilities", lambda: [(12, 0), (7, 0), (9, 0), (9, 0), (3, 5)]
    )
    for cuda, expected in [(None, ""), ("12.8", "7.0;9.0;12.0"), ("13.0", "9.0;12.0")]:
        monkeypatch.setattr(torch.version, "cuda", cuda)
        assert gpus.wanted_architectures() == expected
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6+PTX")
    assert gpus.wanted_architectures() == "8.6+PTX"
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert gpus.wanted_architectures() == ""
    assert cuda_spec("8.6").key != cuda_spec("9.0").key
