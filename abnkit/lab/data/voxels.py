"""Makes synthetic lidar scans of simple shapes, and sorts their points into a voxel grid."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

SHAPES = ("sphere", "cube", "disc", "column")
LARGEST_INTENSITY = 255
OFFSETS = tuple(itertools.product((-1, 0, 1), repeat=3))
_SIDE = 8  # voxels along each axis, from -1 to 1


class Scan(NamedTuple):
    points: Tensor  # (P, 4): x, y, z, intensity
    label: int


class Voxels(NamedTuple):
    """Holds a batch of scans. Only the voxels that contain a point are numbered."""

    points: Tensor  # (P, 4)
    voxel_of_point: Tensor  # (P)
    scan_of_voxel: Tensor  # (V)
    neighbours: list[Tensor]  # for each of OFFSETS, (2, pairs): a voxel, and its neighbour there
    labels: Tensor  # (scans)


def random_scans(count: int, crowd: int, generator: torch.Generator) -> list[Scan]:
    """Returns scans. The first has `crowd` more points in one spot, as from dirt on the sensor."""
    scans = [_random_scan(generator) for _ in range(count)]
    spot = scans[0].points[:1, :3].expand(crowd, 3)
    returns = torch.cat([spot, intensities(crowd, generator)], 1)
    return [scans[0]._replace(points=torch.cat([scans[0].points, returns])), *scans[1:]]


def intensities(count: int, generator: torch.Generator) -> Tensor:
    """Returns a column of random intensities, which are whole numbers as a lidar's are."""
    return torch.randint(LARGEST_INTENSITY + 1, (count, 1), generator=generator).float()


def _random_scan(generator: torch.Generator) -> Scan:
    label_share, count_share, size, turn = torch.rand(4, generator=generator).tolist()
    label, count = int(label_share * len(SHAPES)), 100 + int(200 * count_share)
    x, y, z = directions = torch.randn(3, count, generator=generator)
    # Each shape is the unit ball of a norm.
    norms = {
        "sphere": directions.norm(dim=0),
        "cube": directions.abs().amax(0),
        "disc": torch.maximum(torch.hypot(x, y), 2 * z.abs()),
        "column": torch.maximum(2 * torch.hypot(x, y), z.abs()),
    }
    x, y, z = directions / norms[SHAPES[label]] * (0.55 + 0.15 * size)
    cos, sin = math.cos(turn * math.tau), math.sin(turn * math.tau)
    places = torch.stack([cos * x - sin * y, sin * x + cos * y, z], 1)
    places += 0.01 * torch.randn(count, 3, generator=generator)
    return Scan(torch.cat([places, intensities(count, generator)], 1), label)


def voxelise(scans: Sequence[Scan], device: torch.device | str = "cpu") -> Voxels:
    points = torch.cat([torch.empty(0, 4), *(scan.points for scan in scans)]).to(device)
    lengths = torch.tensor([len(scan.points) for scan in scans], dtype=torch.int64, device=device)
    # A border of empty cells keeps a neighbour from wrapping into another row or scan.
    side = _SIDE + 2
    x, y, z = (((points[:, :3] + 1) * (_SIDE / 2)).long().clamp(0, _SIDE - 1) + 1).T
    cells = ((torch.repeat_interleave(lengths) * side + x) * side + y) * side + z
    occupied, voxel_of_point = torch.unique(cells, return_inverse=True)

    voxels = torch.arange(len(occupied), device=device)
    voxel_in = torch.full((len(scans) * side**3,), -1, device=device).index_put((occupied,), voxels)
    beside = (voxel_in[occupied + (dx * side + dy) * side + dz] for dx, dy, dz in OFFSETS)
    neighbours = [torch.stack([voxels, other])[:, other >= 0] for other in beside]
    labels = torch.tensor([scan.label for scan in scans], dtype=torch.int64, device=device)
    return Voxels(points, voxel_of_point, occupied // side**3, neighbours, labels)
