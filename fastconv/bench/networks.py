"""The benchmarks' networks, as `fastconv.nn` models. The ONNX and PyTorch forms are translated from these."""

import math
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastconv import models, nn
from fastconv.nn._context import setting

# Slow enough that the one batch is not learnt by heart, which would leave denormal gradients.
LEARNING_RATE, MOMENTUM = 1e-4, 0.9


def _as_exported(model: nn.Sequential, *unused: str) -> nn.Sequential:
    """A model as exporters leave it: without dropout, and with a convolution's bias in place of its batch norm."""
    for name in unused:
        del model[name]
    for name, layer in list(model.named_layers()):
        if isinstance(layer, nn.BatchNorm2d | nn.Dropout):
            del model[name]
        elif isinstance(layer, nn.Conv2d):
            arguments = layer.arguments()
            arguments["bias"] = True
            model[name] = nn.Conv2d(**arguments)
    return model


def _go_policy() -> nn.Sequential:
    model = models.alphago_zero()
    return _as_exported(nn.Sequential(model["stem"], model["tower"], model["heads.policy"]))


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> nn.Layer:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups)


def _mobilenet_v2() -> Iterator[nn.Layer]:
    yield from (_conv(3, 32, 3, 2), nn.ReLU6(), _conv(32, 32, 3, groups=32), nn.ReLU6(), _conv(32, 16, 1))
    channels = 16
    for outputs, depth, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for block in range(depth):
            wide = 6 * channels
            depthwise = _conv(wide, wide, 3, 1 if block else stride, wide)
            body = [_conv(channels, wide, 1), nn.ReLU6(), depthwise, nn.ReLU6(), _conv(wide, outputs, 1)]
            yield from [nn.Residual(*body)] if block else body
            channels = outputs
    yield from (_conv(320, 1280, 1), nn.ReLU6(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


def _digits() -> Iterator[nn.Layer]:
    yield from (_conv(1, 32, 3), nn.ReLU(), nn.MaxPool2d(2), _conv(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2))
    yield from (nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10))


def _photos() -> Iterator[nn.Layer]:
    for inputs, outputs in [(3, 64), (64, 128), (128, 256)]:
        yield from (_conv(inputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU())
        yield from (_conv(outputs, outputs, 3), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2))
    yield from (nn.Flatten(), nn.Linear(256 * 4 * 4, 10))


class Excite(nn.Layer):
    def __init__(self, channels: int, squeezed: int) -> None:
        self.gate = nn.Sequential(_conv(channels, squeezed, 1), nn.SiLU(), _conv(squeezed, channels, 1), nn.Sigmoid())

    def forward(self, x: Any) -> Any:
        return x * self.gate(x.mean((2, 3), keepdims=True))


class ChannelsLast(nn.Sequential):
    def forward(self, x: Any) -> Any:
        return np.moveaxis(super().forward(np.moveaxis(x, 1, -1)), -1, 1)


class LayerScale(nn.Layer):
    def __init__(self, channels: int) -> None:
        self.weight = nn.Parameter(np.ones(channels))

    def forward(self, x: Any) -> Any:
        return x * self.weight.data


def _normed(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> list[nn.Layer]:
    return [nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False), nn.BatchNorm2d(outputs)]


def _efficientnet() -> Iterator[nn.Layer]:
    yield from (*_normed(3, 24, 3), nn.SiLU())
    channels = 24
    for outputs, kernel, stride in [(24, 3, 1), (40, 3, 2), (40, 5, 1), (80, 5, 2), (80, 3, 1), (112, 3, 2)]:
        wide = 4 * channels
        body = [*_normed(channels, wide, 1), nn.SiLU(), *_normed(wide, wide, kernel, stride, wide), nn.SiLU()]
        body += [Excite(wide, channels // 4), *_normed(wide, outputs, 1)]
        yield from [nn.Residual(*body)] if stride == 1 else body
        channels = outputs
    yield from (*_normed(112, 448, 1), nn.SiLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(448, 10))


def _convnext() -> Iterator[nn.Layer]:
    for inputs, width in [(3, 64), (64, 128), (128, 256)]:
        layers = [nn.Conv2d(inputs, width, 2, 2), ChannelsLast(nn.LayerNorm(width if inputs == 3 else inputs, 1e-6))]
        yield from layers if inputs == 3 else layers[::-1]
        for _ in range(2):
            mixer = nn.LayerNorm(width, 1e-6), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            yield nn.Residual(_conv(width, width, 7, groups=width), ChannelsLast(*mixer, LayerScale(width)))
    yield from (nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.LayerNorm(256, 1e-6), nn.Linear(256, 10))


def _u_net(inputs: int = 3, width: int = 16, depth: int = 3) -> Iterator[nn.Layer]:
    def twice(channels: int) -> Iterator[nn.Layer]:
        for count in (channels, width):
            yield from (nn.Conv2d(count, width, 3, padding=1, bias=False), nn.GroupNorm(8, width), nn.ReLU())

    yield from twice(inputs)
    if depth:
        below = nn.MaxPool2d(2), *_u_net(width, 2 * width, depth - 1), nn.ConvTranspose2d(2 * width, width, 2, 2)
        yield from (nn.Concat(nn.Identity(), nn.Sequential(*below)), *twice(2 * width))


NETWORKS: dict[str, Callable[[], nn.Sequential]] = {
    "efficientnet": lambda: nn.Sequential(*_efficientnet()),
    "convnext": lambda: nn.Sequential(*_convnext()),
    "unet": lambda: nn.Sequential(*_u_net(), _conv(16, 1, 1)),
    "resnet18": lambda: _as_exported(models.resnet18()),
    "resnet50": lambda: _as_exported(models.resnet50()),
    # At 224x224, its adaptive pool changes nothing.
    "alexnet": lambda: _as_exported(models.alexnet(), "avgpool"),
    "go": _go_policy,
    "mobilenet_v2": lambda: nn.Sequential(*_mobilenet_v2()),
    "digits": lambda: nn.Sequential(*_digits()),
    "photos": lambda: nn.Sequential(*_photos()),
}


def _with_zero_weights(network: str) -> nn.Sequential:
    with setting(budget=sys.maxsize):
        return NETWORKS[network]()


def flops(network: str, shape: tuple[int, ...]) -> int:
    """The FLOPs of one forward pass by direct sums."""
    return _with_zero_weights(network).summary(shape).flops


def build(network: str) -> nn.Sequential:
    """A network with random weights that keep its activations near unit size. The same in every process."""
    model = _with_zero_weights(network)
    blocks = [layer for _, layer in model.named_layers() if isinstance(layer, nn.Residual)]
    on_branches = {parameter for block in blocks for layer in block for parameter in layer.parameters()}
    state = {key: np.ones_like(array) for key, array in model.state_dict().items() if key.endswith("running_var")}
    for key, parameter in model.named_parameters().items():
        values = np.random.default_rng(zlib.crc32(key.encode())).random(parameter.shape, np.float32)
        values -= 0.5
        if values.ndim == 1:
            values /= 5
            values += key.endswith("weight")
        else:
            # He's scale, but less on a residual branch, whose variance adds to the trunk's in every block.
            values *= math.sqrt(24 / values[0].size) * (0.6 if parameter in on_branches else 1)
        state[key] = values
    return model.load_state_dict(state, strict=False)


def targets(network: str, shape: tuple[int, ...]) -> np.ndarray:
    """The classes of a training batch or, for the U-Net, its masks, which go with a Dice loss."""
    if network != "unet":
        return np.arange(shape[0]) % 10
    return (np.indices((shape[0], 1, *shape[2:])).sum(0) // 8 % 2).astype(np.float32)
