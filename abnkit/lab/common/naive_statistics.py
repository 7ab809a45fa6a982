"""Computes the mean and variance of half a million float16 values, naively and with abnkit."""

from dataclasses import dataclass

import torch

from abnkit.nn import InPlaceABN

SHAPE = (8, 1, 257, 257)
COUNT = SHAPE[0] * SHAPE[2] * SHAPE[3]


@dataclass(frozen=True)
class MeanAndVariance:
    method: str
    mean: float
    variance: float  # unbiased


def sum_over_size(device: torch.device) -> list[MeanAndVariance]:
    """Returns each method's statistics of normal values with mean 3 and deviation 1."""
    generator = torch.Generator().manual_seed(0)
    x = (torch.randn(SHAPE, generator=generator) + 3).to(device, torch.float16)
    naive_mean = x.sum() / COUNT
    naive_variance = (x - naive_mean).square().sum() / (COUNT - 1)

    layer = InPlaceABN(1, momentum=1.0, device=device).half()
    layer(x)
    assert layer.running_mean is not None and layer.running_var is not None
    return [
        MeanAndVariance("sum / size in fp16", float(naive_mean), float(naive_variance)),
        MeanAndVariance("abnkit in fp16", float(layer.running_mean), float(layer.running_var)),
        MeanAndVariance("float64", float(x.double().mean()), float(x.double().var())),
    ]
