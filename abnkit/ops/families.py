"""Ops that share the backends' libraries, but are declared and checked apart from BatchNorm's."""

import threading
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch

from abnkit.ops import backends

Ops = TypeVar("Ops")


class OpFamily(Generic[Ops]):
    """`make` takes one callable for each of `schemas`, in their order.

    `disagreement(kernels, device)` is the check that a GPU's kernels pass at their first use.
    """

    def __init__(
        self,
        name: str,
        schemas: Mapping[str, str],
        tags: tuple[torch.Tag, ...],
        make: Callable[..., Ops],
        reference: Ops,
        disagreement: Callable[[Any, torch.device], str | None],
    ) -> None:
        self._name, self._schemas, self._tags, self._make = name, schemas, tags, make
        self._reference, self._disagreement = reference, disagreement
        self._libraries: dict[str, torch.library.Library] = {}  # keeps the declarations alive
        self._declaring = threading.Lock()  # replicas may reach their GPUs at the same moment
        self.chosen: dict[tuple[torch.device, str], Ops] = {}

    def on(self, device: torch.device) -> Ops:
        name = backends.backend_for(device).name
        if (device, name) not in self.chosen:
            kernels = self._reference if name == "reference" else self.native(f"abnkit_{name}")
            self.chosen[device, name] = (
                self.checked_on(device, kernels) if name == "cuda" else kernels
            )
        return self.chosen[device, name]

    def library(self, namespace: str) -> torch.library.Library:
        with self._declaring:
            if namespace not in self._libraries:
                library = self._libraries[namespace] = torch.library.Library(namespace, "FRAGMENT")
                for name, schema in self._schemas.items():
                    library.define(name + schema, tags=self._tags)
        return self._libraries[namespace]

    def native(self, namespace: str) -> Ops:
        self.library(namespace)
        ops = getattr(torch.ops, namespace)
        return self._make(*(getattr(ops, name).default for name in self._schemas))

    def checked_on(self, device: torch.device, kernels: Ops) -> Ops:
        """`kernels` if they agree with the reference on `device`, and else the reference."""
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"abnkit has to check its {self._name} kernels on {device} before a graph is "
                "captured there. Run a warm-up step first"
            )
        # On a thread of its own, clear of the caller's autocast, dispatch modes and profiler.
        with ThreadPoolExecutor(1) as executor:
            difference = executor.submit(self._disagreement, kernels, device).result()
        if difference is None:
            return kernels
        backends.fall_back(
            f"its {self._name} kernels failed their self-check on {device}: {difference}"
        )
        return self._reference
