"""Finds a CUDA toolkit that suits torch: NVIDIA's wheels, conda's, or the system's."""

import os
import platform
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

from abnkit.jit import toolchain
from abnkit.jit.errors import BuildError

USUAL_HOME = "/usr/local/cuda"
_HEADERS = ("cuda_runtime.h", "crt/host_config.h", "nv/target")  # each comes in its own package


@dataclass(frozen=True)
class Toolkit:
    nvcc: str
    release: str  # such as "13.0"
    home: Path  # as nvcc reports it, since `nvcc` may be a wrapper
    includes: tuple[Path, ...]
    runtime: Path  # libcudart, which a wheel has only under its versioned name

    def gencode_flags(self, architectures: str) -> list[str]:
        """Returns nvcc's flags for a list such as "8.0;12.1", and leaves other forms to torch.

        A GPU that nvcc does not know gets the nearest older code, as PTX for the driver to compile.
        """
        if not re.fullmatch(r"\d+\.\d(;\d+\.\d)*", architectures):
            return []
        listed = subprocess.run([self.nvcc, "--list-gpu-code"], capture_output=True, text=True)
        known = [int(number) for number in re.findall(r"sm_(\d+)\b", listed.stdout)]
        flags = set()
        for gpu in (int(name.replace(".", "")) for name in architectures.split(";")):
            code = max((number for number in known if number <= gpu), default=gpu)
            kind = "sm" if code == gpu else "compute"
            flags.add(f"-gencode=arch=compute_{code},code={kind}_{code}")
        return sorted(flags)


def find_toolkit() -> Toolkit:
    """Prefers the toolkit in CUDA_HOME, then torch's own release, then its major version."""
    wanted = torch.version.cuda
    if wanted is None:
        raise BuildError("this torch was built without CUDA. Install a CUDA build of torch")
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    named = shutil.which("nvcc", path=str(Path(home, "bin"))) if home else None
    usable, faults = [], []
    for nvcc in dict.fromkeys(filter(None, [named, *_other_compilers()])):
        try:
            toolkit = _examined(os.path.abspath(nvcc), wanted)
        except BuildError as error:
            faults.append(str(error))
            continue
        if nvcc == named or toolkit.release == wanted:
            return toolkit
        usable.append(toolkit)
    if usable:
        return usable[0]
    places = f"{f'under {home}, ' if home else ''}on PATH or among this Python's packages"
    raise BuildError(
        f"{'; '.join(faults) or f'nvcc was not found {places}'}. {_how_to_install(wanted)}"
    )


def _how_to_install(wanted: str) -> str:
    if int(wanted.split(".")[0]) >= 13:
        return f'Run `pip install "abnkit[cuda]"`, or set CUDA_HOME to a CUDA {wanted} toolkit'
    return (
        f"Run `conda install -c conda-forge cuda-nvcc={wanted}`, or set CUDA_HOME to a CUDA "
        f'{wanted} toolkit. `pip install "abnkit[cuda]"` brings nvcc only for CUDA 13 and later'
    )


def _wheel_homes(pattern: str) -> list[Path]:
    return [
        home for root in sys.path for home in sorted(Path(root, "nvidia").absolute().glob(pattern))
    ]


def _other_compilers() -> Iterator[str | None]:
    wheels = (home / "bin" for home in _wheel_homes("cu[0-9]*"))
    for folder in (*wheels, *toolchain.search_path().split(os.pathsep), f"{USUAL_HOME}/bin"):
        yield shutil.which("nvcc", path=str(folder))


def _examined(nvcc: str, wanted: str) -> Toolkit:
    found = re.search(r"release (\d+)\.(\d+)", toolchain.version_text(nvcc))
    if found is None or found[1] != wanted.split(".")[0]:
        has = f"CUDA {found[1]}.{found[2]}" if found else "an unknown CUDA version"
        raise BuildError(f"{nvcc} is {has}, but torch was built with CUDA {wanted}")
    steps = [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull]
    account = subprocess.run(steps, capture_output=True, text=True, errors="replace").stderr
    here = re.search(r"^#\$ _HERE_=(.+)$", account, re.MULTILINE)
    home = Path(here[1] if here else Path(nvcc).resolve().parent).resolve().parent
    # conda keeps these under targets/. Debian spreads them over /usr, away from nvcc's home.
    machine = platform.machine()
    targets = (home / "targets" / f"{name}-linux" for name in (machine, "sbsa"))
    # Torch's wheel of the runtime may lie in another site-packages than nvcc's.
    wheels = _wheel_homes(home.name) if home.parent.name == "nvidia" else []
    bases = [*targets, home, *wheels, Path(nvcc).parent.parent]

    def folder_with(name: str, *folders: str) -> Path:
        for folder in (base / folder for base in bases for folder in folders):
            if (folder / name).exists():
                return folder
        raise BuildError(f"the toolkit of {nvcc} lacks {name}")

    includes = (folder_with(name, "include", "include/cccl") for name in _HEADERS)
    runtime = f"libcudart.so.{found[1]}"
    library = folder_with(runtime, "lib64", "lib", f"lib/{machine}-linux-gnu") / runtime
    return Toolkit(nvcc, f"{found[1]}.{found[2]}", home, (*dict.fromkeys(includes),), library)
