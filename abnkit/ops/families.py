"""Chooses the kernels of group norms and of scatter, which are in the backends' libraries too."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

import torch

from abnkit.ops import backends
from abnkit.ops.schemas import declared_ops
from abnkit.ops.self_check import CheckCase

Ops = TypeVar("Ops")


@dataclass(frozen=True)
class OpFamily(Generic[Ops]):
    """A set of ops whose GPU kernels get a self-check of their own at their first use."""

    name: str
    schemas: Mapping[str, str]
    make: Callable[..., Ops]  # takes one callable for each schema, in their order
    reference: Ops
    cases: Callable[[], Iterable[CheckCase]]
    chosen: dict[tuple[torch.device, str], Ops] = field(default_factory=dict)

    def on(self, device: torch.device) -> Ops:
        name = backends.backend_for(device).name
        if (device, name) not in self.chosen:
            kernels = self.reference if name == "reference" else self.native(f"abnkit_{name}")
            self.chosen[device, name] = (
                self.checked_on(device, kernels) if name == "cuda" else kernels
            )
        return self.chosen[device, name]

    def native(self, namespace: str) -> Ops:
        return self.make(*declared_ops(namespace, self.schemas))

    def checked_on(self, device: torch.device, kernels: Ops) -> Ops:
        """Returns `kernels` if they agree with the reference on `device`, else the reference."""
        passed = backends.passes_self_check(
            self.name, self.cases(), kernels, self.reference, device
        )
        return kernels if passed else self.reference
