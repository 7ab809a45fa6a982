"""`import abnkit` in fresh processes, with the real kernels."""

import json
import platform
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

from abnkit.jit import toolchain
from abnkit.jit.spec import cpu_spec
from tests.conftest import BEST, NATIVE, load_backend
from tests.processes import ROOT, finish, run, start

USE = "import abnkit, torch; abnkit.InPlaceABN(2)(torch.randn(9, 2)).sum().backward()\n"
USE += "print(abnkit.backend())"


def test_warm_import_is_light_and_needs_no_tools():
    load_backend(BEST)
    code = (
        "import sys, torch; before = set(sys.modules); import abnkit\n"
        "print(abnkit.backend(), torch.cuda.is_initialized(), *set(sys.modules) - before)"
    )
    out, err = run(code, PATH="", CXX="/no/compiler")
    backend, cuda_initialised, *modules = out.split()
    assert (backend, cuda_initialised) == (BEST, "False")
    assert "abnkit" not in err
    heavy = {"matplotlib", "rich", "sklearn", "PIL", "setuptools", "sympy", "torch._dynamo"}
    assert not heavy & set(modules)


@pytest.mark.skipif(len(NATIVE) == 1, reason="this CPU has one instruction set")
def test_unlike_cpus_share_a_cache():
    assert load_backend("generic").library != load_backend(BEST).library
    assert run(USE, ATEN_CPU_CAPABILITY="default")[0] == "generic"


def test_no_compiler_gives_the_reference_and_one_warning(tmp_path):
    out, err = run(USE, ABNKIT_CACHE=tmp_path, CXX="/no/compiler", PYTHONWARNINGS="always")
    assert out == "reference"
    assert err.count("no C++ compiler was found") == 1
    assert "set CXX" in err


def test_backend_variable(tmp_path):
    broken = {"ABNKIT_CACHE": tmp_path, "CXX": "/no/compiler"}
    out, err = run(USE, ABNKIT_BACKEND="reference", **broken)
    assert out == "reference" and "abnkit" not in err
    assert "no C++ compiler" in run(USE, 1, ABNKIT_BACKEND="native", **broken)[1]
    assert "auto, native or reference" in run(USE, 1, ABNKIT_BACKEND="fast")[1]


def test_wheel_with_eight_ranks_on_an_empty_cache(tmp_path):
    """Installed outside the checkout, with torch too under a path that has a space."""
    home = tmp_path / "my research"
    environment, packages = home / "venv", home / "packages"
    steps = [
        ["build", "--wheel", "--no-isolation", "--outdir", home, ROOT],
        ["venv", "--without-pip", environment],
    ]
    for step in steps:
        subprocess.run([sys.executable, "-m", *step], check=True, capture_output=True)
    python = environment / "bin" / "python"
    install = ["--python", python, "install", "--no-deps", "--no-index", *home.glob("*.whl")]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    packages.symlink_to(sysconfig.get_path("purelib"))
    (next(environment.glob("lib/*/site-packages")) / "others.pth").write_text(str(packages))
    (environment / "bin" / "ninja").symlink_to(toolchain.ninja())
    where = {"python": python, "cwd": home, "PYTHONPATH": None, "ABNKIT_CACHE": home / "cache"}

    ranks = [start(USE + "; print(abnkit.__file__, torch.__file__)", **where) for _ in range(8)]
    outcomes = [finish(rank) for rank in ranks]
    assert all(out.split()[0] == BEST and out.count(str(home)) == 2 for out, _ in outcomes)
    assert sum(err.count(f"compiling abnkit_{BEST}") for _, err in outcomes) == 1

    demo = [str(environment / "bin" / "abnkit"), "compare", "--batch=2", "--size=64", "--steps=1"]
    run(f"import subprocess; subprocess.run({demo}, check=True)", **where)
    results = json.loads((home / "abnkit-results" / "compare.json").read_text())
    assert results["environment"]["backend"] == BEST


@pytest.mark.skipif(platform.machine() != "x86_64" or BEST == "avx512", reason="built or foreign")
def test_avx512_sources_compile_where_they_cannot_run():
    spec = cpu_spec("avx512")
    include = Path(torch.__file__).parent / "include"
    flags = [*spec.flags, "-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    sources = [spec.root / name for name in spec.sources]
    subprocess.run([*toolchain.compiler(), *flags, "-isystem", include, *sources], check=True)
