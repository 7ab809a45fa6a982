"""Finds the GPUs to build for. It does not initialise CUDA, which would break a later fork."""

import ctypes
import os

import torch


def wanted_architectures() -> str:
    """Returns what to build for at import, or "" if torch has no CUDA or no GPU is visible."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1")
    capabilities = [] if torch.version.cuda is None or hidden else nvml_capabilities()
    return architectures(capabilities) if capabilities else ""


def nvml_capabilities() -> list[tuple[int, int]]:
    """Returns the compute capabilities of all the machine's GPUs, visible or not.

    So ranks that each see only one GPU share a build.
    """
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return []
    if nvml.nvmlInit_v2() != 0:
        return []
    count, major, minor, handle = ctypes.c_uint(), ctypes.c_int(), ctypes.c_int(), ctypes.c_void_p()
    nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
    found = [
        (major.value, minor.value)
        for index in range(count.value)
        if nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle)) == 0
        and nvml.nvmlDeviceGetCudaComputeCapability(handle, *map(ctypes.byref, (major, minor))) == 0
    ]
    nvml.nvmlShutdown()
    return found


def architectures(capabilities: list[tuple[int, int]]) -> str:
    """Returns TORCH_CUDA_ARCH_LIST if set, and else the usable GPUs in that variable's form."""
    requested = os.environ.get("TORCH_CUDA_ARCH_LIST", "").strip()
    if requested not in ("", "native"):
        return requested
    # CUDA 13 dropped Volta. An old display GPU must not fail the build for the others.
    oldest = (7, 0) if int((torch.version.cuda or "0").split(".")[0]) < 13 else (7, 5)
    usable = sorted({capability for capability in capabilities if capability >= oldest})
    return ";".join(f"{major}.{minor}" for major, minor in usable)
