"""Computes scatter as a loop over voxels, with torch's own float64 reductions."""

import torch

import abnkit

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]
REDUCTIONS = {"sum": torch.sum, "mean": torch.mean, "max": torch.amax}


def cloud(points, channels, size, dtype=torch.float32):
    """About half the points are in voxel 1, some are dropped, and the last voxel is empty."""
    index = torch.randint(-1, size - 1, (points,))
    index[torch.rand(points) < 0.5] = 1
    return (torch.randn(points, channels) - 1).to(dtype), index


def looped(src, index, size, reduce):
    members = (src[index == voxel] for voxel in range(size))
    rows = [REDUCTIONS[reduce](m, 0) if len(m) else m.sum(0) for m in members]
    return torch.stack(rows) if rows else src[:0]


def step(src, index, size, reduce, grad, scatter=None):
    """Returns the result, and the gradient of `src`."""
    src = src.detach().requires_grad_()
    out = (scatter or abnkit.scatter)(src, index, size, reduce)
    return out.detach(), torch.autograd.grad(out, src, grad)[0]


def check_scatter(src, index, size, reduce):
    """Each value has to be right to the last place or two of its dtype."""
    grad = torch.randn(size, src.size(1)).to(src.dtype)
    ours = step(src, index, size, reduce, grad)
    truths = step(src.double(), index, size, reduce, grad.double(), looped)
    limits = torch.finfo(src.dtype)
    # The oracle adds in another order, which shows only in float64.
    rtol, atol = (1e-12, 1e-12) if src.dtype == torch.float64 else (limits.eps, limits.tiny)
    for value, truth in zip(ours, truths, strict=True):
        assert value.dtype == src.dtype and value.is_contiguous()
        torch.testing.assert_close(value.double(), truth, rtol=1.5 * rtol, atol=atol)


def same_bits(first, second):
    return torch.equal(first.cpu().view(torch.uint8), second.cpu().view(torch.uint8))
