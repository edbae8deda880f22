"""The benchmarks' networks, each written once as a list of layers with PyTorch's names and arguments.

The ones for inference have their batch norm folded in, as exporters leave it: a convolution with a bias.
"""

import math
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

Layer = tuple[Any, ...]
RELU, RELU6, FLATTEN, HALVE = ("ReLU",), ("ReLU6",), ("Flatten",), ("MaxPool2d", 2, 2, 0)
# Slow enough that the one batch is not learnt by heart, which would leave denormal gradients.
SGD_SETTINGS: dict[str, Any] = {"lr": 1e-4, "momentum": 0.9}


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1) -> Layer:
    return ("Conv2d", inputs, outputs, kernel, stride, kernel // 2, 1, groups)


def _classifier(channels: int) -> list[Layer]:
    return [("AdaptiveAvgPool2d", 1), FLATTEN, ("Linear", channels, 1000)]


def _resnet(depths: list[int], expansion: int) -> Iterator[Layer]:
    yield from (_conv(3, 64, 7, 2), RELU, ("MaxPool2d", 3, 2, 1))
    channels = 64
    for stage, depth in enumerate(depths):
        for block in range(depth):
            width, stride = 64 << stage, 2 if stage and not block else 1
            outputs = width * expansion
            if expansion == 1:
                body = [_conv(channels, width, 3, stride), RELU, _conv(width, width, 3)]
            else:
                body = [_conv(channels, width, 1), RELU, _conv(width, width, 3, stride), RELU, _conv(width, outputs, 1)]
            yield from (("Residual", body, [_conv(channels, outputs, 1, stride)] if channels != outputs else []), RELU)
            channels = outputs
    yield from _classifier(channels)


def _alexnet() -> Iterator[Layer]:
    pool = ("MaxPool2d", 3, 2, 0)
    yield from (("Conv2d", 3, 64, 11, 4, 2, 1, 1), RELU, pool, _conv(64, 192, 5), RELU, pool)
    yield from (_conv(192, 384, 3), RELU, _conv(384, 256, 3), RELU, _conv(256, 256, 3), RELU, pool, FLATTEN)
    yield from (("Linear", 9216, 4096), RELU, ("Linear", 4096, 4096), RELU, ("Linear", 4096, 1000))


def _go_tower() -> Iterator[Layer]:
    yield from (_conv(17, 256, 3), RELU)
    yield from [("Residual", [_conv(256, 256, 3), RELU, _conv(256, 256, 3)], []), RELU] * 19
    yield from (_conv(256, 2, 1), RELU, FLATTEN, ("Linear", 2 * 361, 362))


def _mobilenet_v2() -> Iterator[Layer]:
    yield from (_conv(3, 32, 3, 2), RELU6, _conv(32, 32, 3, groups=32), RELU6, _conv(32, 16, 1))
    channels = 16
    for outputs, depth, stride in [(24, 2, 2), (32, 3, 2), (64, 4, 2), (96, 3, 1), (160, 3, 2), (320, 1, 1)]:
        for block in range(depth):
            wide = 6 * channels
            depthwise = _conv(wide, wide, 3, 1 if block else stride, wide)
            body = [_conv(channels, wide, 1), RELU6, depthwise, RELU6, _conv(wide, outputs, 1)]
            yield from [("Residual", body, [])] if block else body
            channels = outputs
    yield from (_conv(320, 1280, 1), RELU6, *_classifier(1280))


def _digits() -> Iterator[Layer]:
    yield from (_conv(1, 32, 3), RELU, HALVE, _conv(32, 64, 3), RELU, HALVE)
    yield from (FLATTEN, ("Linear", 64 * 7 * 7, 128), RELU, ("Linear", 128, 10))


def _photos() -> Iterator[Layer]:
    for inputs, outputs in [(3, 64), (64, 128), (128, 256)]:
        norm = ("BatchNorm2d", outputs)
        yield from (_conv(inputs, outputs, 3), norm, RELU, _conv(outputs, outputs, 3), norm, RELU, HALVE)
    yield from (FLATTEN, ("Linear", 256 * 4 * 4, 10))


NETWORKS = {
    "resnet18": list(_resnet([2, 2, 2, 2], 1)),
    "resnet50": list(_resnet([3, 4, 6, 3], 4)),
    "alexnet": list(_alexnet()),
    "go": list(_go_tower()),
    "mobilenet_v2": list(_mobilenet_v2()),
    "digits": list(_digits()),
    "photos": list(_photos()),
}


def flops(network: str, shape: tuple[int, ...]) -> int:
    """The FLOPs of one forward pass by direct sums."""

    def count(layers: list[Layer], sizes: np.ndarray) -> tuple[int, np.ndarray]:
        total = 0
        for name, *arguments in layers:
            if name == "Residual":
                (body, after), (shortcut, _) = (count(branch, sizes) for branch in arguments)
                total, sizes = total + body + shortcut, after
            elif name in ("Conv2d", "MaxPool2d"):
                kernel, stride, padding = arguments[2:5] if name == "Conv2d" else arguments
                sizes = (sizes + 2 * padding - kernel) // stride + 1
            if name in ("Conv2d", "Linear"):
                total += math.prod(weight_shape(name, arguments)) * (int(sizes.prod()) if name == "Conv2d" else 1)
        return total, sizes

    return 2 * shape[0] * count(NETWORKS[network], np.array(shape[2:]))[0]


def weight_shape(name: str, arguments: list[int]) -> tuple[int, ...]:
    """The shape of a Linear or Conv2d layer's weights."""
    if name == "Linear":
        return arguments[1], arguments[0]
    return arguments[1], arguments[0] // arguments[-1], arguments[2], arguments[2]


def parameter(key: str, shape: tuple[int, ...]) -> np.ndarray:
    """The random values of the weight or bias with this ``state_dict`` key. They keep activations near unit size."""
    values = np.random.default_rng(zlib.crc32(key.encode())).random(shape, np.float32)
    values -= 0.5
    if len(shape) == 1:
        return values / 5 + key.endswith("weight")
    # He's scale, but less on a residual branch, whose variance adds to the trunk's in every block.
    values *= math.sqrt(24 / values[0].size) * (0.6 if "body" in key else 1)
    return values


def labels(batch: int) -> np.ndarray:
    """The classes of a training batch."""
    return np.arange(batch) % 10


def build(network: str, nn: Any, convert: Any = np.asarray, residual: Any = None) -> Any:
    """A network with its weights, made of `fastconv.nn` or `torch.nn`. `convert` makes that library's arrays."""

    def sequence(layers: list[Layer]) -> Any:
        return nn.Sequential(*(make(*layer) for layer in layers))

    def make(name: str, *arguments: Any) -> Any:
        return residual(*map(sequence, arguments)) if name == "Residual" else getattr(nn, name)(*arguments)

    model = sequence(NETWORKS[network])
    state = dict(model.state_dict())
    for key, value in state.items():
        if key.endswith(("weight", "bias")):
            state[key] = convert(parameter(key, tuple(value.shape)))
    model.load_state_dict(state)
    return model
