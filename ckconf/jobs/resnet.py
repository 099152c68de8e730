"""The built-in image classifier: a small ResNet of bottleneck blocks."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ckconf.jobs.images import ImageData
from ckconf.jobs.settings import Settings, SettingsError, read_args
from ckconf.jobs.workload import ImageClassifier, require_buildable

_EXPANSION = 4


@dataclass(kw_only=True)
class ResNetShape:
    depths: list[int]
    width: int

    def __post_init__(self) -> None:
        if not self.depths or min(self.width, *self.depths) < 1:
            raise SettingsError("model.args: width, and each of one or more depths, must be above 0.")
        require_buildable("model.args.depths", sum(self.depths))


def _convolution(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = _EXPANSION * width
        self.conv1, self.norm1 = _convolution(inputs, width, 1), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = _convolution(width, width, 3, stride), nn.BatchNorm2d(width)
        self.conv3, self.norm3 = _convolution(width, outputs, 1), nn.BatchNorm2d(outputs)
        self.relu = nn.ReLU(inplace=True)
        self.shortcut: nn.Module = nn.Identity()
        if inputs != outputs:
            self.shortcut = nn.Sequential(_convolution(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.relu(self.norm1(self.conv1(x)))
        y = self.relu(self.norm2(self.conv2(y)))
        return self.relu(self.norm3(self.conv3(y)) + self.shortcut(x))


class ResNet(nn.Module):
    def __init__(self, shape: ResNetShape, classes: int) -> None:
        super().__init__()
        channels = shape.width
        self.stem = nn.Sequential(
            _convolution(3, channels, 3, 2), nn.BatchNorm2d(channels), nn.ReLU(inplace=True)
        )
        self.stages = nn.Sequential()
        for index, depth in enumerate(shape.depths):
            width, stage = shape.width * 2**index, nn.Sequential()
            for position in range(depth):
                stage.append(Bottleneck(channels, width, stride=2 if index > 0 and position == 0 else 1))
                channels = _EXPANSION * width
            self.stages.append(stage)
        self.head = nn.Linear(channels, classes)

    def forward(self, pixels: Tensor) -> Tensor:
        return self.head(self.stages(self.stem(pixels)).mean((2, 3)))


class ResNetWorkload(ImageClassifier):
    name = "resnet"
    uses_every_parameter = True
    data: ImageData

    def __init__(self, settings: Settings) -> None:
        self._shape = read_args(ResNetShape, settings.model.args)
        self.data = ImageData(settings, size=64)

    def build(self, dtype: torch.dtype) -> nn.Module:
        return ResNet(self._shape, self.data.classes).to(dtype)
