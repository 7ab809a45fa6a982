"""Imitates CUDA's autocast on the meta device, where `torch.autocast` does nothing."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from abnkit.precision.autocast_lists import cuda_rules
from abnkit.precision.trees import map_tensors

# A function mode does not see inside these, so each follows the rule of the op that it calls.
_CALLS = {
    "__matmul__": "matmul",
    "__pow__": "pow",
    "cross_entropy": "nll_loss",
    "interpolate": "upsample_bilinear2d",
    "multi_head_attention_forward": "linear",
    "normalize": "norm",
}


class MetaAutocast(TorchFunctionMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        dtypes = {"16 bits": dtype, "float32": torch.float32, "float32 result": torch.float32}
        rules = {name.partition(".")[0]: rule for name, rule in cuda_rules().items()}
        self._dtypes = {name: dtypes.get(rule) for name, rule in rules.items()}
        self._dtypes |= {name: self._dtypes.get(op) for name, op in _CALLS.items()}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def cast(value: Tensor) -> Tensor:
            eligible = value.is_meta and value.is_floating_point()
            return value.to(dtype) if eligible and value.dtype != torch.float64 else value

        dtype = self._dtypes.get(getattr(func, "__name__", ""))
        if dtype is not None:
            args, kwargs = map_tensors((args, kwargs), cast)
        return func(*args, **(kwargs or {}))
