"""This package's uses of PyTorch's private interface. tests/remat/test_private.py pins each."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import _C, Tensor, UntypedStorage, nn
from torch.utils._python_dispatch import TorchDispatchMode

from abnkit._torch_private import Function

__all__ = ["TorchDispatchMode"]

no_dispatch_modes = _C._DisableTorchDispatch
no_function_modes = _C.DisableTorchFunction
set_grad_enabled = _C._set_grad_enabled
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


@cache
def direct(op: Any) -> Any:
    """The quickest way to call it: a convolution's own binding takes half the host's time."""
    if op is torch.ops.aten.convolution.default:
        return torch.convolution
    return op._op if type(op) is torch._ops.OpOverload else op


def current_stream(device: torch.device) -> int:
    return int(_C._cuda_getCurrentRawStream(device.index))


def is_sharded(model: nn.Module) -> bool:
    """Whether either kind of FSDP may free some of its parameters."""
    return any("_is_fsdp_managed_module" in vars(module) for module in model.modules())


def runs_while_tracing(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, which would import the compiler right now."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@cache
def add_joint_graph_pass(op: Any, rewrite: Callable[[Any], None]) -> None:
    """Has Inductor call `rewrite` on each graph that holds `op`, before it is partitioned."""
    from torch._inductor.fx_passes.joint_graph import patterns
    from torch._inductor.pattern_matcher import CallFunctionVarArgs, register_graph_pattern

    register = register_graph_pattern(CallFunctionVarArgs(op), pass_dict=patterns)  # type: ignore[arg-type, unused-ignore]
    register(lambda match, *_: rewrite(match.graph))


def is_in_backward(node: Any) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def is_in_checkpoint(node: Any) -> bool:
    return "recompute" in node.meta
