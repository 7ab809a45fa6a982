"""Compiles one library in a private folder, reporting progress on stderr."""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from abnkit.jit import toolchain
from abnkit.jit.cache import Entry
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec
from abnkit.jit.toolkit import Toolkit, find_toolkit

_STEP = re.compile(r"\[(\d+)/(\d+)\] .* -o (\S+)")
_SETTINGS = (
    *("CC", "MAX_JOBS", "CPATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH"),
    *("NVCC_CCBIN", "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "PYTORCH_NVCC"),
)
# These failures are no fault of the tools or the sources, so they are not remembered.
_ACCIDENTS = re.compile("interrupted by user|KeyboardInterrupt|No space left|Disk quota exceeded")


def announce(message: str) -> None:
    print(f"abnkit: {message}", file=sys.stderr, flush=True)


@dataclass(frozen=True)
class Tools:
    """The programs that would build a library."""

    compiler: list[str]
    toolkit: Toolkit | None

    @classmethod
    def for_spec(cls, spec: BuildSpec) -> "Tools":
        toolchain.ninja()
        return cls(toolchain.compiler(), find_toolkit() if spec.architectures else None)

    @cached_property
    def fingerprint(self) -> str:
        """Returns a digest of everything that a user might change to fix a failed build."""
        programs = [self.compiler[0], *([self.toolkit.nvcc] if self.toolkit else [])]
        facts = (
            (self, sys.prefix, toolchain.version_text(*self.compiler)),
            [os.stat(program).st_mtime_ns for program in programs],
            [os.environ.get(name) for name in _SETTINGS],
        )
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]

    @property
    def includes(self) -> dict[str, Path]:
        """Maps the name of a link to each folder of CUDA headers.

        /usr/include gets none, because it must stay last in the search path.
        """
        folders = self.toolkit.includes if self.toolkit else ()
        return {f"tools/include{i}": f for i, f in enumerate(folders) if f != Path("/usr/include")}

    def staged_in(self, folder: Path) -> dict[str, str]:
        """Lays the tools out as torch expects, and returns the environment of a build in `folder`.

        Torch takes a compiler to be one word, knows one layout of a toolkit, and leaves some paths
        unquoted. So it gets scripts and links, by relative paths.
        """
        environment = {**os.environ, "PATH": toolchain.search_path(), "NINJA_STATUS": "[%f/%t] "}
        environment["CXX"] = _script(folder, "tools/bin/c++", self.compiler)
        environment["TORCH_NO_COMPILER_WRAPPER"] = "1"  # the wrapper would disable a ccache in CXX
        environment.setdefault("CCACHE_BASEDIR", str(folder))  # each build has a new folder
        if self.toolkit is None:
            return environment
        environment["CUDA_HOME"] = "tools"
        if host_compiler := toolchain.command_in("CC"):  # torch hands it to nvcc
            environment["CC"] = _script(folder, "tools/bin/cc", host_compiler)
        _script(folder, "tools/bin/nvcc", [self.toolkit.nvcc])
        for name, include in self.includes.items():
            (folder / name).symlink_to(include)
        (folder / "tools/lib").mkdir()
        (folder / "tools/lib/libcudart.so").symlink_to(self.toolkit.runtime)
        return environment


def _script(folder: Path, name: str, command: list[str]) -> str:
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(os.fsencode(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n'))
    (folder / name).chmod(0o755)
    return name


def build(spec: BuildSpec, entry: Entry, tools: Tools) -> Path:
    """Builds and publishes the library, or records why not. The caller holds the entry's lock."""
    if not spec.sources:
        raise BuildError(f"there are no kernel sources in {spec.root}. Reinstall abnkit")
    entry.folder.mkdir(exist_ok=True)
    for abandoned in entry.folder.glob("build-*"):
        shutil.rmtree(abandoned, ignore_errors=True)

    announce(f"compiling {spec.name} into {entry.folder} (once; later imports reuse it)")
    started = time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="build-", dir=entry.folder))
    try:
        for name, text in spec.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(text)
        if status := _compile(spec, folder, tools, entry.log, started):
            raise _failure(entry, tools, status)
        published = entry.publish(folder / f"{spec.name}.so")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    announce(f"compiled {spec.name} in {time.monotonic() - started:.0f} s")
    return published


def _compile(spec: BuildSpec, folder: Path, tools: Tools, log: Path, started: float) -> int:
    environment, gencode = tools.staged_in(folder), []
    if tools.toolkit is not None:
        environment["TORCH_CUDA_ARCH_LIST"] = spec.architectures
        gencode = tools.toolkit.gencode_flags(spec.architectures)
    includes = [f"-isystem {name}" for name in tools.includes]
    request = {
        "name": spec.name,
        "sources": [str(folder / name) for name in spec.sources],
        "extra_cflags": [*spec.flags, *includes],
        "extra_cuda_cflags": [*spec.cuda_flags, *includes, *gencode],
        "build_directory": str(folder),
        "sys_path": [os.path.abspath(path) for path in sys.path],
    }
    script = Path(__file__).with_name("compile_script.py")
    with (
        log.open("w", encoding="utf-8") as log_file,
        subprocess.Popen(
            [sys.executable, str(script), json.dumps(request)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
        ) as child,
    ):
        for line in child.stdout or ():
            print(line, end="", file=log_file, flush=True)
            if step := _STEP.match(line):
                announce(f"  [{step[1]}/{step[2]}] {step[3]} ({time.monotonic() - started:.0f} s)")
    return child.returncode


def _failure(entry: Entry, tools: Tools, status: int) -> BuildError:
    text = entry.log.read_text(encoding="utf-8")
    if status < 0 or _ACCIDENTS.search(text):
        cause = _first_error(text, status)
        return BuildError(f"the build was cut short: {cause}. The log is {entry.log}")
    shutil.copyfile(entry.log, entry.failure(tools.fingerprint))
    return recorded_failure(entry.failure(tools.fingerprint))


def recorded_failure(log: Path) -> BuildError:
    cause = _first_error(log.read_text(encoding="utf-8", errors="replace"), 1)
    return BuildError(
        f"the build failed: {cause}. The log is {log}. Check that the compiler (CXX) knows C++20 "
        "and has enough memory (MAX_JOBS). With the same tools it is not tried again until you "
        "delete that log or run `abnkit doctor --rebuild`"
    )


def _first_error(log: str, status: int) -> str:
    lines = log.splitlines()
    errors = (line for line in lines if re.search(r"\b(error|fatal) *:|^\w*Error: ", line))
    return next(errors, f"exit status {status}").strip()[-300:]
