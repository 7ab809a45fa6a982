"""Lets ranks agree on overflows and norms when each holds only a shard of the gradients."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from abnkit.precision._private import flattened_parameters


class Shards:
    """Knows the shards of either version of FSDP. It is false if no parameter is sharded."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._device = parameters[0].device
        meshes = dict.fromkeys(p.device_mesh for p in parameters if hasattr(p, "device_mesh"))
        self._groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        self._flat: dict[Tensor, Any] = {}  # ordinary tensors that are shards, and their group
        for unit in _fsdp_units():
            if unit.sharding_strategy.name != "NO_SHARD":
                self._flat |= dict.fromkeys(_parameters_of(unit), unit.process_group)
        self._flat_groups = [*dict.fromkeys(self._flat[p] for p in parameters if p in self._flat)]

    def __bool__(self) -> bool:
        return bool(self._groups or self._flat_groups)

    @contextmanager
    def sharing_overflows(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Adds a gradient for the block's duration, which is finite only if every rank's are."""
        grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
        local = [_local(grad) for grad in grads if grad is not None]
        peak = torch.nn.utils.get_total_norm([g for g in local if g.numel()], torch.inf)
        overflows = (~peak.isfinite()).to(self._device, torch.float32)
        for group in (*self._groups, *self._flat_groups):
            dist.all_reduce(overflows, group=group)
        flag = torch.zeros_like(overflows, requires_grad=True)
        flag.grad = torch.where(overflows > 0, torch.inf, 0.0)
        optimizer.param_groups.append({"params": [flag]})
        try:
            yield
        finally:
            optimizer.param_groups.pop()

    def total_norm(self, parameters: Sequence[Tensor], owners: Sequence[Tensor]) -> Tensor:
        """Returns the gradients' norm over all ranks. `owners` are the model's own parameters."""
        squares: dict[Any, Tensor] = {
            group: torch.zeros((), device=self._device) for group in (None, *self._flat_groups)
        }
        for parameter, owner in zip(parameters, owners, strict=True):
            if parameter.grad is not None:
                norm = torch.linalg.vector_norm(parameter.grad, dtype=_wide(parameter.grad))
                whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
                group = self._flat.get(owner)
                squares[group] = squares[group] + whole.square().float()
        for group in self._flat_groups:
            dist.all_reduce(squares[group], group=group)
        return torch.stack(list(squares.values())).sum().sqrt()


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _local(tensor: Any) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor  # type: ignore[no-any-return]


def _fsdp_units() -> list[Any]:
    """Finds the FSDP wrappers among all live objects, since a parameter does not know its own."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not dist.is_initialized():
        return []
    return [o for o in gc.get_objects() if issubclass(type(o), fsdp.FullyShardedDataParallel)]


def _parameters_of(unit: Any) -> Iterator[Tensor]:
    """Yields a unit's flat parameters, and with `use_orig_params` their views."""
    for flat in unit.params:
        yield from (flat, *flattened_parameters(flat))
