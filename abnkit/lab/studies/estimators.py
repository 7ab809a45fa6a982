"""Ways to find the mean and variance of a vector of 16-bit values."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from abnkit.functional import abn
from abnkit.lab.studies.accuracy import Statistics, exact_statistics
from abnkit.ops.groups import group_kernels_for

_LANES = 1024


class Estimator(NamedTuple):
    estimate: Callable[[Tensor], Statistics]
    accumulates_in: str


def _from_sums(total: Tensor, squares: Tensor, count: int) -> Statistics:
    mean = total / count
    return Statistics(float(mean), float(squares / count - mean * mean))


def _narrow_sums(x: Tensor) -> Statistics:
    return _from_sums(x.sum(), (x * x).sum(), len(x))


def _narrow_size(x: Tensor) -> Statistics:
    size = torch.tensor(len(x), dtype=torch.float64, device=x.device).to(x.dtype)
    mean = x.float().sum() / size
    return Statistics(float(mean), float((x.float() - mean).square().sum() / size))


def running_sum(x: Tensor) -> Tensor:
    """Rounds to `x`'s dtype after every addition, which `sum` and `cumsum` do not."""
    return x.new_zeros(1).index_add_(0, torch.zeros_like(x, dtype=torch.int64), x)[0]


def _narrow_accumulator(x: Tensor) -> Statistics:
    return _from_sums(running_sum(x), running_sum(x * x), len(x))


def _wide_sums(x: Tensor) -> Statistics:
    return _from_sums(x.float().sum(), x.float().square().sum(), len(x))


def _welford(x: Tensor) -> Statistics:
    """Applies Welford's update in parallel lanes, as a GPU does, and merges them by Chan's rule."""
    counts, means, m2s = x.new_zeros(3, min(_LANES, len(x)), dtype=torch.float32)
    for values in x.float().split(_LANES):
        count, mean, m2 = (lanes[: len(values)] for lanes in (counts, means, m2s))
        count += 1
        step = values - mean
        mean += step / count
        m2 += step * (values - mean)
    mean = means[0] + (counts * (means - means[0])).sum() / len(x)
    return Statistics(float(mean), float((m2s + counts * (means - mean).square()).sum() / len(x)))


def _kernel(x: Tensor) -> Statistics:
    mean, unbiased = (x.new_zeros(1, dtype=torch.float64) for _ in range(2))
    abn(x.view(1, 1, -1), None, None, mean, unbiased, momentum=1.0)
    return Statistics(float(mean), float(unbiased) * (len(x) - 1) / len(x))


def _as_two_groups(x: Tensor) -> Tensor:
    """Repeats `x` as two channels, because one channel has no channels-last form."""
    return torch.stack([x, x], 1).view(1, -1, 1, 2).movedim(3, 1)


def _group_norm(x: Tensor) -> Statistics:
    """Returns the statistics that `nn.GroupNorm` saves. On a GPU it takes contiguous input."""
    groups = _as_two_groups(x) if x.is_cpu else _as_two_groups(x).contiguous()
    _, mean, inv_std = torch.native_group_norm(groups, None, None, 1, 2, len(x), 2, 0.0)
    return Statistics(float(mean[0, 0]), float(inv_std[0, 0].double() ** -2))


def _group_kernel(x: Tensor) -> Statistics:
    operands = _as_two_groups(x), None, None, None, None
    _, statistics, _ = group_kernels_for(x).forward(*operands, 2, 0.0, 0, 1.0, False)
    return Statistics(float(statistics[0, 0, 0]), float(statistics[1, 0, 0] ** -2))


ESTIMATORS = {
    "sums16": Estimator(_narrow_sums, "float32 inside torch.sum, rounded to 16 bits at the end"),
    "size16": Estimator(_narrow_size, "float32, divided by a size held in 16 bits"),
    "accumulator16": Estimator(_narrow_accumulator, "16 bits, rounded at every addition"),
    "sums32": Estimator(_wide_sums, "float32, with the variance as E[x^2] - E[x]^2"),
    "welford": Estimator(_welford, "float32 running means and squared deviations"),
    "abnkit": Estimator(_kernel, "float32 deviations from a centre, joined in float64"),
    "groupnorm": Estimator(
        _group_norm, "float32 inside a channels-last nn.GroupNorm, rounded to 16 bits at the end"
    ),
    "groupnormact": Estimator(_group_kernel, "the same way as abnkit, inside GroupNormAct"),
    "float64": Estimator(exact_statistics, "float64; the reference"),
}
