"""Changes how ops round, so that a step in any format can be compared on any device."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from abnkit.precision import _private as private
from abnkit.precision.casting import HALVES, cast_floats
from abnkit.precision.regions import in_float32_region
from abnkit.precision.stand_ins import overridden
from abnkit.precision.trees import map_tensors, tensors_of

Format = torch.dtype | str  # The only string is "tf32".

# These are the positions of the operands that each op multiplies. A bias is added in float32.
_OPERANDS = {
    **dict.fromkeys(("mm", "bmm", "mv", "dot", "convolution"), (0, 1)),
    **dict.fromkeys(("addmm", "baddbmm", "addbmm", "addmv"), (1, 2)),
    "convolution_backward": (0, 1, 2),
    "mkldnn_rnn_layer": (0, 1, 2),
}


def rounded(tensor: Tensor, format: Format) -> Tensor:
    """Returns float32 values that the format can hold."""
    if tensor.dtype != torch.float32 or not tensor.numel():
        return tensor
    if isinstance(format, str):  # TF32 drops the last 13 bits.
        bits = (tensor.view(torch.int32) + 0x1000) & ~0x1FFF
        return torch.where(tensor.isfinite(), bits.view(torch.float32), tensor)
    # Float8 training scales each tensor into the range. A power of 2 adds no error of its own.
    largest = tensor.nan_to_num(0, 0, 0).abs().amax()
    scale = (torch.finfo(format).max / largest).log2().floor().clamp(max=100).exp2()
    return torch.where(tensor.abs() < math.inf, (tensor * scale).to(format).float() / scale, tensor)


class RoundedProducts(private.DispatchMode):
    """Rounds the operands of matrix products and convolutions, except in `keep_float32` modules."""

    def __init__(self, format: Format) -> None:
        super().__init__()
        self._format = format
        self._kept_nodes: set[int] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(private.schema_of(op), "name", "").removeprefix("aten::")
        places, node = _OPERANDS.get(name, ()), private.current_node()
        if name.startswith("_scaled_dot_product"):
            places = (0, 1, 2, 3) if name.endswith("backward") else (0, 1, 2)
        if places and in_float32_region():
            if torch.is_grad_enabled() and any(x.requires_grad for x in tensors_of(args)):
                self._kept_nodes.add(private.next_node_number() - 1)
        elif places and (node is None or private.node_number(node) not in self._kept_nodes):
            args = [rounded(x, self._format) if i in places else x for i, x in enumerate(args)]
        return op(*args, **(kwargs or {}))


class Float32Draws(private.DispatchMode):
    """Draws random numbers in float32 and rounds them, as a seed gives others in 16 bits."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = private.schema_of(op), kwargs or {}
        if schema is None:
            return op(*args, **kwargs)
        if torch.Tag.nondeterministic_seeded not in op.tags or "out" in kwargs:
            return private.run_op(op, args, kwargs)
        half = kwargs.get("dtype") or next((x.dtype for x in tensors_of(args)), None)
        if half not in HALVES or any(word in schema.name for word in ("attention", "rnn", "rrelu")):
            return private.run_op(op, args, kwargs)
        options = kwargs | ({"dtype": torch.float32} if "dtype" in kwargs else {})
        result = op(*cast_floats(args, torch.float32), **options)
        if schema.is_mutable:
            return args[0].copy_(result)
        return map_tensors(result, lambda x: x.to(half) if x.is_floating_point() else x)


def without_tf32() -> AbstractContextManager[None]:
    """Makes a GPU's float32 products exact, which may otherwise have only float16's digits."""
    cudnn: Any = torch.backends.cudnn
    return overridden([cudnn.conv, cudnn.rnn, torch.backends.cuda.matmul], "fp32_precision", "ieee")
