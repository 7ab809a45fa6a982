"""Tells which modules are norms, and runs one call of a converted BatchNorm."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit._torch_private import BatchNorm, backward_id, has_own_dispatch
from abnkit.functional.call import LayerCall, checked_options
from abnkit.functional.checks import FLOAT_DTYPES
from abnkit.functional.kept_channels import Capacities
from abnkit.nn import ABN
from abnkit.nn.group_layers import SampleNormAct
from abnkit.nn.proxy import NormProxy
from abnkit.nn.statistics import keep_wide, run_call
from abnkit.ops import Running
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.ops.layout import is_dense
from abnkit.remat import engine
from abnkit.rewrite._private import suggested_format
from abnkit.sync.groups import GroupChoice
from abnkit.sync.pairing import Identity

# These normalise each sample on its own.
SAMPLE_NORMS = (
    *(nn.GroupNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d),
    *(nn.LazyInstanceNorm1d, nn.LazyInstanceNorm2d, nn.LazyInstanceNorm3d),
)

# What `convert` adds to a BatchNorm's attributes. See abnkit/nn/statistics.py.
NORM_STATE = (
    *("_skipped", "skipped_batches", "_uncounted"),
    *("_capacities", "_identity", "_group_choice"),
)


def is_batch_norm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return "BatchNorm" in str(module.original_name)
    return isinstance(module, BatchNorm) and not isinstance(module, NormProxy)


def is_sample_norm(module: nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule):
        return str(module.original_name) in {kind.__name__ for kind in SAMPLE_NORMS}
    return isinstance(module, SAMPLE_NORMS)


def is_layer(module: nn.Module) -> bool:
    """Whether it is one of abnkit's own layers."""
    return isinstance(module, ABN | SampleNormAct)


def is_norm(module: nn.Module) -> bool:
    return is_batch_norm(module) or is_sample_norm(module) or is_layer(module)


def synchronises(norm: nn.Module) -> bool:
    """Whether it shares its statistics with other ranks in training."""
    return vars(norm).get("_identity") is not None


def add_norm_state(norm: nn.Module, sync: bool) -> None:
    state = vars(norm)
    sync = sync or isinstance(norm, nn.SyncBatchNorm)
    identity = (state.get("_identity") or Identity()) if sync else None
    state.update(_identity=identity, _capacities=Capacities())
    state.update({"_skipped": None, "_uncounted": False, "_group_choice": GroupChoice()} | state)
    keep_wide(norm, lambda: None)


def run_batch_norm(
    norm: Any,
    site: Any,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running: Running,
    training: bool,
    momentum: float | None,
    eps: float,
) -> Tensor:
    """Does what `F.batch_norm` does, on abnkit's kernels, and counts the batch."""
    syncs = training and norm.training and norm._identity is not None
    compiling = torch.compiler.is_compiling()
    if not compiling and eps <= 0:
        _let_stock_refuse(eps, training)
    # Stock counts an empty batch, and any batch if its statistics have been set to None.
    is_left_out = running.mean is None or (not (syncs or compiling) and x.numel() == 0)
    if is_left_out and running.batches is not None and norm.training:
        running.batches.add_(1)
    options = checked_options(norm, training, momentum, eps, "identity", None, None)
    x = _in_stocks_layout(x, compiling)
    call = LayerCall(x, None, weight, bias, running, options, False, False, site)
    return run_call(norm, call, (_group_of(norm), norm._identity) if syncs else None)


def run_if_usual(norm: Any, site: Any, x: Any) -> Tensor | None:
    """Hands the engine the commonest call of a stock BatchNorm, with the least work on the host.

    That is a batch of images, in a local norm that tracks statistics and has run before. For any
    other call this returns None, and `run_batch_norm` decides.
    """
    state = vars(norm)
    training, momentum, eps, buffers = state["training"], norm.momentum, norm.eps, state["_buffers"]
    is_usual = type(x) is Tensor and x.dim() in (4, 5) and 1 not in x.shape and eps > 0
    is_local = state["_identity"] is None and "_is_replica" not in state and backward_id() == -1
    is_counting = norm.track_running_stats and not state["_uncounted"]
    if not (
        is_usual and is_local and is_counting and type(momentum) is float and 0 < momentum <= 1
    ):
        return None
    mean, var = buffers.get("running_mean"), buffers.get("running_var")
    if mean is None or state["_skipped"] is None:
        return None
    norm._check_input_dim(x)
    out: Tensor | None = engine.library.batch_norm(
        *(site, x, None, norm.weight, norm.bias, mean, var, buffers.get("num_batches_tracked")),
        *(state["_skipped"], training, momentum, eps, None, None, None),
    )
    return out


def needs_stock(norm: Any, x: Any) -> bool:
    """Whether `x` belongs to a tracer or is a wrapper subclass, which may know only stock ops."""
    if not isinstance(x, Tensor):
        return True
    is_ordinary = x.dtype in FLOAT_DTYPES and x.layout == torch.strided
    if is_ordinary and not plain_ops_needed() and (type(x) is Tensor or not has_own_dispatch(x)):
        return False
    # Stock would not synchronise, and takes no float32 statistics beside 16-bit weights.
    tensors = norm.weight, getattr(norm, "running_mean", None)
    dtypes = {tensor.dtype for tensor in tensors if tensor is not None}
    return len(dtypes) < 2 and not (norm.training and norm._identity is not None)


def _group_of(norm: Any) -> GroupChoice:
    """Returns the norm's group. A SyncBatchNorm's `process_group` may be set at any time."""
    group = vars(norm).get("process_group", norm._group_choice.group)
    if group is not norm._group_choice.group:
        norm._group_choice = GroupChoice(group)
    return norm._group_choice  # type: ignore[no-any-return]


def _let_stock_refuse(eps: float, training: bool) -> None:
    """Has PyTorch check `eps`, since the values that it accepts depend on its version."""
    ones = torch.ones(2, 1, device="cpu")
    F.batch_norm(
        ones, torch.zeros_like(ones[0]), torch.ones_like(ones[0]), None, None, training, 0.1, eps
    )


def _in_stocks_layout(x: Tensor, compiling: bool) -> Tensor:
    """Gives `x` the strides that stock's output would have, on which a later view may rely."""
    if x.dim() not in (4, 5):
        return x.contiguous()
    if compiling:
        return x
    if not is_dense(x):
        x = x.contiguous(memory_format=suggested_format(x))
    if 1 not in x.shape or not x.is_cpu:
        return x
    # A dimension of one may have any stride, from which the next op would guess another layout.
    if x.is_contiguous():
        usual = x.view(-1).view(x.shape)
    else:
        last = x.movedim(1, -1)
        usual = last.view(-1).view(last.shape).movedim(-1, 1)
    return x if usual.stride() == x.stride() else usual
