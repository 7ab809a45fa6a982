"""Defines ABNSync and InPlaceABNSync, which share their statistics between ranks or replicas."""

import torch

from abnkit.nn.layers import ABN, InPlaceABN
from abnkit.sync.groups import Group, GroupChoice


class ABNSync(ABN):
    """An `ABN` that trains on the statistics of the batch joined over all ranks or replicas.

    Each rank must run the same sync layers in the same order, on a batch of any size, even 0.
    Parameter gradients stay each rank's own, for DistributedDataParallel to average. In eval, and
    with no process group or `abnkit.DataParallel`, it is an `ABN`.

    Args:
        group: the ranks to join. None is the default group at the time of each call.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = None,
        group: Group = None,
        *,
        scale: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats),
            *(activation, activation_param),
            scale=scale,
            device=device,
            dtype=dtype,
            bias=bias,
        )
        self._synchronise(group)

    @property
    def group(self) -> Group:
        return self._group_choice.group

    @group.setter
    def group(self, group: Group) -> None:
        self._group_choice = GroupChoice(group)


class InPlaceABNSync(ABNSync, InPlaceABN):
    """An `InPlaceABN` that shares its statistics as `ABNSync` does."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        activation: str = "leaky_relu",
        activation_param: float | None = None,
        group: Group = None,
        *,
        scale: str | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        bias: bool = True,
        inplace: bool = False,
    ) -> None:
        super().__init__(
            *(num_features, eps, momentum, affine, track_running_stats),
            *(activation, activation_param, group),
            scale=scale,
            device=device,
            dtype=dtype,
            bias=bias,
        )
        self.inplace = inplace
