"""Runs the `F.batch_norm` in a norm's own forward on abnkit's kernels, however it is spelled."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from abnkit._torch_private import BatchNorm, in_backward, is_parameter
from abnkit.functional.naming import describe
from abnkit.nn.statistics import statistics_of
from abnkit.ops import Running
from abnkit.rewrite.converted_norms import needs_stock, run_batch_norm, synchronises

_REDUCTIONS = {"mean", "var", "std", "var_mean", "std_mean", "sum", "nanmean", "nansum", "norm"}
_REDUCTIONS |= {"linalg_vector_norm", "amax", "amin", "median"}
_REDUCTIONS |= {"instance_norm", "group_norm", "layer_norm"}
_MOVES = {"transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "t"}
_OTHER_NORMS = {"batch_norm_stats", "native_batch_norm", "cudnn_batch_norm", "batch_norm"}


class OwnForward(TorchFunctionMode):
    """Runs the `F.batch_norm` in a subclass's own forward on abnkit's kernels.

    If the norm synchronises, this also refuses any batch statistics that would stay local.
    """

    def __init__(self, norm: Any, site: Any, x: object) -> None:
        self._norm, self._site, self._input = norm, site, x
        self._syncs = norm.training and synchronises(norm)
        self._batch_is_first = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        norm, kwargs, name = self._norm, kwargs or {}, getattr(func, "__name__", "")
        if func is torch.batch_norm and len(args) == 9:
            func, args = F.batch_norm, (args[0], *args[3:5], *args[1:3], *args[5:8])
        if func is F.batch_norm:
            out = run_if_own(norm, self._site, *args, **kwargs)
            if out is not None:
                return out
            if not (args[5] if len(args) > 5 else kwargs.get("training")):
                return func(*args, **kwargs)
        is_count = name == "add_" and args[0] is statistics_of(norm).batches
        if is_count and in_backward() and not norm._uncounted:
            return args[0]  # a checkpoint is recomputing a batch that has been counted
        if not self._syncs:
            return func(*args, **kwargs)
        if name == "batch_norm_stats" and isinstance(norm, nn.SyncBatchNorm):
            self._syncs = False  # stock's forward is running, and synchronises by itself
        elif name in _OTHER_NORMS or (self._spans_the_batch(name, args, kwargs) and _is_users()):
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
        # A reduction over all dimensions may be just for logging, unless it is of the input.
        if not isinstance(dims, list | tuple):
            return x is self._input
        is_batch = self._batch_is_first and len(x) == len(
            self._input if isinstance(self._input, Tensor) else x
        )
        return not is_batch or any(dim % x.dim() == 0 for dim in dims)


def _is_users() -> bool:
    """Whether the op comes from the norm's own code, and not from abnkit's."""
    return not sys._getframe(2).f_globals.get("__name__", "").startswith("abnkit.")


def run_if_own(
    norm: Any,
    site: Any,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor | None:
    """Takes `F.batch_norm`'s arguments, and runs it if they are for the norm's own channels.

    A slimmable norm, which passes only its first channels, counts. A ghost norm, which reshapes the
    batch into more channels, does not, and then the result is None.
    """
    if not isinstance(norm, BatchNorm) or needs_stock(norm, input) or input.dim() < 2:
        return None
    if (running_mean is None) != (running_var is None) or input.size(1) > norm.num_features:
        return None
    if running_mean is None and not (training and input.size(1) == norm.num_features):
        return None
    running = Running(running_mean, running_var)
    return run_batch_norm(norm, site, input, weight, bias, running, training, momentum, eps)
