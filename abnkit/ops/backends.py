"""Chooses each device's backend: the native kernels if they can be had, else the reference."""

import os
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from abnkit._torch_private import storage_of
from abnkit.jit import gpus, loader
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec, best_instruction_set, cpu_spec, cuda_spec
from abnkit.ops import reference
from abnkit.ops.first_use import disagreement
from abnkit.ops.node import node_for
from abnkit.ops.schemas import SCHEMAS, define_ops


class Kernels(NamedTuple):
    """The ops of schemas.py."""

    moments: Callable[..., Any]
    forward: Callable[..., Any]
    statistics: Callable[..., Any]
    write: Callable[..., Any]
    backward_sums: Callable[..., Any]
    backward: Callable[..., Any]
    rebuild: Callable[..., Any]
    pack: Callable[..., Any]
    unpack: Callable[..., Any]

    @classmethod
    def of_module(cls, module: object) -> "Kernels":
        return cls(*(getattr(module, name) for name in SCHEMAS))

    @classmethod
    def of_namespace(cls, namespace: str) -> "Kernels":
        define_ops(namespace)
        return cls(*(getattr(getattr(torch.ops, namespace), name).default for name in SCHEMAS))


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    kernels: Kernels
    library: Path | None = None
    asynchronous: bool = False  # the host has to wait to read a result
    node: Callable[..., Any] | None = None  # a layer's whole call; see node.py
    saves_sides: bool = False  # a bit for each value spares backward the residual; see packing.py


chosen: dict[torch.device, Backend] = {}
_cuda: Backend | None = None
_choosing = threading.Lock()  # replicas may reach their GPUs at the same moment


def native_backend(name: str, spec: BuildSpec, reason: str) -> Backend:
    library = loader.load(spec)
    kernels = Kernels.of_namespace(spec.name)
    return Backend(name, reason, kernels, library, node=node_for(spec.name))


def reference_backend(reason: str) -> Backend:
    return Backend(
        "reference", reason, Kernels(*map(checking_memory, Kernels.of_module(reference)))
    )


def checking_memory(op: Callable[..., Any]) -> Callable[..., Any]:
    """As `check_allocated` in kernels/binding. Some of PyTorch's ops crash on freed storage."""

    def checked(*arguments: Any) -> Any:
        for tensor in arguments:
            storage = storage_of(tensor) if isinstance(tensor, torch.Tensor) else None
            if storage is not None and tensor.numel() > 0 and storage.nbytes() == 0:
                raise RuntimeError("abnkit: the memory of an operand has been freed")
        return op(*arguments)

    return checked


def backend_for(device: torch.device) -> Backend:
    if device not in chosen:
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"abnkit has to check its kernels on {device} before a graph is captured there. "
                f"Run a warm-up step first, or call abnkit.backend({str(device)!r})"
            )
        with _choosing:
            if device not in chosen:
                chosen[device] = _choose(device)
    return chosen[device]


def backend(device: torch.device | str = "cpu") -> str:
    """What computes the layers on `device`.

    One of "avx512", "avx2", "neon", "generic", "cuda" and "reference".
    `abnkit doctor` says why.
    """
    device = torch.device(device)
    if device.type == "cpu":
        device = torch.device("cpu")
    elif device.type == "cuda":
        if not torch.cuda.is_available():
            return "reference"
        device = torch.empty(0, device=device).device  # with its index
    return backend_for(device).name


def _requested() -> str:
    requested = os.environ.get("ABNKIT_BACKEND", "").strip().lower() or "auto"
    if requested not in ("auto", "native", "reference"):
        raise ValueError(f"ABNKIT_BACKEND must be auto, native or reference, not {requested!r}")
    return requested


def prepare_backends() -> None:
    """Builds or loads the kernels, so that no training step waits for a compiler."""
    backend_for(torch.device("cpu"))
    if _requested() != "reference" and (architectures := gpus.wanted_architectures()):
        _cuda_backend(architectures)


def _choose(device: torch.device) -> Backend:
    if _requested() == "reference":
        backend = reference_backend("ABNKIT_BACKEND=reference")
    elif device.type == "meta":
        backend = reference_backend("the meta device computes nothing")
    elif device.type == "cpu":
        name = best_instruction_set()
        backend = _native_or_reference(name, cpu_spec(name), "the instruction set that torch uses")
    elif device.type == "cuda" and torch.version.cuda is not None:
        backend = _for_gpu(device)
    else:
        backend = fall_back(f"abnkit has no kernels for {device}")
    return replace(backend, asynchronous=device.type == "cuda", saves_sides=backend.name == "cuda")


def _native_or_reference(name: str, spec: BuildSpec, reason: str) -> Backend:
    try:
        return native_backend(name, spec, reason)
    except BuildError as error:
        return fall_back(f"its {name} kernels cannot be had: {error}")


def fall_back(cause: str) -> Backend:
    if _requested() == "native":
        raise BuildError(f"ABNKIT_BACKEND=native, but {cause}.")
    warnings.warn(
        f"abnkit uses its slower reference backend, because {cause}. "
        "Results are the same. ABNKIT_BACKEND=reference silences this warning.",
        stacklevel=1,
    )
    return reference_backend(cause)


def _cuda_backend(architectures: str) -> Backend:
    """One library serves every GPU, and a process can load only one."""
    global _cuda
    if _cuda is None:
        spec = cuda_spec(architectures)
        _cuda = _native_or_reference("cuda", spec, f"built for {architectures}")
    return _cuda


def _for_gpu(device: torch.device) -> Backend:
    cards = range(torch.cuda.device_count())
    capabilities = gpus.nvml_capabilities() or [torch.cuda.get_device_capability(i) for i in cards]
    if not (architectures := gpus.architectures(capabilities)):
        return fall_back(f"there is no GPU that CUDA {torch.version.cuda} kernels can run on")
    return checked_on(device, _cuda_backend(architectures))


def checked_on(device: torch.device, backend: Backend) -> Backend:
    """`backend` if it agrees with the reference on `device`, and else the reference."""
    if backend.name == "reference":
        return backend
    # On a thread of its own, clear of the caller's autocast, dispatch modes and profiler.
    with ThreadPoolExecutor(1) as executor:
        difference = executor.submit(disagreement, backend.kernels, device).result()
    if difference is None:
        return backend
    return fall_back(
        f"its kernels failed their self-check on {device}: {difference}. Check that "
        "TORCH_CUDA_ARCH_LIST, if set, names this card, and run `abnkit doctor --rebuild`"
    )
