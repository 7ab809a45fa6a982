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
from abnkit.precision.trace.scans import local_values


class Shards:
    """Knows how either version of FSDP has sharded the parameters. It is false if none is."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._device = parameters[0].device
        meshes = dict.fromkeys(p.device_mesh for p in parameters if hasattr(p, "device_mesh"))
        self._groups = [group for mesh in meshes for group in mesh.get_all_groups()]
        self._flat: dict[Tensor, Any] = {}  # This maps FSDP1's shards to their process groups.
        for unit in _fsdp_units():
            for flat in unit.params if unit.sharding_strategy.name != "NO_SHARD" else ():
                self._flat |= dict.fromkeys([flat, *flattened_parameters(flat)], unit.process_group)
        self._flat_groups = [*dict.fromkeys(self._flat[p] for p in parameters if p in self._flat)]

    def __bool__(self) -> bool:
        return bool(self._groups or self._flat_groups)

    @contextmanager
    def sharing_overflows(self, optimizer: torch.optim.Optimizer) -> Iterator[None]:
        """Gives the optimizer one more gradient, which is finite only if all ranks' are."""
        grads = [p.grad for group in optimizer.param_groups for p in group["params"]]
        local = [local_values(grad) for grad in grads if grad is not None]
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
                wide = torch.promote_types(parameter.grad.dtype, torch.float32)
                norm = torch.linalg.vector_norm(parameter.grad, dtype=wide)
                whole = norm.full_tensor() if hasattr(norm, "full_tensor") else norm
                group = self._flat.get(owner)
                squares[group] = squares[group] + whole.square().float()
        for group in self._flat_groups:
            dist.all_reduce(squares[group], group=group)
        return torch.stack(list(squares.values())).sum().sqrt()


def _fsdp_units() -> list[Any]:
    """Finds the FSDP wrappers among all live objects, since a parameter does not know its own."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not dist.is_initialized():
        return []
    return [o for o in gc.get_objects() if issubclass(type(o), fsdp.FullyShardedDataParallel)]
