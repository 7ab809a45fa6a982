"""Whether a layer may write over its input. If not, it holds just as little for backward."""

import torch
from torch import Tensor

from abnkit import _torch_private as private


def is_overwritable(x: Tensor, residual: Tensor | None) -> bool:
    if x.requires_grad and (x.is_leaf or not torch.is_grad_enabled()):
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    # Autograd does not track views under inference_mode, so look at the storage too.
    if private.is_view(x) or x.untyped_storage().nbytes() != x.nbytes:
        return False
    return residual is None or not _overlap(x, residual)


def _overlap(x: Tensor, other: Tensor) -> bool:
    if x.is_meta:
        return x.untyped_storage() is other.untyped_storage()
    # By address, since tensors made from one NumPy array share memory but not a storage.
    storage = other.untyped_storage()
    start = storage.data_ptr()
    return start < x.data_ptr() + x.nbytes and x.data_ptr() < start + storage.nbytes()
