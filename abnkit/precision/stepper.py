"""Runs backward and the optimizer's step, with loss scaling and master weights."""

import math
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from abnkit.precision.masters import MasterWeights
from abnkit.precision.shards import Shards
from abnkit.precision.stand_ins import overridden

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
        self,
        optimizer: torch.optim.Optimizer,
        *,
        loss_scale: float | None,
        master_weights: bool,
        cudnn: bool,
    ) -> None:
        if loss_scale is not None and not 0 < loss_scale < math.inf:
            raise ValueError(f"loss_scale must be positive and finite, got {loss_scale!r}")
        self.optimizer = optimizer
        self.skipped_steps = 0
        self._cudnn = cudnn
        self._device_type = self._parameters()[0].device.type
        self._masters = MasterWeights(optimizer, enabled=master_weights)
        self._shards = Shards(self._masters.owners(self._parameters()))
        self._scaler = torch.amp.GradScaler(
            self._device_type,
            init_scale=float(loss_scale or 1),
            enabled=loss_scale is not None and self._device_type != "meta",
        )

    @property
    def loss_scale(self) -> float:
        """The loss is now multiplied by this number, which is 1 if the policy does not scale."""
        return self._scaler.get_scale()

    def backward(self, loss: Tensor, *, retain_graph: bool = False) -> None:
        """Scales the loss and runs backward. Repeat it before `step` to accumulate gradients."""
        casting = torch.amp.is_autocast_available(self._device_type)
        no_autocast = torch.autocast(self._device_type, enabled=False) if casting else nullcontext()
        with no_autocast, vendor_kernels(self._cudnn):
            # A 16-bit loss could not hold its product with the scale.
            wide = loss.to(torch.promote_types(loss.dtype, torch.float32))
            self._scaler.scale(wide).backward(retain_graph=retain_graph)

    def step(self, *, max_norm: float | None = None) -> bool:
        """Updates the weights and clears the gradients.

        It returns False if it skipped the update, because the scaled gradients had overflowed.
        `max_norm` clips the norm of the unscaled gradients.
        """
        self._masters.take_gradients()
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
            self._masters.give_weights()
        else:
            self.skipped_steps += 1
            if self.loss_scale < _SMALLEST_SCALE:
                self._scaler.update(_SMALLEST_SCALE)
        self.zero_grad()
        return stepped

    def zero_grad(self) -> None:
        """Clears the gradients. Under O2 the optimizer's own method clears only the masters'."""
        self.optimizer.zero_grad()
        self._masters.clear_gradients()

    def state_dict(self) -> dict[str, Any]:
        """Returns what an exact resume needs, besides the model's and the optimizer's states."""
        return {
            "format_version": _STATE_VERSION,
            "scaler": self._scaler.state_dict(),
            "masters": self._masters.values(),
            "skipped_steps": self.skipped_steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state.get("format_version") != _STATE_VERSION:
            raise ValueError(f"this is not a Stepper's state of version {_STATE_VERSION}")
        if bool(state["scaler"]) != self._scaler.is_enabled():
            raise ValueError("this state was saved under a policy with other loss scaling")
        self._masters.load(state["masters"])
        self._scaler.load_state_dict(state["scaler"])
        self.skipped_steps = state["skipped_steps"]

    def _clip(self, max_norm: float) -> None:
        parameters = self._parameters()
        if not self._shards:
            torch.nn.utils.clip_grad_norm_(parameters, max_norm)
            return
        norm = self._shards.total_norm(parameters, self._masters.owners(parameters))
        for parameter in parameters:  # One call cannot take both sharded and whole tensors.
            torch.nn.utils.clip_grads_with_norm_(parameter, max_norm, norm)

    def _parameters(self) -> list[Tensor]:
        return [p for group in self.optimizer.param_groups for p in group["params"]]
