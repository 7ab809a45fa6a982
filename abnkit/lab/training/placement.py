"""Places a batch on one device, on replicas in this process, or on a process group's ranks."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from abnkit.lab.common.errors import InputError
from abnkit.nn import DataParallel
from abnkit.sync.groups import default_group


@dataclass(frozen=True)
class Placement:
    devices: tuple[torch.device, ...]  # one for each replica in this process
    processes: int = 1
    rank: int = 0

    @classmethod
    def of(cls, device_name: str, ranks: int) -> Self:
        device, group = torch.device(device_name), default_group()
        if group is not None and group.size() > 1:
            if ranks not in (1, group.size()):
                raise InputError(
                    f"ranks is {ranks}, but this is one of {group.size()} processes. Leave it out"
                )
            return cls((device,), group.size(), group.rank())
        if device.type == "cuda" and device.index is None:
            first, gpus = torch.cuda.current_device(), torch.cuda.device_count()
            return cls(tuple(torch.device("cuda", (first + i) % gpus) for i in range(ranks)))
        return cls((device,) * ranks)

    @property
    def device(self) -> torch.device:
        return self.devices[0]

    @property
    def ranks(self) -> int:
        return self.processes * len(self.devices)

    def wrap(self, model: nn.Module) -> nn.Module:
        if self.processes > 1:
            return DistributedDataParallel(model)
        return DataParallel(model, self.devices) if len(self.devices) > 1 else model

    def share(self, batch: Tensor) -> Tensor:
        """Returns this process's rows of the batch. Ranks split it in the same way as replicas."""
        return batch.tensor_split(self.processes)[self.rank]

    def total(self, value: Tensor) -> float:
        if self.processes > 1:
            dist.all_reduce(value)
        return float(value)

    def share_buffers(self, model: nn.Module) -> None:
        """Gives every rank the first one's running statistics, as DataParallel does."""
        if self.processes > 1:
            for buffer in model.buffers():
                dist.broadcast(buffer, src=0)
