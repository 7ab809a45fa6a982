"""Decides what a call saves for backward and may overwrite, and checks what it saved."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from abnkit import _torch_private as private
from abnkit.functional.call import LayerCall, Options
from abnkit.functional.checks import modified_error
from abnkit.ops.activations import ACTIVATIONS, CODES
from abnkit.ops.backends import Backend
from abnkit.ops.dispatch import is_concrete
from abnkit.ops.packing import can_pack

_MASK_GIVES_SLOPE = frozenset(CODES[a.name] for a in ACTIVATIONS if a.piecewise_linear and a.kink)


def bits_to_save(call: LayerCall, backend: Backend) -> int:
    """Returns 1 if the bit mask of ops/packing.py is saved in place of the residual, else 0."""
    has_mask = call.residual is not None and call.options.activation in _MASK_GIVES_SLOPE
    return int(has_mask and backend.saves_sides and can_pack(call.x))


def residual_to_save(residual: Tensor | None, options: Options, bits: int) -> Tensor | None:
    """Returns None where backward can find the activation's slope without the residual."""
    return None if bits or options.adds_last else residual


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
    # This compares addresses, since tensors from one NumPy array share memory but not a storage.
    storage = other.untyped_storage()
    start = storage.data_ptr()
    return start < x.data_ptr() + x.nbytes and x.data_ptr() < start + storage.nbytes()


def record_versions(out: Tensor, tensors: Iterable[Tensor | None]) -> None:
    """Lets `unmodified_tensors` notice in-place changes under saved-tensor hooks.

    Such hooks, which checkpoints use too, turn autograd's own check off.
    """
    node: Any = out.grad_fn if is_concrete(out) else None
    if node is None or private.saved_tensor_hooks() is None:
        return
    node.versions = []
    for tensor in tensors:
        if tensor is not None and is_concrete(tensor):
            alias = tensor.detach()
            alias.data = tensor.new_empty(0)  # it still shares the version counter, but no memory
            node.versions.append((alias, private.version(alias)))


def unmodified_tensors(ctx: Any, saved_output: bool) -> tuple[Any, ...]:
    """Returns `ctx.saved_tensors`, or raises an error that names the layer if one has changed."""
    for alias, version in getattr(ctx, "versions", ()):
        if private.version(alias) != version:
            raise modified_error(ctx.options.owner, saved_output)
    try:
        return tuple(ctx.saved_tensors)
    except RuntimeError as error:
        if "modified by an inplace operation" not in str(error):
            raise
        raise modified_error(ctx.options.owner, saved_output) from error
