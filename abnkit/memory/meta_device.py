"""Makes a model take the same path on the meta device as it does on a real one."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from abnkit.memory import _private as private
from abnkit.memory.trees import tensors_in

_aten = torch.ops.aten
_VALUES = "_abnkit_values"  # an attribute of a meta tensor: a function that computes its values


@contextmanager
def like_a_real_device() -> Iterator[None]:
    """Inside the block, attention on meta tensors is fused, and a model can read its masks."""
    with private.scoped_library("aten", "IMPL") as library, _ValuesOnDemand():
        # Unlike a function mode, the dispatcher sees the call inside nn.MultiheadAttention.
        with warnings.catch_warnings(action="ignore"):  # PyTorch warns of a replaced kernel
            library.impl(
                "scaled_dot_product_attention", _attention, "AutogradMeta", allow_override=True
            )
        yield


def assume_ones(tensor: Tensor) -> None:
    """Lets a model read an integer or boolean input as all ones, as a mask with no padding is."""
    if tensor.is_meta and not (tensor.is_floating_point() or tensor.is_complex()):
        ones = partial(torch.ones, tensor.shape, dtype=tensor.dtype, device="cpu")
        setattr(tensor, _VALUES, ones)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    """Uses a fused kernel, which saves no attention matrix. PyTorch never picks one for meta."""
    backends = torch.backends.cuda  # `sdpa_kernel` sets these flags for every device
    enabled = backends.flash_sdp_enabled() or backends.mem_efficient_sdp_enabled()
    suits = query.dim() == key.dim() == 4 and query.size(-1) == value.size(-1)
    if not (enabled and suits) or (mask is not None and mask.requires_grad):
        unfused = _aten.scaled_dot_product_attention.default.decompose
        return unfused(query, key, value, mask, dropout, is_causal, **options)
    if mask is not None and mask.dtype == torch.bool:  # every fused kernel saves a float copy
        mask = torch.where(mask, query.new_zeros(()), -torch.inf)
    # A GPU's kernels save nothing more with dropout, so it can be left out.
    return private.fused_attention(query, key, value, 0.0, is_causal, attn_mask=mask)[0]


class _ValuesOnDemand(private.TorchDispatchMode):
    """Remembers how to compute each meta tensor that does not depend on the model's weights.

    Nothing is computed unless an op needs values, as `if mask.all()` does. It then runs on the CPU.
    """

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        operands = [tensor for tensor in tensors_in((args, kwargs)) if tensor.is_meta]
        known = all(hasattr(x, _VALUES) and not private.was_modified(x) for x in operands)
        if not (known and private.is_repeatable(op)):
            return op(*args, **kwargs)
        # Each meta tensor is replaced by the function that computes its values. Holding the tensor
        # would count as memory in use.
        arguments = private.tree_map(lambda x: getattr(x, _VALUES, x), (args, kwargs))
        compute = cache(partial(_on_cpu, op, arguments))
        try:
            result = op(*args, **kwargs)
        except RuntimeError:
            return compute()
        for index, tensor in enumerate(tensors_in(result)):
            if tensor.is_meta:
                setattr(tensor, _VALUES, lambda index=index: tensors_in(compute())[index])
        return result


def _on_cpu(op: Callable[..., Any], arguments: Any) -> Any:
    args, kwargs = private.tree_map(lambda x: x() if callable(x) else x, arguments)
    return op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
