"""Finding a CUDA toolkit, in each of the layouts that they come in."""

import platform
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

from abnkit.jit import gpus, toolchain, toolkit
from abnkit.jit.errors import BuildError
from abnkit.jit.toolkit import find_toolkit
from abnkit.ops import backends
from tests.jit.test_loader import script

NVCC = shutil.which("nvcc")
TARGET = f"targets/{platform.machine()}-linux"
HEADERS = ("cuda_runtime.h", "crt/host_config.h", "nv/target")
# Each has a toolkit's home, and within that the folder that holds `include`, and the runtime.
LAYOUTS = {
    "wheel": ("packages/nvidia/cu13", ".", "lib/libcudart.so.13"),
    "conda": ("conda", TARGET, f"{TARGET}/lib/libcudart.so.13"),
    "system": ("usual", ".", "lib64/libcudart.so.13"),
}


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Hides the machine's toolkits, and returns a function that installs a fake one."""
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(toolkit, "sys", type("sys", (), {"path": [str(tmp_path / "packages")]}))
    monkeypatch.setattr(toolkit, "USUAL_HOME", tmp_path / "usual")
    monkeypatch.setattr(toolchain, "search_path", lambda: str(tmp_path / "conda" / "bin"))

    def install(kind, release="13.0"):
        name, base, runtime = LAYOUTS[kind]
        home = tmp_path / name
        headers = [f"{base}/include/{name}" for name in HEADERS]
        for file in ("bin/nvcc", *headers, runtime):
            (home / file).parent.mkdir(parents=True, exist_ok=True)
            (home / file).touch()
        script(home / "bin" / "nvcc", f"echo release {release}, sm_80 sm_90")
        return home

    return install


@pytest.mark.parametrize("kind", LAYOUTS)
def test_layouts(install, kind):
    home, found = install(kind), find_toolkit()
    _, base, runtime = LAYOUTS[kind]
    assert (*found.includes, found.runtime) == (home / base / "include", home / runtime)


def test_wheels_in_two_folders_of_packages(install, tmp_path):
    home, torchs = install("wheel"), tmp_path / "shared" / "nvidia" / "cu13"
    (torchs / "include").mkdir(parents=True)
    for name in ("lib", "include/cuda_runtime.h"):
        (home / name).rename(torchs / name)
    toolkit.sys.path.append(str(tmp_path / "shared"))
    found = find_toolkit()
    assert found.includes == (torchs / "include", home / "include")
    assert found.runtime.parent == torchs / "lib"


@pytest.mark.parametrize(
    ("releases", "cuda_home", "chosen"),
    [
        (("13.0", "13.0", "13.0"), None, "wheel"),
        (("13.2", "12.8", "13.0"), None, "system"),
        (("12.8", "13.1", "13.2"), None, "conda"),
        (("13.0", "13.0", "13.2"), "system", "system"),
        (("13.0", "13.0", "11.8"), "system", "wheel"),
    ],
)
def test_the_one_that_suits_torch_is_chosen(install, monkeypatch, releases, cuda_home, chosen):
    homes = {kind: install(kind, release) for kind, release in zip(LAYOUTS, releases, strict=True)}
    if cuda_home:
        monkeypatch.setenv("CUDA_HOME", str(homes[cuda_home]))
    assert find_toolkit().home == homes[chosen]


def test_an_incomplete_toolkit_is_passed_over(install):
    (install("wheel") / "include" / "nv" / "target").unlink()
    with pytest.raises(BuildError, match=r"lacks nv/target.*abnkit\[cuda\]"):
        find_toolkit()
    assert install("system") == find_toolkit().home


@pytest.mark.parametrize(
    ("wanted", "release", "message"),
    [
        ("13.0", None, r'nvcc was not found.*Run `pip install "abnkit\[cuda\]"`'),
        ("13.0", "11.8", r'is CUDA 11.8, but torch.*Run `pip install "abnkit\[cuda\]"`'),
        ("12.8", None, r"nvcc was not found.*Run `conda install -c conda-forge cuda-nvcc=12.8`"),
    ],
)
def test_missing_or_mismatched_nvcc_warns_once(
    install, tmp_path, monkeypatch, wanted, release, message
):
    if release:
        install("system", release)
    monkeypatch.setenv("ABNKIT_CACHE", str(tmp_path))
    monkeypatch.setenv("ABNKIT_BACKEND", "")
    monkeypatch.setenv("CXX", sys.executable)  # it is never asked to compile
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(toolchain, "ninja", lambda: "ninja")
    monkeypatch.setattr(torch.version, "cuda", wanted)
    monkeypatch.setattr(gpus, "nvml_capabilities", lambda: [(9, 0)])
    monkeypatch.setattr(backends, "_cuda", None)
    with pytest.warns(UserWarning, match=message) as warned:
        chosen = [backends._choose(torch.device("cuda", index)) for index in range(2)]
    assert len(warned) == 1
    assert [(backend.name, backend.asynchronous) for backend in chosen] == [("reference", True)] * 2


@pytest.mark.skipif(not NVCC, reason="nvcc is not on PATH")
def test_toolkit_is_found_behind_a_wrapper(tmp_path, monkeypatch):
    release = re.search(r"release ([\d.]+)", toolchain.version_text(NVCC))[1]
    monkeypatch.setattr(torch.version, "cuda", release)
    (tmp_path / "bin").mkdir()
    wrapper = script(tmp_path / "bin" / "nvcc", f'exec {NVCC} "$@"')
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    found = find_toolkit()
    assert Path(found.nvcc) == wrapper and (found.includes[0] / "cuda_runtime.h").exists()


def test_card_newer_than_nvcc_gets_ptx(install):
    install("system")
    flags = find_toolkit().gencode_flags
    assert flags("8.0;12.1") == [
        "-gencode=arch=compute_80,code=sm_80",
        "-gencode=arch=compute_90,code=compute_90",
    ]
    assert flags("Hopper") == flags("") == []
