"""Builds a small voxel network, whose sparse convolution and scatter mean fail in 16 bits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from abnkit.lab.data.voxels import LARGEST_INTENSITY, OFFSETS, SHAPES, Voxels
from abnkit.nn import ABN, ABNSync

Scatter = Callable[[Tensor, Tensor, int, Any], Tensor]


class SparseConvolution(torch.autograd.Function):
    """Gathers, multiplies and scatters. As in many extensions, its buffers are always float32."""

    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, neighbours: list[Tensor]) -> Tensor:
        ctx.save_for_backward(features, weight, *neighbours)
        out = features.new_zeros(len(features), weight.size(2), dtype=torch.float32)
        for (to, source), matrix in zip(neighbours, weight, strict=True):
            out.index_add_(0, to, features.index_select(0, source) @ matrix)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        features, weight, *neighbours = ctx.saved_tensors
        grad_features = torch.zeros_like(features, dtype=torch.float32)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32)
        for offset, (to, source) in enumerate(neighbours):
            arriving = grad.index_select(0, to)
            grad_features.index_add_(0, source, arriving @ weight[offset].T)
            grad_weight[offset] = features.index_select(0, source).T @ arriving
        return grad_features, grad_weight, None


def torch_scatter(src: Tensor, index: Tensor, size: int, reduce: str) -> Tensor:
    """Calls `scatter_reduce_` in its fastest form, with an expanded index and in place."""
    out, rows = src.new_zeros(size, src.size(1)), index[:, None].expand_as(src)
    name = "amax" if reduce == "max" else reduce
    return out.scatter_reduce_(0, rows, src, name, include_self=reduce == "sum")


class VoxelNetwork(nn.Module):
    """Classifies the shape in each scan. `convolve` is called as `SparseConvolution.apply`."""

    scale: Tensor

    def __init__(
        self, scatter: Scatter, convolve: Callable[..., Any], channels: int = 32, sync: bool = False
    ) -> None:
        super().__init__()
        self.scatter, self.convolve = scatter, convolve
        norm = ABNSync if sync else ABN
        self.register_buffer("scale", torch.tensor([1, 1, 1, 1 / LARGEST_INTENSITY] * 2))
        self.embed = nn.Linear(8, channels, bias=False)
        self.point_norm = norm(channels)
        self.kernel = nn.Parameter(torch.randn(len(OFFSETS), channels, channels) / channels)
        self.voxel_norm = norm(channels)
        self.classify = nn.Linear(channels, len(SHAPES))

    def forward(self, batch: Voxels) -> Tensor:
        points, voxel, voxels = batch.points, batch.voxel_of_point, len(batch.scan_of_voxel)
        # Each point is also given as its distance from the mean of its voxel's raw points.
        centres = self.scatter(points, voxel, voxels, "mean")
        x = torch.cat([points, points - centres[voxel]], 1) * self.scale
        x = self.point_norm(self.embed(x))  # (P, C)
        x = self.scatter(x, voxel, voxels, "max")  # (V, C)
        x = self.voxel_norm(self.convolve(x, self.kernel, batch.neighbours))
        x = self.scatter(x, batch.scan_of_voxel, len(batch.labels), "mean")  # (scans, C)
        logits: Tensor = self.classify(x)
        return logits
