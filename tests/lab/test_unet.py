import pytest
import torch

from abnkit.lab.models.unet import UNet


@pytest.mark.parametrize("size", [(8, 8), (9, 14)])
def test_scores_each_pixel_and_trains_every_parameter(size):
    model = UNet((32, 64, 64), channels=1, classes=5)
    scores = model(torch.randn(2, 1, *size))
    assert scores.shape == (2, 5, *size)
    scores.square().mean().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())
