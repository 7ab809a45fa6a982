"""Makes a norm with a forward of its own synchronise, or say that it cannot."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit._torch_private import is_parameter
from abnkit.functional.naming import describe
from abnkit.remat.guards import Guard
from abnkit.rewrite.fusion.norms import GuardedNorm, functional_site

_REDUCTIONS = {"mean", "var", "std", "var_mean", "std_mean", "sum", "nanmean", "nansum", "norm"}
_REDUCTIONS |= {"linalg_vector_norm", "amax", "amin", "median"}
_REDUCTIONS |= {"instance_norm", "group_norm", "layer_norm"}
_MOVES = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t"}
_OTHER_NORMS = {"batch_norm_stats", "native_batch_norm", "cudnn_batch_norm", "batch_norm"}


class SyncGuard(Guard):
    """Sees what the evaluator has not made a `Site` of, however the forward spells it."""

    def __init__(self, norm: nn.Module, x: object) -> None:
        self._norm, self._input = norm, x
        self._batch_is_first = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        norm, kwargs, name = self._norm, kwargs or {}, getattr(func, "__name__", "")
        if func is torch.batch_norm and len(args) == 9:
            func, args = F.batch_norm, (args[0], *args[3:5], *args[1:3], *args[5:8])
        if func is F.batch_norm:
            site = functional_site(norm, *args, **kwargs)
            if not site.training:
                return func(*args, **kwargs)
            if isinstance(norm, GuardedNorm) and site.is_plain():
                return site.run("code that is not followed calls batch_norm")
        if name in _OTHER_NORMS or self._spans_the_batch(name, args, kwargs):
            raise RuntimeError(
                f"{describe(norm)} cannot synchronise: its forward takes statistics of the batch "
                f"with {name}(), which would stay local. Have it call super().forward on its "
                "input, or convert with sync=False"
            )
        result = func(*args, **kwargs)
        if name in _MOVES and args and not is_parameter(args[0]) and args[0].dim() > 1:
            self._batch_is_first &= result.stride(0) == args[0].stride(0)
        return result

    def _spans_the_batch(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
        if name == "einsum" and isinstance(args[0], str):
            given, arrow, result = args[0].replace(" ", "").partition("->")
            return not arrow or given[0] not in result
        x = args[0] if args else kwargs.get("input")
        if name not in _REDUCTIONS or not isinstance(x, Tensor) or is_parameter(x) or x.dim() < 2:
            return False
        dims = kwargs.get("dim", kwargs.get("axis", args[1] if len(args) > 1 else None))
        dims = [1] if name.endswith("_norm") and "vector" not in name else dims
        dims = [dims] if type(dims) is int else dims
        if not isinstance(dims, list | tuple):  # one number for all, which may only be logged
            return x is self._input
        is_batch = self._batch_is_first and len(x) == len(
            self._input if isinstance(self._input, Tensor) else x
        )
        return not is_batch or any(dim % x.dim() == 0 for dim in dims)
