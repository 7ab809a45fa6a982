"""Defines a DataParallel whose replicas share the statistics of their sync layers."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from abnkit import _torch_private as private
from abnkit._pickles import pickled_stably
from abnkit.nn import batches
from abnkit.nn.layers import ABN
from abnkit.ops.dispatch import plain_ops_needed
from abnkit.remat.scope import same_recompute
from abnkit.sync.replicas import current_replica, run_replicas

Module = TypeVar("Module", bound=nn.Module)
Device = int | str | torch.device


@pickled_stably
class DataParallel(nn.DataParallel[Module]):
    """An `nn.DataParallel` under which sync layers see the whole batch. It also runs on the CPU.

    Replicas run on threads, and inherit grad mode, inference mode, autocast and `recompute`. As in
    `nn.DataParallel`, only the first replica's changes to buffers last.

    Args:
        device_ids: a device for each replica; they may repeat, as in `["cpu"] * 8`. The module
            must be on the first. The default is every GPU, or with none, the CPU once.
        output_device: where the results are joined. The default is the first device.
        dim: the dimension along which inputs are split and results joined.
    """

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Device] | None = None,
        output_device: Device | None = None,
        dim: int = 0,
    ) -> None:
        nn.Module.__init__(self)  # nn.DataParallel's own ignores its arguments without a GPU
        if device_ids is None:
            device_ids = range(torch.cuda.device_count()) or ["cpu"]
        if isinstance(device_ids, Device) or len(device_ids) == 0:
            raise ValueError(
                "abnkit.DataParallel: device_ids must list a device for each replica, such as "
                f"[0, 1] or ['cpu'] * 8, got {device_ids!r}"
            )
        self.module = module
        self.dim = dim
        self._devices = [_device(device) for device in device_ids]
        self._output = self._devices[0] if output_device is None else _device(output_device)
        self.device_ids = [_as_id(device) for device in self._devices]
        self.output_device = _as_id(self._output)
        if len(self._devices) == 1:
            module.to(self._devices[0])

    @private.never_compiled
    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        self._check_placement()
        shares = batches.scatter((inputs, kwargs), self._devices, self.dim)
        if len(shares) == 1:
            outputs = [self.module(*shares[0][0], **shares[0][1])]
        else:
            self._check_replicable()
            devices = self._devices[: len(shares)]
            modes = _callers_modes(devices)

            def run(replica: nn.Module, device: torch.device, share: Any) -> Any:
                with modes(device):
                    return replica(*share[0], **share[1])

            work = zip(self._replicas(devices), devices, shares, strict=True)
            outputs = run_replicas([partial(run, *task) for task in work])
        return batches.gather(outputs, self._output, self.dim)

    def _replicas(self, devices: Sequence[torch.device]) -> Iterator[nn.Module]:
        # If a checkpoint is recomputing, the buffers have seen this batch already.
        keeps_buffers = None if private.in_backward() else 0
        for number, device in enumerate(devices):
            tensors = {id(weight): weight.to(device) for weight in self.module.parameters()}
            for buffer in self.module.buffers():
                tensors[id(buffer)] = buffer.to(device, copy=number != keeps_buffers)
            replica = private.replica_of(self.module, tensors)
            for layer in replica.modules():
                if isinstance(layer, ABN):
                    layer._attach_proxy()
            yield replica

    def _check_placement(self) -> None:
        state = itertools.chain(self.module.named_parameters(), self.module.named_buffers())
        for name, tensor in state:
            if tensor.device != self._devices[0]:
                raise RuntimeError(
                    f"abnkit.DataParallel: {name} is on {tensor.device}, but the module must be "
                    f"on the first device, {self._devices[0]}. Move it with .to()"
                )

    def _check_replicable(self) -> None:
        if plain_ops_needed() or current_replica() is not None:
            raise RuntimeError(
                "abnkit.DataParallel runs its replicas on threads, so it cannot run under "
                "torch.export, torch.jit.trace, torch.func or another DataParallel. Use its "
                ".module there"
            )
        for name, module in self.module.named_modules(prefix="module"):
            if isinstance(module, torch.jit.ScriptModule) or private.is_compiled(module):
                raise RuntimeError(
                    f"abnkit.DataParallel cannot replicate {name}, which is compiled or scripted. "
                    "Pass the original module, or use DistributedDataParallel"
                )


def _device(given: Device) -> torch.device:
    device = torch.device("cuda", given) if isinstance(given, int) else torch.device(given)
    if device.type == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if device.type != "cuda" or (device.index or 0) >= gpus:
        raise ValueError(
            f"abnkit.DataParallel runs on the CPU and on this machine's {gpus} CUDA devices, "
            f"not on {device}. For replicas on the CPU, pass device_ids=['cpu'] * n"
        )
    if device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _as_id(device: torch.device) -> Any:
    """Returns a GPU's index, as `nn.DataParallel` stores it, or the CPU device."""
    return device if device.type == "cpu" else device.index


def _callers_modes(devices: Sequence[torch.device]) -> Callable[[torch.device], Any]:
    """Returns a context manager that gives another thread the settings that this one has now."""
    grad, inference = torch.is_grad_enabled(), torch.is_inference_mode_enabled()
    cache, recompute = torch.is_autocast_cache_enabled(), same_recompute()
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    autocasts = {kind: torch.get_autocast_dtype(kind) for kind in kinds}
    # Every device's stream matters, since the first replica launches all sync layers' kernels.
    streams = [torch.cuda.current_stream(device) for device in devices if device.type == "cuda"]

    @contextmanager
    def modes(device: torch.device) -> Iterator[None]:
        for stream in streams:
            torch.cuda.set_stream(stream)
        if device.type == "cuda":
            torch.cuda.set_device(device)
        with torch.inference_mode(inference), torch.set_grad_enabled(grad), ExitStack() as stack:
            for kind, dtype in autocasts.items():
                stack.enter_context(torch.autocast(kind, dtype, cache_enabled=cache))
            stack.enter_context(recompute())
            yield

    return modes
