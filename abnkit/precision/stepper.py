"""Runs backward and the optimizer's step, with loss scaling and master weights."""

import gc
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from abnkit._torch_private import version
from abnkit.precision._private import flattened_parameters
from abnkit.precision.casting import HALVES, recast
from abnkit.precision.stand_ins import overridden, without_autocast
from abnkit.precision.trace.scans import local_values

# Without a floor, a run of non-finite batches halves the scale to 0, which it never leaves.
_SMALLEST_SCALE = 2.0**-14
_STATE_VERSION = 1


def vendor_kernels(allowed: bool) -> AbstractContextManager[None]:
    """Turns cuDNN and oneDNN off unless `allowed`. Their `flags` would reset other settings."""
    libraries = [] if allowed else [torch.backends.cudnn, torch.backends.mkldnn]
    return overridden(libraries, "enabled", False)


class Stepper:
    """Steps an optimizer under a policy. Give a scheduler the optimizer itself, as usual."""

    def __init__(
        self, optimizer: Optimizer, *, loss_scale: float | None, master_weights: bool, cudnn: bool
    ) -> None:
        if loss_scale is not None and not 0 < loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive and finite, got {loss_scale!r}")
        self.optimizer = optimizer
        self.skipped_steps = 0
        self._cudnn, self._has_masters = cudnn, master_weights
        self._device_type = self._parameters()[0].device.type
        # The list is stored on the optimizer, whose master weights have no other link to the
        # model's parameters.
        self._pairs: list[_Pair] = vars(optimizer).setdefault("_abnkit_masters", [])
        self._update_masters()
        self._shards = Shards(self._model_parameters())
        self._scaler = torch.amp.GradScaler(
            self._device_type,
            init_scale=float(loss_scale or 1),
            enabled=loss_scale is not None and self._device_type != "meta",
        )

    @property
    def loss_scale(self) -> float:
        """Backward multiplies the loss by this number, which is 1 if the policy does not scale."""
        return self._scaler.get_scale()

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        """Scales the loss and runs backward. Repeat it before `step` to accumulate gradients."""
        with without_autocast(self._device_type), vendor_kernels(self._cudnn):
            # A 16-bit loss could not hold its product with the scale.
            wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
            self._scaler.scale(wide).backward(retain_graph=retain_graph)

    def step(self, *, max_norm: float | None = None) -> bool:
        """Updates the weights and clears the gradients.

        It returns False if it skipped the update, because the scaled gradients had overflowed.
        `max_norm` clips the norm of the unscaled gradients.
        """
        self._update_masters()
        for pair in self._pairs:
            grad, pair.parameter.grad = pair.parameter.grad, None
            pair.master.grad = None if grad is None else grad.detach().float()
        scale = self.loss_scale
        if self._shards and self._scaler.is_enabled():
            with self._shards.sharing_overflows(self.optimizer):
                self._scaler.unscale_(self.optimizer)
        elif max_norm is not None:
            self._scaler.unscale_(self.optimizer)
        if max_norm is not None:
            self._clip(max_norm)
        self._scaler.step(self.optimizer)
        self._scaler.update()
        stepped = self.loss_scale >= scale
        if stepped:
            self._copy_masters_to_model()
        else:
            self.skipped_steps += 1
            if self.loss_scale < _SMALLEST_SCALE:
                self._scaler.update(_SMALLEST_SCALE)
        self.zero_grad()
        return stepped

    def zero_grad(self) -> None:
        """Clears the gradients. Under O2 the optimizer's own method clears only the masters'."""
        self.optimizer.zero_grad()
        for pair in self._pairs:
            pair.parameter.grad = None

    def state_dict(self) -> dict[str, Any]:
        """Returns what an exact resume needs, besides the model's and the optimizer's states."""
        self._update_masters()
        return {
            "format_version": _STATE_VERSION,
            "scaler": self._scaler.state_dict(),
            "masters": [pair.master.detach() for pair in self._pairs],
            "skipped_steps": self.skipped_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != _STATE_VERSION:
            raise ValueError(f"this is not a Stepper's state of version {_STATE_VERSION}")
        if bool(state["scaler"]) != self._scaler.is_enabled():
            raise ValueError("this state was saved under a policy with other loss scaling")
        if [x.shape for x in state["masters"]] != [pair.master.shape for pair in self._pairs]:
            raise ValueError("this state's master weights belong to another model or policy")
        for pair, values in zip(self._pairs, state["masters"], strict=True):
            pair.master.detach().copy_(values)
        self._copy_masters_to_model()
        self._scaler.load_state_dict(state["scaler"])
        self.skipped_steps = state["skipped_steps"]

    def _clip(self, max_norm: float) -> None:
        parameters = self._parameters()
        if not self._shards:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
            return
        norm = self._shards.total_norm(parameters, self._model_parameters())
        for parameter in parameters:  # One call cannot take both sharded and whole tensors.
            torch.nn.utils.clip_grads_with_norm_(parameter, max_norm, norm)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def _model_parameters(self) -> list[Tensor]:
        owners = {pair.master: pair.parameter for pair in self._pairs}
        return [owners.get(parameter, parameter) for parameter in self._parameters()]

    @torch.no_grad()
    def _update_masters(self) -> None:
        """Gives new parameters a master, and follows weights that were loaded or clamped.

        A master starts from the rounded weight, so that all ranks agree after DDP's broadcast.
        """
        for group in self.optimizer.param_groups if self._has_masters else ():
            for index, parameter in enumerate(group["params"]):
                if parameter.dtype in HALVES:
                    master = group["params"][index] = nn.Parameter(parameter.float())
                    self._pairs.append(_Pair(parameter, master, version(parameter)))
                    if state := self.optimizer.state.pop(parameter, None):
                        self.optimizer.state[master] = recast(state, HALVES, torch.float32)
        for pair in self._pairs:
            if version(pair.parameter) != pair.version:
                same = pair.master.to(pair.parameter.dtype) == pair.parameter
                pair.master.copy_(torch.where(same, pair.master, pair.parameter))
                pair.version = version(pair.parameter)

    @torch.no_grad()
    def _copy_masters_to_model(self) -> None:
        for pair in self._pairs:
            pair.parameter.copy_(pair.master)
            pair.version = version(pair.parameter)


@dataclass
class _Pair:
    parameter: Tensor
    master: Tensor  # The optimizer updates this float32 copy in place of the parameter.
    version: int  # The parameter had this version when it last agreed with its master.


class Shards:
    """Describes how FSDP1 or FSDP2 has sharded the parameters. It is falsy if none is sharded."""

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
    def sharing_overflows(self, optimizer: Optimizer) -> Iterator[None]:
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
