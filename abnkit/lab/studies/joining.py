"""Merges the statistics of a batch that is spread over ranks or replicas, in several ways."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from abnkit.lab.studies.accuracy import Statistics
from abnkit.nn import DataParallel, InPlaceABNSync


class Joined(NamedTuple):
    held_count: float | None  # None for abnkit, whose layers do not show theirs
    statistics: Statistics


class _Summary(nn.Module):
    """Returns a rank's float32 statistics, and its count in 16 bits, which is the only fault."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        variance, mean = torch.var_mean(x.float(), 0, correction=0)
        return torch.full_like(mean, len(x)).to(x.dtype), mean, variance


def on_replicas(x: Tensor, replicas: int) -> dict[str, Joined]:
    """Returns each method's statistics for the whole batch `x`, which has one column."""
    devices = [x.device] * replicas
    layer = _sync_layer(x)
    DataParallel(layer, devices)(x)
    counts, means, variances = DataParallel(_Summary(), devices)(x)
    return _results(counts, means, variances, layer, len(x))


def on_this_rank(x: Tensor) -> dict[str, Joined]:
    """Does the same on ranks. Each calls this with the whole batch, and uses only its share."""
    share = x.tensor_split(dist.get_world_size())[dist.get_rank()]
    layer = _sync_layer(x)
    layer(share.clone())
    counts, means, variances = map(_all_gather, _Summary()(share))
    return _results(counts, means, variances, layer, len(x))


def _sync_layer(x: Tensor) -> InPlaceABNSync:
    return InPlaceABNSync(1, momentum=1.0, device=x.device).to(x.dtype)


def _all_gather(value: Tensor) -> Tensor:
    gathered = [torch.empty_like(value, device="cpu") for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, value.cpu())
    return torch.cat(gathered)


def _results(
    counts: Tensor, means: Tensor, variances: Tensor, layer: InPlaceABNSync, count: int
) -> dict[str, Joined]:
    def merged(total: Tensor) -> Joined:
        shares = counts.float() / total.float()
        mean = (shares * means).sum()
        variance = (shares * (variances + (means - mean).square())).sum()
        return Joined(float(total), Statistics(float(mean), float(variance)))

    assert layer.running_mean is not None and layer.running_var is not None
    biased = float(layer.running_var) * (count - 1) / count
    return {
        "total16": merged(counts.sum()),
        "counts16": merged(counts.float().sum()),
        "abnkit": Joined(None, Statistics(float(layer.running_mean), biased)),
    }
