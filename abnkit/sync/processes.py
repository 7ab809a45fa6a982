"""Adds up a layer's per-channel sums over the ranks, once in forward and once in backward."""

from collections.abc import Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from abnkit.sync.dedicated_groups import dedicated_group
from abnkit.sync.errors import ExchangeError
from abnkit.sync.moments import from_sums_, merge, to_sums_
from abnkit.sync.pairing import History, Identity, Label
from abnkit.sync.uneven_inputs import joined_among

# Gloo aborts the process if the ranks' tensors differ in size. So messages are padded to this many
# channels, and ranks that are in different layers get to compare their labels and raise an error.
_PADDED_CHANNELS = 2048

_histories: WeakKeyDictionary["dist.ProcessGroup", History] = WeakKeyDictionary()


class Exchange:
    """Runs the forward and backward all-reduce of one call.

    On gloo, whose results reach the host anyway, it checks that all ranks are in the same layer. On
    other backends it never makes the host wait.
    """

    def __init__(
        self, group: "dist.ProcessGroup", identity: Identity | None, device: torch.device
    ) -> None:
        self._identity = identity
        self._checked = f"{device.type}:gloo" in dist.get_backend_config(group)
        with _explaining("forward"):
            self._group = group = dedicated_group(group, device, joined_among(group))
        if group not in _histories:
            _histories[group] = History()
        self._history = _histories[group]
        self._number = self._history.exchanges + 1

    def forward(self, moments: Tensor, exact: bool, needs_backward: bool) -> tuple[Tensor, bool]:
        """Returns the moments over all ranks, and whether any rank is known to need backward.

        It overwrites `moments`. With `exact`, each rank sends them in a row of its own, because
        sums of squares in float64 are accurate enough for float32 results but not for float64 ones.
        """
        if exact:
            message = moments.new_zeros(self._group.size(), *moments.shape)
            message[self._group.rank()] = moments
        else:
            message = to_sums_(moments)
        identity, first_use = self._identity, self._history.first_use
        label = Label(False, message.numel(), 0)
        if identity is not None:
            first = first_use.get(identity, self._number)
            label = Label(False, message.numel(), first, identity.serial, Identity.made)
        needs_backward = self._add_up(message, label, needs_backward)
        if identity is not None:
            first_use[identity] = label.exchange
        return merge(message) if exact else from_sums_(message), needs_backward

    def backward(self, sums: Tensor) -> Tensor:
        total = sums.clone()
        self._add_up(total, Label(True, sums.numel(), self._number), False)
        return total

    def _add_up(self, values: Tensor, label: Label, flag: bool) -> bool:
        """Sums `values` in place. Returns whether any rank is known to have set `flag`."""
        self._history.exchanges += 1
        if not self._checked:
            self._all_reduce(values, label)
            return flag
        header = values.new_tensor([flag, *label.encoded()])
        padding = values.new_zeros(-values.numel() % (3 * _PADDED_CHANNELS))
        message = torch.cat([header, values.view(-1), padding])
        self._all_reduce(message, label)
        flags, *labels = message[: len(header)].tolist()
        if not label.fits(labels, self._group.size()):
            raise ExchangeError(
                f"on rank {dist.get_rank()} was paired with the wrong layer or pass: in its "
                f"{_direction(label)} exchange, another rank was somewhere else. Every rank must "
                "run the same sync layers in the same order, forward and backward. A rank with "
                "no data passes an empty batch, or leaves the group with abnkit.active_group"
            )
        values.view(-1).copy_(message[len(header) : len(header) + values.numel()])
        return bool(flags)

    def _all_reduce(self, message: Tensor, label: Label) -> None:
        with _explaining(_direction(label)):
            # With `group=` as a keyword, torch would log a failure, which needs a registered group.
            dist.all_reduce(message, dist.ReduceOp.SUM, self._group)


@contextmanager
def _explaining(direction: str) -> Iterator[None]:
    try:
        yield
    except ExchangeError:
        raise
    except RuntimeError as error:
        raise ExchangeError(
            f"on rank {dist.get_rank()} could not finish its {direction} exchange. "
            "Another rank may have died, or skipped this layer or step; to run a model on "
            f"one rank only, call .eval() first. The process group said: {error}"
        ) from error


def _direction(label: Label) -> str:
    return "backward" if label.backward else "forward"
