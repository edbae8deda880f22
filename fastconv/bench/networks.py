"""The benchmarks' networks, as `fastconv.nn` models. The ONNX and PyTorch forms are translated from these."""

import math
import sys
import zlib
from collections.abc import Callable, Iterator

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


NETWORKS: dict[str, Callable[[], nn.Sequential]] = {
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
    state = {}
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


def labels(batch: int) -> np.ndarray:
    """The classes of a training batch."""
    return np.arange(batch) % 10
