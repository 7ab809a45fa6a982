"""The function that the benchmark compares scatter with computes the same result."""

import pytest
import torch

from abnkit.lab.models.voxel_network import torch_scatter
from tests.functional.scatter.oracle import REDUCTIONS, cloud, looped


@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_peer_computes_the_same(reduce):
    src, index = cloud(50, 3, 6, torch.float64)
    arguments = (src, index.abs(), 6, reduce)
    torch.testing.assert_close(torch_scatter(*arguments), looped(*arguments))
