"""Checks the backend in use against float64 BatchNorm, for `abnkit doctor`."""

import itertools
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from abnkit.functional import inplace_abn
from abnkit.lab.common.measure import relative_error

# Each pair is the largest relative L2 error of the output and of the gradients.
TOLERANCES = {
    torch.float32: (1e-5, 1e-4),
    torch.float16: (2e-3, 1e-2),
    torch.bfloat16: (1e-2, 3e-2),
}


@dataclass(frozen=True)
class Check:
    dtype: torch.dtype
    output_error: float
    gradient_error: float

    @property
    def passed(self) -> bool:
        output, gradient = TOLERANCES[self.dtype]
        return self.output_error <= output and self.gradient_error <= gradient


def self_check(device: torch.device) -> list[Check]:
    """Checks each dtype and layout, with a residual and a channel that cannot be inverted."""
    formats = (torch.contiguous_format, torch.channels_last)
    return [_check(device, *case) for case in itertools.product(TOLERANCES, formats)]


def _check(device: torch.device, dtype: torch.dtype, layout: torch.memory_format) -> Check:
    generator = torch.Generator().manual_seed(0)
    x, residual, grad = (
        torch.randn(4, 19, 23, 23, generator=generator).to(device, dtype, memory_format=layout)
        for _ in range(3)
    )
    weight = torch.linspace(-2, 2, 19, device=device)  # 0 in the middle
    ours = [t.requires_grad_() for t in (x, residual, weight, torch.full_like(weight, 0.5))]
    exact = [t.detach().cpu().double().requires_grad_() for t in ours]

    out = inplace_abn(x.clone(), ours[2], ours[3], residual=residual, inplace=True)
    y = F.batch_norm(exact[0], None, None, exact[2], exact[3], training=True) + exact[1]
    expected = F.leaky_relu(y)
    grad = grad * (y.abs() > 1e-3).to(device)  # close to 0, either slope is right
    pairs = zip(
        torch.autograd.grad(out, ours, grad),
        torch.autograd.grad(expected, exact, grad.cpu().double()),
        strict=True,
    )
    # Unlike Python's max, a tensor's max never skips a NaN.
    worst = torch.tensor([relative_error([value], [reference]) for value, reference in pairs]).max()
    return Check(dtype, relative_error([out], [expected]), float(worst))
