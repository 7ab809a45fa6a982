"""The recorder's uses of PyTorch's private interface. tests/remat/test_private.py pins each."""

from typing import Any

import torch
from torch import _C, Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

__all__ = ["TorchDispatchMode"]

no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
no_autocast = _C._DisableAutocast
next_node_number = _C._autograd._get_sequence_nr  # on this thread
assert_on_device = torch._assert_async  # raises on a CPU, and does not make a GPU's host wait

_NO_DISPATCH = Tensor.__torch_dispatch__


def plain_storage(tensor: Tensor) -> UntypedStorage | None:
    """None unless its dtype, shape and strides say all that there is to say about its bytes."""
    if type(tensor).__torch_dispatch__ is not _NO_DISPATCH or not _C._has_storage(tensor):
        return None
    if tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor():
        return None
    return tensor.untyped_storage()


def count_tensors_on(storage: UntypedStorage) -> int:
    return int(_C._storage_Use_Count(storage._cdata)) - 1


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return getattr(op, "_schema", None)


def current_stream(device: torch.device) -> int:
    return int(_C._cuda_getCurrentRawStream(device.index))


def is_sharded(model: nn.Module) -> bool:
    """Whether either kind of FSDP may free some of its parameters."""
    return any("_is_fsdp_managed_module" in vars(module) for module in model.modules())
