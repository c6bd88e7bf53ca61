"""ResNet (He et al., 2015) and ResNeXt (Xie et al., 2016), with the stride on the 3×3 conv."""

import math
from collections.abc import Sequence

import torch
from torch import nn

from npucc.tools.workloads.seeding import Blueprint, Input

_STEM_CHANNELS = 64
_EXPANSION = 4


def _conv(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)


class Block(nn.Module):
    """A chain of convolutions, each with its batch norm, added to a shortcut."""

    def __init__(self, convs: Sequence[nn.Conv2d], stride: int) -> None:
        super().__init__()
        self.depth = len(convs)
        for number, conv in enumerate(convs, 1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
        inputs, outputs = convs[0].in_channels, convs[-1].out_channels
        self.downsample = (
            nn.Sequential(_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))
            if stride != 1 or inputs != outputs
            else None
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = x
        for number in range(1, self.depth + 1):
            y = getattr(self, f"bn{number}")(getattr(self, f"conv{number}")(y))
            if number < self.depth:
                y = y.relu()
        return (y + (x if self.downsample is None else self.downsample(x))).relu()


class ResNet(nn.Module):
    def __init__(
        self, depths: Sequence[int], bottleneck: bool, groups: int, group_width: int
    ) -> None:
        super().__init__()
        self.conv1 = _conv(3, _STEM_CHANNELS, 7, stride=2)
        self.bn1 = nn.BatchNorm2d(_STEM_CHANNELS)
        self.maxpool = nn.MaxPool2d(3, stride=2, padding=1)
        self.stages = len(depths)
        inputs = _STEM_CHANNELS
        for stage, depth in enumerate(depths):
            width = groups * group_width << stage
            outputs = (_STEM_CHANNELS << stage) * (_EXPANSION if bottleneck else 1)
            blocks = nn.Sequential()
            for position in range(depth):
                stride = 2 if stage > 0 and position == 0 else 1
                if bottleneck:
                    middle = _conv(width, width, 3, stride, groups)
                    convs = [_conv(inputs, width, 1), middle, _conv(width, outputs, 1)]
                else:
                    convs = [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]
                blocks.append(Block(convs, stride))
                inputs = outputs
            self.add_module(f"layer{stage + 1}", blocks)
        self.avgpool = nn.AdaptiveAvgPool2d(1)
        self.fc = nn.Linear(inputs, 1000)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = self.maxpool(self.bn1(self.conv1(images)).relu())
        for stage in range(1, self.stages + 1):
            x = getattr(self, f"layer{stage}")(x)
        return self.fc(self.avgpool(x).flatten(1))


def resnet(
    batch: int,
    depths: Sequence[int],
    bottleneck: bool = True,
    groups: int = 1,
    group_width: int = _STEM_CHANNELS,
) -> Blueprint:
    model = ResNet(depths, bottleneck, groups, group_width)
    gains: dict[nn.Module, float] = {}
    for block in model.modules():
        if isinstance(block, Block):
            # A ReLU halves the mean square, and each residual branch adds to it.
            gains |= {conv: math.sqrt(2) for conv in block.modules() if type(conv) is nn.Conv2d}
            gains[block.get_submodule(f"bn{block.depth}")] = 1 / math.sqrt(2 * sum(depths))
    return Blueprint(model, (Input((batch, 3, 224, 224)),), gains, (Input((batch,), 1000),))
