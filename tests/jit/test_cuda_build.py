"""Everything about building for a GPU that can be seen without one."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from abnkit.jit import gpus
from abnkit.jit.spec import cuda_spec
from tests.processes import run

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on PATH")


@needs_nvcc
@pytest.mark.parametrize("card", ["sm_75", "sm_90", "sm_120"])
def test_kernels_compile_without_warnings_or_spills(card, tmp_path):
    if card not in subprocess.check_output(["nvcc", "--list-gpu-code"], text=True).split():
        pytest.skip(f"this nvcc does not know {card}")
    spec = cuda_spec("")
    strict = ["-Werror=all-warnings", "-Xcompiler=-Wall,-Wextra,-Werror", "-Xptxas=-v"]

    def compile_one(name):
        command = ["nvcc", *spec.cuda_flags, *strict, f"-arch={card}", "-c", spec.root / name]
        command += ["-o", tmp_path / f"{Path(name).stem}.o"]
        return subprocess.run(command, capture_output=True, text=True)

    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(compile_one, [s for s in spec.sources if s.endswith(".cu")]))
    assert len(results) >= 5  # one for each dtype, and more
    for result in results:
        assert result.returncode == 0, result.stderr
        # A stack frame is an array that did not fit in registers.
        assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", result.stderr)) == {"0"}, (
            result.stderr
        )


@needs_nvcc
def test_scatter_kernels_have_no_atomics():
    spec = cuda_spec("")
    command = ["nvcc", *spec.cuda_flags, "-ptx", spec.root / "cuda" / "scatter.cu", "-o", "-"]
    ptx = subprocess.check_output(command, text=True)
    assert "ld.global.v4" in ptx
    assert not re.search(r"\b(atom|red)\.", ptx)


@needs_nvcc
@pytest.mark.parametrize("binding", ["cuda_binding.cpp", "scatter_binding.cpp"])
def test_binding_compiles_without_warnings(tmp_path, binding):
    spec = cuda_spec("")
    command = ["nvcc", "-std=c++20", "-isystem", Path(torch.__file__).parent / "include"]
    command += ["-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE", "-DABN_NAMESPACE=abnkit_cuda"]
    command += ["-Xcompiler=-Wall,-Wextra,-Werror", "-c", spec.root / "cuda" / binding]
    subprocess.run([*command, "-o", tmp_path / "binding.o"], check=True)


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
ops = (*backends._cuda.kernels, *scatter.native_kernels("abnkit_cuda"))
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
