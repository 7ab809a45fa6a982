"""Defines the precision policies O0 to O3, on top of `torch.amp`."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import ClassVar, TypeVar

import torch
from torch import nn

from abnkit.precision.casting import HALVES, cast_model
from abnkit.precision.stand_ins import without_autocast
from abnkit.precision.stepper import Stepper, vendor_kernels
from abnkit.precision.wrappers import check_is_module

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Policy:
    """Says which parts of training are in 16 bits.

        model = policy.prepare(model)          # then DistributedDataParallel, if any
        stepper = policy.stepper(optimizer)
        for x, y in batches:
            with policy.context(x.device):
                loss = criterion(model(x), y)
            stepper.backward(loss)
            stepper.step()                     # also clears the gradients

    Args:
        level: "O0" is float32. "O1" is autocast. "O2" is a 16-bit model with float32 norms and
            float32 copies of the weights for the optimizer. "O3" is all 16-bit, and "O3-norms"
            is that with float32 norms. In float16, O1 and O2 scale the loss against underflow.
        dtype: torch.float16 or torch.bfloat16. O0 ignores it.
        cudnn: False turns cuDNN off, and on a CPU oneDNN.
    """

    LEVELS: ClassVar[tuple[str, ...]] = ("O0", "O1", "O2", "O3", "O3-norms")

    level: str = "O1"
    dtype: torch.dtype = torch.float16
    cudnn: bool = True

    def __post_init__(self) -> None:
        if self.level not in self.LEVELS:
            raise ValueError(
                f"Policy: level must be one of {', '.join(self.LEVELS)} (with the letter O), "
                f"got {self.level!r}"
            )
        if self.dtype not in HALVES and (self.level, self.dtype) != ("O0", torch.float32):
            raise ValueError(
                f"Policy: {self.level} takes torch.float16 or torch.bfloat16, got {self.dtype!r}"
            )
        if not isinstance(self.cudnn, bool):
            raise TypeError(f"Policy: cudnn must be True or False, got {self.cudnn!r}")

    def __str__(self) -> str:
        dtype = "float32" if self.level == "O0" else str(self.dtype).removeprefix("torch.")
        return f"{self.level} {dtype}" + ("" if self.cudnn else ", no cuDNN")

    def prepare(self, model: Model) -> Model:
        """Casts the model in place and returns it. A 16-bit one takes and returns float32."""
        check_is_module("Policy.prepare", model)
        dtype = torch.float32 if self.level in ("O0", "O1") else self.dtype
        cast_model(model, dtype, float32_norms=self.level in ("O2", "O3-norms"))
        return model

    @contextmanager
    def context(self, device: torch.device | str) -> Iterator[None]:
        """Applies the policy to the forward pass and the loss, in training and in inference."""
        kind, casts = torch.device(device).type, self.level == "O1"
        if casts and not torch.amp.is_autocast_available(kind):
            raise ValueError(f"Policy: O1 needs autocast, which the {kind} device lacks")
        autocast = torch.autocast(kind, self.dtype) if casts else without_autocast(kind)
        with autocast, vendor_kernels(self.cudnn):
            yield

    def stepper(self, optimizer: torch.optim.Optimizer, *, loss_scale: float = 2.0**16) -> Stepper:
        """Returns what runs backward and `optimizer`. The scaling starts from `loss_scale`."""
        is_scaled = self.level in ("O1", "O2") and self.dtype == torch.float16
        scale, has_masters = loss_scale if is_scaled else None, self.level == "O2"
        return Stepper(optimizer, loss_scale=scale, master_weights=has_masters, cudnn=self.cudnn)
