"""When an input may be overwritten."""

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit.ops.dispatch import is_concrete
from abnkit.remat.scope import enclosing_hooks


def may_overwrite(x: Tensor, residual: Tensor | None) -> bool:
    """If not, the layer writes to a new tensor, and holds just as little for backward."""
    # Under torch.compile, overwriting a graph input gives a wrong gradient without a word.
    if not is_concrete(x):
        return False
    if x.requires_grad and (x.is_leaf or not torch.is_grad_enabled()):
        return False
    if x.is_inference() and not torch.is_inference_mode_enabled():
        return False
    # Autograd does not track views under inference_mode, so look at the storage too.
    storage = x.untyped_storage()
    if private.is_view(x) or storage.nbytes() != x.nbytes:
        return False
    if residual is not None and (not is_concrete(residual) or _overlap(x, residual)):
        return False
    return not may_be_run_again()


def _overlap(x: Tensor, other: Tensor) -> bool:
    if x.is_meta:
        return x.untyped_storage() is other.untyped_storage()
    # By address, since tensors made from one NumPy array share memory but not a storage.
    storage = other.untyped_storage()
    start = storage.data_ptr()
    return start < x.data_ptr() + x.nbytes and x.data_ptr() < start + storage.nbytes()


def may_be_run_again() -> bool:
    """Whether this is a checkpointed segment, which needs its input again to recompute."""
    hooks = enclosing_hooks()
    return (
        private.in_backward()
        or private.in_custom_function()
        or (hooks is not None and getattr(hooks[0], "__module__", "") == "torch.utils.checkpoint")
    )
