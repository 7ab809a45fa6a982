"""Describes each library's sources and flags, and derives its cache key from them."""

import hashlib
import platform
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parent.parent
# A wheel carries the sources inside the package; a checkout has them beside it.
KERNELS = _PACKAGE / "kernels" if (_PACKAGE / "kernels").is_dir() else _PACKAGE.parent / "kernels"

_SOURCE_SUFFIXES = {".cpp", ".h", ".cu", ".cuh"}

# No fast-math: infinities and NaNs must come through. Hidden symbols let builds for several
# instruction sets share a process without sharing inline functions.
_CPU_FLAGS = ("-O2", "-fvisibility=hidden", "-fno-math-errno", "-ffp-contract=fast", "-DNDEBUG")

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
# Some compilers' generic tuning splits unaligned 256-bit loads in two.
_ISA_FLAGS = {
    "avx512": (
        *_AVX2,
        *("-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mtune=skylake-avx512"),
        *("-DCPU_CAPABILITY=AVX512", "-DCPU_CAPABILITY_AVX512"),
    ),
    "avx2": (*_AVX2, "-mtune=skylake", "-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2"),
    "neon": ("-DCPU_CAPABILITY=DEFAULT",),
    "generic": ("-DCPU_CAPABILITY=DEFAULT",),
}


@dataclass(frozen=True)
class BuildSpec:
    name: str  # names both the library and its op namespace
    root: Path
    # These are relative to `root`. The first has the sources, and the rest have headers.
    folders: tuple[str, ...]
    flags: tuple[str, ...]
    cuda_flags: tuple[str, ...] = ()
    architectures: str = ""  # as in TORCH_CUDA_ARCH_LIST; empty for a host-only library

    @cached_property
    def files(self) -> dict[str, bytes]:
        """Reads the sources and headers once, so that what is built is what was hashed."""
        paths = (path for folder in self.folders for path in (self.root / folder).rglob("*"))
        return {
            path.relative_to(self.root).as_posix(): path.read_bytes()
            for path in sorted(paths)
            if path.suffix in _SOURCE_SUFFIXES
        }

    @property
    def sources(self) -> list[str]:
        own = (name for name in self.files if name.startswith(f"{self.folders[0]}/"))
        return [name for name in own if name.endswith((".cpp", ".cu"))]

    @cached_property
    def key(self) -> str:
        """The cache key, which has a hash of everything that the library depends on.

        The compiler is left out, so that a machine without one can use another machine's build.
        """
        system = (platform.system(), platform.machine(), platform.libc_ver())
        options = (self.flags, self.cuda_flags, self.architectures)
        facts = (options, self.files, str(torch.__version__), torch.version.git_version, system)
        return f"{self.name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:16]}"


def best_instruction_set() -> str:
    """Returns the instruction set that torch uses, so ATEN_CPU_CAPABILITY lowers both."""
    if platform.machine().lower() in ("aarch64", "arm64"):
        return "neon"
    capability = torch.backends.cpu.get_cpu_capability().lower()
    return capability if capability in _ISA_FLAGS else "generic"


def cpu_spec(instruction_set: str) -> BuildSpec:
    name = f"abnkit_{instruction_set}"
    flags = (*_CPU_FLAGS, *_ISA_FLAGS[instruction_set], f"-DABN_NAMESPACE={name}")
    return BuildSpec(name, KERNELS, ("cpu", "common", "binding"), flags)


def engine_spec() -> BuildSpec:
    """Describes the engine's build. As a Python module, it is for one version of Python."""
    python = f"-DABN_PYTHON={sys.implementation.cache_tag}"
    flags = ("-O2", "-std=c++20", "-fvisibility=hidden", "-DNDEBUG", python)
    return BuildSpec("abnkit_engine", KERNELS, ("engine", "common", "binding"), flags)


def cuda_spec(architectures: str) -> BuildSpec:
    flags = ("-O2", "-fvisibility=hidden", "-DNDEBUG", "-DABN_NAMESPACE=abnkit_cuda")
    # C++17 is all that the kernels need, and every CUDA 12 host compiler has it.
    cuda_flags = ("-O3", "-std=c++17")
    folders = ("cuda", "common", "binding")
    return BuildSpec("abnkit_cuda", KERNELS, folders, flags, cuda_flags, architectures)
