"""Chooses each device's backend: the native kernels if they build, and else the reference."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from abnkit._torch_private import storage_of
from abnkit.jit import gpus, loader
from abnkit.jit.errors import BuildError
from abnkit.jit.spec import BuildSpec, best_instruction_set, cpu_spec, cuda_spec
from abnkit.ops import reference
from abnkit.ops.node import node_for
from abnkit.ops.schemas import SCHEMAS, declared_ops
from abnkit.ops.self_check import CheckCase, batch_norm_cases, first_difference


class Kernels(NamedTuple):
    """One backend's implementation of the ops in schemas.py."""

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


@dataclass(frozen=True)
class Backend:
    name: str
    reason: str
    kernels: Kernels
    library: Path | None = None
    asynchronous: bool = False  # the host has to wait to read a result
    node: Callable[..., Any] | None = None  # runs a layer's whole call in C++; see node.py
    saves_sides: bool = False  # it saves a bit mask in place of a residual; see packing.py


chosen: dict[torch.device, Backend] = {}
_cuda: Backend | None = None
_choosing = threading.Lock()  # replicas may reach their GPUs at the same moment


def native_backend(name: str, spec: BuildSpec, reason: str) -> Backend:
    library = loader.load(spec)
    kernels = Kernels(*declared_ops(spec.name, SCHEMAS))
    return Backend(name, reason, kernels, library, node=node_for(spec.name))


def reference_backend(reason: str) -> Backend:
    return Backend(
        "reference", reason, Kernels(*map(checking_memory, Kernels.of_module(reference)))
    )


def checking_memory(op: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `op` refuse a tensor whose memory was freed, on which some of PyTorch's ops crash."""

    def checked(*arguments: Any) -> Any:
        for tensor in arguments:
            storage = storage_of(tensor) if isinstance(tensor, torch.Tensor) else None
            if storage is not None and tensor.numel() > 0 and storage.nbytes() == 0:
                raise RuntimeError("abnkit: the memory of an operand has been freed")
        return op(*arguments)

    return checked


def backend_for(device: torch.device) -> Backend:
    if device not in chosen:
        _refuse_capture(device)
        with _choosing:
            if device not in chosen:
                chosen[device] = _choose(device)
    return chosen[device]


def backend(device: torch.device | str = "cpu") -> str:
    """Returns the name of the backend that computes the layers on `device`.

    It is "avx512", "avx2", "neon", "generic", "cuda" or "reference". `abnkit doctor` says why.
    """
    device = torch.device(device)
    if device.type == "cpu":
        device = torch.device("cpu")
    elif device.type == "cuda":
        if not torch.cuda.is_available():
            return "reference"
        device = torch.empty(0, device=device).device  # This turns "cuda" into "cuda:0", say.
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
        backend = _fall_back(f"abnkit has no kernels for {device}")
    return replace(backend, asynchronous=device.type == "cuda", saves_sides=backend.name == "cuda")


def _native_or_reference(name: str, spec: BuildSpec, reason: str) -> Backend:
    try:
        return native_backend(name, spec, reason)
    except BuildError as error:
        return _fall_back(f"its {name} kernels could not be built or loaded: {error}")


def _fall_back(cause: str) -> Backend:
    if _requested() == "native":
        raise BuildError(f"ABNKIT_BACKEND=native, but {cause}.")
    warnings.warn(
        f"abnkit uses its slower reference backend, because {cause}. "
        "Results are the same. ABNKIT_BACKEND=reference silences this warning.",
        stacklevel=1,
    )
    return reference_backend(cause)


def _cuda_backend(architectures: str) -> Backend:
    """Loads the one CUDA library that serves every GPU. A process cannot load a second."""
    global _cuda
    if _cuda is None:
        spec = cuda_spec(architectures)
        _cuda = _native_or_reference("cuda", spec, f"built for {architectures}")
    return _cuda


def _for_gpu(device: torch.device) -> Backend:
    indices = range(torch.cuda.device_count())
    capabilities = gpus.nvml_capabilities() or [*map(torch.cuda.get_device_capability, indices)]
    if not (architectures := gpus.architectures(capabilities)):
        return _fall_back(f"there is no GPU that CUDA {torch.version.cuda} kernels can run on")
    return checked_on(device, _cuda_backend(architectures))


def checked_on(device: torch.device, backend: Backend) -> Backend:
    """Returns `backend` if it agrees with the reference on `device`, and else the reference."""
    if backend.name == "reference" or passes_self_check(
        "BatchNorm", batch_norm_cases(), backend.kernels, reference, device
    ):
        return backend
    return reference_backend(f"the {backend.name} kernels failed their self-check")


def passes_self_check(
    name: str, cases: Iterable[CheckCase], kernels: object, trusted: object, device: torch.device
) -> bool:
    """Compares `kernels` with the `trusted` ones. If they differ, it warns or raises."""
    _refuse_capture(device)
    if difference := first_difference(cases, kernels, trusted, device):
        _fall_back(
            f"its {name} kernels failed their self-check on {device}: {difference}. Check that "
            "TORCH_CUDA_ARCH_LIST, if set, names this GPU, and run `abnkit doctor --rebuild`"
        )
    return difference is None


def _refuse_capture(device: torch.device) -> None:
    if is_capturing(device):
        raise RuntimeError(
            f"abnkit has to check its kernels on {device} before a CUDA graph is captured there. "
            "Run a warm-up step first"
        )


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
