"""Puts Chen et al.'s DeepLabV3 head, which classifies each pixel, on a built-in classifier."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit.lab.models.preactivation import norm_act
from abnkit.lab.models.resnets import conv

OUTPUT_STRIDE = 8
_RATES = (12, 24, 36)  # the dilations of the head's 3x3 branches at that output stride
_WIDTH = 256


@pickled_stably
class AtrousPyramid(nn.Module):
    """Joins convolutions of several dilations with the mean over the whole image."""

    def __init__(self, inputs: int) -> None:
        super().__init__()
        convs = [conv(inputs, _WIDTH, 1), *(conv(inputs, _WIDTH, 3, dilation=r) for r in _RATES)]
        self.branches = nn.ModuleList(nn.Sequential(each, *norm_act(_WIDTH)) for each in convs)
        self.pooled = nn.Sequential(
            nn.AdaptiveAvgPool2d(1), conv(inputs, _WIDTH, 1), *norm_act(_WIDTH)
        )
        self.project = nn.Sequential(conv((len(convs) + 1) * _WIDTH, _WIDTH, 1), *norm_act(_WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        parts = [branch(x) for branch in self.branches]
        out: Tensor = self.project(torch.cat([*parts, self.pooled(x).expand_as(parts[0])], 1))
        return out


@pickled_stably
class DeepLab(nn.Module):
    def __init__(
        self, classifier: Callable[..., Any], classes: int = 19, channels: int = 3
    ) -> None:
        super().__init__()
        *layers, _, (_, fc) = classifier(channels=channels).named_children()
        self.backbone = nn.Sequential(OrderedDict(layers))
        _limit_stride(self.backbone)
        self.head = AtrousPyramid(fc.in_features)
        self.classify = nn.Conv2d(_WIDTH, classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        scores = self.classify(self.head(self.backbone(x)))
        upsampled: Tensor = F.interpolate(scores, x.shape[2:], mode="bilinear")
        return upsampled


def _limit_stride(backbone: nn.Module) -> None:
    """Removes the strides beyond `OUTPUT_STRIDE`, and dilates later convolutions to match."""
    stride = dilation = 1
    for layer in backbone.modules():
        if not isinstance(layer, nn.Conv2d | nn.MaxPool2d | nn.AvgPool2d):
            continue
        if isinstance(layer, nn.Conv2d) and layer.kernel_size == (3, 3):
            layer.dilation = layer.padding = (dilation, dilation)
        if layer.stride not in (2, (2, 2)):
            continue
        if layer.kernel_size == (1, 1):  # a shortcut, which follows its block's main path
            layer.stride = (2, 2) if dilation == 1 else (1, 1)
        elif stride < OUTPUT_STRIDE:
            stride *= 2
        else:
            layer.stride, dilation = (1, 1), 2 * dilation
            # At stride 1, a 2x2 window would shrink the map by a pixel.
            if isinstance(layer, nn.AvgPool2d):
                layer.kernel_size = 1
