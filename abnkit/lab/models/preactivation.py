"""Builds Wider ResNet and DenseNet, which normalise and activate before each convolution."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from abnkit._pickles import pickled_stably
from abnkit.lab.models.resnets import conv

# The channels after each convolution of a block, in each stage of Wu, Shen and van den Hengel's
# network. Blocks of two convolutions have 3x3 kernels, and those of three are bottlenecks.
_WIDER_STAGES = (
    *((128, 128), (256, 256), (512, 512), (512, 1024)),
    *((512, 1024, 2048), (1024, 2048, 4096)),
)


def norm_act(channels: int) -> list[nn.Module]:
    return [nn.BatchNorm2d(channels), nn.ReLU(inplace=True)]


def norm_act_conv(inputs: int, outputs: int, size: int, groups: int = 1) -> list[nn.Module]:
    return [*norm_act(inputs), conv(inputs, outputs, size, groups=groups)]


def single_block(channels: int, kernel: int = 3, groups: int = 1) -> nn.Sequential:
    """Builds the unit that In-Place ABN saves memory in: a norm, an activation, a convolution."""
    return nn.Sequential(*norm_act_conv(channels, channels, kernel, groups))


@pickled_stably
class WiderBlock(nn.Module):
    """A residual block whose projection, if it needs one, reads the activated input."""

    def __init__(self, inputs: int, widths: Sequence[int]) -> None:
        super().__init__()
        sizes = (3, 3) if len(widths) == 2 else (1, 3, 1)
        self.start = nn.Sequential(*norm_act(inputs))
        self.body = nn.Sequential(conv(inputs, widths[0], sizes[0]))
        for (before, after), size in zip(pairwise(widths), sizes[1:], strict=True):
            self.body.extend(norm_act_conv(before, after, size))
        self.projection = None if inputs == widths[-1] else conv(inputs, widths[-1], 1)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.start(x)
        out: Tensor = self.body(activated)
        out += x if self.projection is None else self.projection(activated)
        return out


def wider_resnet(depths: Sequence[int], classes: int = 1000, channels: int = 3) -> nn.Sequential:
    """Builds the variant that halves the resolution by a max pool before each of five stages."""
    model, inputs = nn.Sequential(), 64
    model.add_module("conv1", conv(channels, inputs, 3))
    for stage, (depth, widths) in enumerate(zip(depths, _WIDER_STAGES, strict=True), 1):
        if stage < len(_WIDER_STAGES):
            model.add_module(f"pool{stage}", nn.MaxPool2d(3, stride=2, padding=1))
        blocks = (WiderBlock(widths[-1] if index else inputs, widths) for index in range(depth))
        model.add_module(f"layer{stage}", nn.Sequential(*blocks))
        inputs = widths[-1]
    return _with_classifier(model, inputs, classes)


@pickled_stably
class DenseLayer(nn.Module):
    """Concatenates its own inputs, so that a checkpoint around it does not hold that copy."""

    def __init__(self, inputs: int, growth: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *norm_act_conv(inputs, 4 * growth, 1), *norm_act_conv(4 * growth, growth, 3)
        )

    def forward(self, earlier: list[Tensor]) -> Tensor:
        out: Tensor = self.body(torch.cat(earlier, 1))
        return out


@pickled_stably
class DenseBlock(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        features = [input]
        for layer in self:
            features.append(layer(features))
        return torch.cat(features, 1)


def densenet(
    depths: Sequence[int], growth: int = 32, classes: int = 1000, channels: int = 3
) -> nn.Sequential:
    """Builds Huang et al.'s DenseNet-BC, whose transitions halve the channels and the size."""
    model, inputs = nn.Sequential(), 2 * growth
    stem = conv(channels, inputs, 7, 2), *norm_act(inputs), nn.MaxPool2d(3, stride=2, padding=1)
    model.add_module("stem", nn.Sequential(*stem))
    for stage, depth in enumerate(depths, 1):
        layers = (DenseLayer(inputs + index * growth, growth) for index in range(depth))
        model.add_module(f"layer{stage}", DenseBlock(*layers))
        inputs += depth * growth
        if stage < len(depths):
            transition = nn.Sequential(*norm_act_conv(inputs, inputs // 2, 1), nn.AvgPool2d(2))
            model.add_module(f"transition{stage}", transition)
            inputs //= 2
    return _with_classifier(model, inputs, classes)


def _with_classifier(model: nn.Sequential, inputs: int, classes: int) -> nn.Sequential:
    """Names the last two modules as a ResNet does, so that `deeplab` can take them off."""
    model.add_module("finish", nn.Sequential(*norm_act(inputs)))
    model.add_module("avgpool", nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    model.add_module("fc", nn.Linear(inputs, classes))
    return model
