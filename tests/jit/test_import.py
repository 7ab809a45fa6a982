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
from abnkit.jit.spec import cpu_spec, cuda_spec, engine_spec
from abnkit.ops.node import NODE_SPEC
from tests.conftest import BEST, NATIVE, load_backend
from tests.jit.compilers import compiler_output
from tests.jit.test_loader import LOAD, Tiny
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
    # The first would keep process groups alive, and only `compat.install()` may add the second.
    assert not {"torch.distributed.nn.functional", "inplace_abn", *heavy} & set(modules)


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


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """Installs a wheel outside the checkout, and returns the arguments to run Python there.

    The path has a space, and so does torch's.
    """
    home = tmp_path_factory.mktemp("wheel") / "my research"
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
    return {"python": python, "cwd": home, "PYTHONPATH": None}


def test_wheel_has_every_source_and_its_command_runs(wheel):
    """A key is a digest of the sources, so the wheel can use the checkout's cached builds."""
    home, specs = wheel["cwd"], [cpu_spec(BEST), cuda_spec(""), engine_spec(), NODE_SPEC]
    code = f"""
from abnkit.jit.spec import KERNELS, cpu_spec, cuda_spec, engine_spec
from abnkit.ops.node import NODE_SPEC
print(KERNELS, *(s.key for s in (cpu_spec({BEST!r}), cuda_spec(""), engine_spec(), NODE_SPEC)))
"""
    out, _ = run(code, **wheel)
    assert out.startswith(str(home)) and out.split()[-4:] == [spec.key for spec in specs]
    assert all(spec.sources for spec in specs)

    demo = [str(home / "venv/bin/abnkit"), "compare", "--batch=2", "--size=64", "--steps=1"]
    run(f"import subprocess; subprocess.run({demo}, check=True)", **wheel)
    results = json.loads((home / "abnkit-results" / "compare.json").read_text())
    assert results["environment"]["backend"] == BEST


@pytest.mark.parametrize("library", ["tiny", pytest.param(BEST, marks=pytest.mark.exhaustive)])
def test_eight_ranks_share_one_build_on_an_empty_cache(wheel, tmp_path, library):
    tiny = Tiny(tmp_path)
    tiny.set_header("#include <c10/macros/Macros.h>\n#define ANSWER 42")  # from torch's folder
    code, variables = (LOAD, tiny.variables) if library == "tiny" else (USE, {})
    code += "\nimport abnkit, torch; print(abnkit.__file__, torch.__file__)"
    ranks = [start(code, **wheel | variables | {"ABNKIT_CACHE": tiny.cache}) for _ in range(8)]
    outcomes = [finish(rank) for rank in ranks]
    assert {out.split()[0] for out, _ in outcomes} == {"42" if library == "tiny" else BEST}
    assert all(out.count(str(wheel["cwd"])) == 2 for out, _ in outcomes)
    assert sum(err.count(f"compiling abnkit_{library}") for _, err in outcomes) == 1


@pytest.mark.skipif(platform.machine() != "x86_64" or BEST == "avx512", reason="built or foreign")
def test_avx512_sources_compile_where_they_cannot_run():
    spec = cpu_spec("avx512")
    include = Path(torch.__file__).parent / "include"
    flags = [*spec.flags, "-std=c++20", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
    sources = [spec.root / name for name in spec.sources]
    compiler_output([*toolchain.compiler(), *flags, "-isystem", include, *sources], spec)
