"""Holds this package's uses of PyTorch's private interface. Each has a test that pins it."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import nn

from abnkit._torch_private import Function


def pass_higher_order_ops(key_name: str) -> None:
    """Makes higher-order ops such as `torch.cond` fall through a dispatch key.

    They fail on any key that has not been registered with them.
    """
    key = torch._C._dispatch_key_parse(key_name)
    torch._ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(key)
    for op in torch._ops._higher_order_ops.values():
        op.fallthrough(key)


def is_sharded(model: nn.Module | None) -> bool:
    """Whether FSDP may free any of the model's parameters.

    With no model, it looks at every module that `fully_shard` has been applied to.
    """
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    from torch.distributed._composable_state import _module_state_mapping

    modules = list(_module_state_mapping) if model is None else model.modules()
    return any("_is_fsdp_managed_module" in vars(module) for module in modules)


def compiler_is_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def runs_while_tracing(function: Function) -> Function:
    """Does what `torch.compiler.assume_constant_result` does, without importing the compiler."""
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
