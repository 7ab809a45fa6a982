"""Wraps the private parts of PyTorch that this package uses. Each has a test of its own."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.library import _scoped_library as scoped_library
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from abnkit._torch_private import is_compiled

__all__ = ["TorchDispatchMode", "scoped_library", "tree_map"]

fused_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

# FSDP2 allocates and fills its buffers of parameters and gradients in these modules.
FSDP_BUFFER_MODULES = {
    f"torch.distributed.fsdp._fully_shard._fsdp_{name}" for name in ("collectives", "param")
}


@dataclass(frozen=True)
class BudgetedInductor:
    """Serves as a `torch.compile` backend with an `activation_memory_budget` of its own."""

    budget: float

    def __call__(self, graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Any:
        from torch._dynamo import lookup_backend
        from torch._functorch import config

        with config.patch(activation_memory_budget=self.budget):
            return lookup_backend("inductor")(graph, inputs)


def allow_recompiles() -> None:
    """Raises the compiler's limit of 8, since each block, budget and dtype is a recompilation."""
    from torch._dynamo import config

    config.recompile_limit = max(config.recompile_limit, config.accumulated_recompile_limit)


def has_compiled_parts(model: nn.Module) -> bool:
    return any(
        is_compiled(module) or hasattr(module.forward, "_torchdynamo_orig_callable")
        for module in model.modules()
    )


def local_shard(tensor: Tensor) -> Tensor:
    """Returns this rank's part of a DTensor. Unlike `to_local`, it runs no op."""
    return getattr(tensor, "_local_tensor", tensor)


def was_modified(tensor: Tensor) -> bool:
    return tensor._version > 0


def is_repeatable(op: Any) -> bool:
    """Returns whether an op changes no argument and gives the same values each time."""
    is_random = torch.Tag.nondeterministic_seeded in op.tags
    return not (is_random or op._schema.is_mutable or "empty" in op.name())


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], ...]:
    """Returns the dicts that hold a module's parameters, buffers and plain attributes."""
    return module._parameters, module._buffers, vars(module)


def newest_node_number() -> int:
    """Returns the number of this thread's latest autograd node, which exists before its op runs."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def node_number(node: Node) -> int:
    return int(node._sequence_nr())


def running_node() -> Node | None:
    node: Node | None = torch._C._current_autograd_node()
    return node


def call_kernel(op: Any, device: torch.device, args: Any, kwargs: Any) -> Any:
    """Calls an op's kernel directly, so that a dispatch mode sees the ops that it calls."""
    key = getattr(torch._C.DispatchKey, torch._C._dispatch_key_for_device(device.type))
    return op.redispatch(torch._C.DispatchKeySet(key), *args, **kwargs)


def profiler_is_running() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


class AllocatorEvent(NamedTuple):
    time: int
    address: int
    size: int  # negative when freed
    device: torch.device
    ops: tuple[str, ...]  # the ops and named ranges that were running, outermost first


def allocator_events(profile: torch.autograd.profiler.profile) -> list[AllocatorEvent]:
    """Lists each allocation and release in order. The public events have no addresses."""

    def walk(events: Iterable[Any], ops: tuple[str, ...]) -> Iterator[AllocatorEvent]:
        for event in events:
            if hasattr(fields := event.extra_fields, "alloc_size"):
                yield AllocatorEvent(
                    event.start_time_ns, fields.ptr, fields.alloc_size, fields.device, ops
                )
            yield from walk(event.children, (*ops, event.name))

    assert profile.kineto_results is not None
    events = walk(profile.kineto_results.experimental_event_tree(), ())
    return sorted(events, key=lambda event: event.time)
