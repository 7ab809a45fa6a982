"""Show the toolchain and the backend in use, and check that it computes correctly."""

import argparse
import platform
import shlex
from collections.abc import Callable, Iterator
from functools import partial

import torch

import abnkit
from abnkit.jit import cache, gpus, loader, toolchain
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec, best_instruction_set, cpu_spec, cuda_spec
from abnkit.jit.toolkit import find_toolkit
from abnkit.lab.bench.self_check import self_check
from abnkit.lab.common.results import processor
from abnkit.ops.backends import backend_for
from abnkit.ops.node import NODE_SPEC


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--rebuild", action="store_true", help="compile the kernels again")
    action.add_argument("--clear-cache", action="store_true", help="remove every cached build")


def run(options: argparse.Namespace) -> int:
    if options.clear_cache:
        print(f"Removed {loader.clear_cache()} build(s) from {cache.writable_root()}")
        return 0
    if options.rebuild:
        return _rebuild()
    for label, text in _setup():
        _show(label, text)
    gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
    passed = [_check_device(device) for device in (torch.device("cpu"), *gpus)]
    return 0 if all(passed) else 1


def _rebuild() -> int:
    """Rebuilds every library, even if one of them fails."""
    failures = []
    for spec in _specs():
        try:
            print("Built", loader.rebuild(spec))
        except BuildError as error:
            failures.append(f"{spec.name}: {error}")
    if failures:
        raise BuildError("\n".join(failures))
    return 0


def _show(label: str, text: object) -> None:
    print(f"{label:<12}{text}")


def _or_why_not(find: Callable[[], object]) -> object:
    try:
        return find()
    except BuildError as error:
        return f"none: {error}"


def _program(find: Callable[[], list[str]], line: int = 0) -> object:
    def described() -> str:
        command = find()
        return f"{shlex.join(command)} ({toolchain.version_text(*command).splitlines()[line]})"

    return _or_why_not(described)


def _specs() -> Iterator[BuildSpec]:
    yield cpu_spec(best_instruction_set())
    yield NODE_SPEC
    if architectures := gpus.wanted_architectures():
        yield cuda_spec(architectures)


def _build_log(spec: BuildSpec) -> str:
    log = cache.entry_for(spec.key).log
    return f"{log}{'' if log.exists() else ' (not written)'}"


def _setup() -> Iterator[tuple[str, object]]:
    yield "abnkit", abnkit.__version__
    yield "python", platform.python_version()
    yield "torch", f"{torch.__version__}, CUDA {torch.version.cuda or 'not included'}"
    yield "processor", f"{processor()}, {torch.get_num_threads()} threads"
    yield "compiler", _program(toolchain.compiler)
    yield "ninja", _program(lambda: [toolchain.ninja()])
    yield "nvcc", _program(lambda: [find_toolkit().nvcc], line=-1)
    cudnn = torch.backends.cudnn
    presence = f"present, version {cudnn.version()}" if cudnn.is_available() else "not present"
    yield "cuDNN", f"{presence}; {'enabled' if cudnn.enabled else 'disabled'} in torch's settings"
    for spec in _specs():
        yield "build log", _or_why_not(partial(_build_log, spec))


def _check_device(device: torch.device) -> bool:
    backend = backend_for(device)
    print()
    _show(str(device), f"{backend.name} backend: {backend.reason}")
    if backend.library is not None:
        _show("library", backend.library)
        _show("autograd", "the C++ node" if backend.node else "Python only: see the build logs")
    checks = self_check(device)
    failures = [check for check in checks if not check.passed]
    status = "FAILED" if failures else "passed"
    _show("self-check", f"{status}: {len(checks) - len(failures)} of {len(checks)} match float64")
    for check in failures:
        _show("", check)
    return not failures
