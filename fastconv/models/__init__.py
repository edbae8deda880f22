"""Well-known networks, built from `fastconv.nn`. ResNet and AlexNet have the ``state_dict`` keys of torchvision."""

import json
import math
import os
import pickle
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fastconv import nn
from fastconv._core.geometry import whole_number
from fastconv.models._timm import Config
from fastconv.nn._context import setting
from fastconv.nn._modes import evaluating_until_trained

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "alexnet",
    "alphago_zero",
    "imagenet_classes",
    "input_statistics",
    "lenet",
    "pretrained",
    "resnet18",
    "resnet34",
    "resnet50",
]

#: ImageNet models take RGB values from 0 to 1, less this mean and divided by this deviation.
IMAGENET_MEAN, IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)

Weights = str | os.PathLike[str] | None
_MOST_CONFIG_BYTES = 16 << 20
_RESNETS: dict[str, dict[str, Any]] = {
    "resnet18": {"depths": (2, 2, 2, 2), "bottleneck": False},
    "resnet34": {"depths": (3, 4, 6, 3), "bottleneck": False},
    "resnet50": {"depths": (3, 4, 6, 3), "bottleneck": True},
}


def lenet(num_classes: int = 10) -> nn.Sequential:
    """LeNet-5 for images of shape (1, 28, 28), in today's form, with ReLU and max pooling."""
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, num_classes)),
    )


def _alexnet(classes: int) -> nn.Sequential:
    features = nn.Sequential(
        *(nn.Conv2d(3, 64, 11, stride=4, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(64, 192, 5, padding=2), nn.ReLU(), nn.MaxPool2d(3, 2)),
        *(nn.Conv2d(192, 384, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(384, 256, 3, padding=1), nn.ReLU()),
        *(nn.Conv2d(256, 256, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2)),
    )
    classifier = nn.Sequential(
        *(nn.Dropout(), nn.Linear(9216, 4096), nn.ReLU()),
        *(nn.Dropout(), nn.Linear(4096, 4096), nn.ReLU()),
        nn.Linear(4096, classes),
    )
    return nn.Sequential(
        features=features, avgpool=nn.AdaptiveAvgPool2d(6), flatten=nn.Flatten(), classifier=classifier
    )


def _normalized(
    inputs: int, outputs: int, kernel: int, stride: int = 1, dilation: int = 1
) -> tuple[nn.Layer, nn.Layer]:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2 * dilation, dilation, bias=False)
    return convolution, nn.BatchNorm2d(outputs)


def _block(
    inputs: int,
    width: int,
    stride: int = 1,
    bottleneck: bool = False,
    dilations: tuple[int, int] = (1, 1),
    activation: Callable[[], nn.Layer] = nn.ReLU,
) -> nn.Residual:
    """A residual block, without the activation after its sum. Its first and second 3x3 layers have the `dilations`."""
    convolutions = [(inputs, width, 3, stride, dilations[0]), (width, width, 3, 1, dilations[1])]
    if bottleneck:
        convolutions = [(inputs, width, 1, 1, 1), (width, width, 3, stride, dilations[0]), (width, 4 * width, 1, 1, 1)]
    layers: dict[str, nn.Layer] = {}
    for number, arguments in enumerate(convolutions, 1):
        layers[f"conv{number}"], layers[f"bn{number}"] = _normalized(*arguments)
        if number < len(convolutions):
            layers[f"relu{number}"] = activation()
    outputs = convolutions[-1][1]
    shortcut = None if (inputs, stride) == (outputs, 1) else nn.Sequential(*_normalized(inputs, outputs, 1, stride))
    return nn.Residual(shortcut=shortcut, **layers)


def _stage(blocks: list[nn.Residual], activation: Callable[[], nn.Layer] = nn.ReLU) -> nn.Sequential:
    layers: dict[str, nn.Layer] = {}
    for index, block in enumerate(blocks):
        layers[str(index)], layers[f"relu{index}"] = block, activation()
    return nn.Sequential(**layers)


def _resnet(
    classes: int,
    depths: Sequence[int],
    bottleneck: bool,
    channels: int = 3,
    output_stride: int = 32,
    activation: Callable[[], nn.Layer] = nn.ReLU,
    dropout: float = 0,
) -> nn.Sequential:
    conv1, bn1 = _normalized(channels, 64, 7, 2)
    layers = {"conv1": conv1, "bn1": bn1, "relu": activation(), "maxpool": nn.MaxPool2d(3, 2, 1)}
    channels, dilation = 64, 1
    for stage, depth in enumerate(depths):
        width, previous = 64 << stage, dilation
        # Once the maps have shrunk by `output_stride`, a stage doubles the dilation in place of its stride.
        dilation = max((4 << stage) // int(output_stride), 1)
        stride = 2 if stage and dilation == 1 else 1
        first = _block(channels, width, stride, bottleneck, (previous, dilation), activation)
        channels = 4 * width if bottleneck else width
        others = [_block(channels, width, 1, bottleneck, (dilation, dilation), activation) for _ in range(1, depth)]
        layers[f"layer{stage + 1}"] = _stage([first, *others], activation)
    layers |= {"avgpool": nn.AdaptiveAvgPool2d(1), "flatten": nn.Flatten()}
    if dropout:
        layers["dropout"] = nn.Dropout(dropout)
    return nn.Sequential(**layers, fc=nn.Linear(channels, classes))


def _located(source: str | os.PathLike[str], file: str) -> Path:
    """A file in a folder, or in a repository on the Hugging Face hub, which is asked only if it is not in the cache."""
    name = os.fspath(source)
    if os.path.isdir(name):
        if not Path(name, file).exists():
            raise FileNotFoundError(f"the folder {name} has no {file}")
        return Path(name, file)
    if os.path.isfile(name):
        raise NotADirectoryError(f"{name} is a file; give a folder or a hub name that has a {file}")
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) or name.endswith((".safetensors", ".pth", ".pt")):
        raise FileNotFoundError(f"{name} is not a file, a folder, or a hub name such as timm/resnet18.a1_in1k")
    try:
        import huggingface_hub
    except ImportError as error:
        raise ImportError(f"{name} is no folder, and the hub needs a package: pip install huggingface_hub") from error
    from huggingface_hub.utils import EntryNotFoundError, LocalEntryNotFoundError

    cached = huggingface_hub.try_to_load_from_cache(name, file)
    if cached is huggingface_hub._CACHED_NO_EXIST:
        raise FileNotFoundError(f"{name} on the hub has no {file}")
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(name, file))
    except Exception as error:  # Its errors and those of its HTTP client have no common base.
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            raise FileNotFoundError(f"{name} on the hub has no {file}") from error
        reason = str(error).strip().partition("\n")[0]
        raise OSError(f"{name} is no folder, and its {file} cannot be fetched from the hub: {reason}") from error


def _entries(source: str | os.PathLike[str]) -> dict[str, Any]:
    path = _located(source, "config.json")
    if path.stat().st_size > _MOST_CONFIG_BYTES:
        raise ValueError(f"{path} is larger than {_MOST_CONFIG_BYTES >> 20} MiB")
    try:
        return {**json.loads(path.read_bytes())}
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"config.json of {os.fspath(source)} is not JSON that holds an object: {error}") from error


def _config(source: str | os.PathLike[str]) -> Config:
    entries = _entries(source)
    if "architecture" not in entries:
        raise ValueError(f'config.json of {os.fspath(source)} has no "architecture", so it is not in timm\'s layout')
    return Config(entries, os.fspath(source))


def _config_of_weights(weights: str | os.PathLike[str]) -> Config | None:
    """The configuration that comes with them, if any. Weights alone do not tell networks of the same shapes apart."""
    if os.path.isfile(weights):
        if Path(weights).stem not in ("model", "pytorch_model"):
            return None
        weights = Path(weights).parent
    try:
        entries = _entries(weights)
    except FileNotFoundError:
        return None
    return Config(entries, os.fspath(weights)) if "architecture" in entries else None


def _read(weights: str | os.PathLike[str]) -> Mapping[str, Any]:
    path = Path(weights) if os.path.isfile(weights) else _located(weights, "model.safetensors")
    if path.suffix.lower() not in (".pth", ".pt"):
        return nn.read_weights(path)
    try:
        import torch
    except ImportError as error:
        raise ImportError(f"only PyTorch can read {path}; install it, or give a .safetensors file") from error
    try:
        return dict(torch.load(path, "cpu", weights_only=True))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, OSError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or holds something other than a state_dict") from error


def _classifier(architecture: str, num_classes: int | None, weights: Weights) -> nn.Sequential:
    if isinstance(num_classes, str | os.PathLike):
        raise TypeError(f"the first argument is num_classes; pass weights={os.fspath(num_classes)!r}")
    build: Callable[..., nn.Sequential]
    build, head = (_resnet, "fc") if architecture in _RESNETS else (_alexnet, "classifier.6")
    options = _RESNETS.get(architecture, {})
    if weights is None:
        return build(1000 if num_classes is None else whole_number(num_classes, "num_classes", 1), **options)
    config = _config_of_weights(weights)
    if config and config.architecture != architecture:
        found = f"by its config.json, {config.source} is a {config.architecture:.80}"
        raise ValueError(f"{found}, so it holds the weights of another network than {architecture}")
    if config and architecture in _RESNETS:
        options = options | config.resnet_options()
    state = _read(weights)
    classes = math.prod(np.shape(state.get(f"{head}.bias", [])))
    if config:
        config.check_classes(classes)
    if not classes:
        raise ValueError(f"{os.fspath(weights)} has no {head}.bias, so it holds the weights of another network")
    # Random weights would only be overwritten. The slack lets `load_state_dict` name what a wrong file lacks.
    with setting(budget=sum(math.prod(np.shape(values)) for values in state.values()) + (1 << 26)):
        model = build(classes, **options)
    model.load_state_dict(state)
    if num_classes not in (None, classes):
        model[head] = nn.Linear(model[head].in_features, num_classes)  # type: ignore[arg-type]
    return evaluating_until_trained(model)


def alexnet(num_classes: int | None = None, weights: Weights = None) -> nn.Sequential:
    """AlexNet as torchvision has it, for RGB images of at least 63x63 pixels. `resnet18` describes the arguments."""
    return _classifier("alexnet", num_classes, weights)


def resnet18(num_classes: int | None = None, weights: Weights = None) -> nn.Sequential:
    """ResNet-18, for RGB images.

    Parameters
    ----------
    num_classes : int, optional
        By default that of the weights, or 1000. If it differs from the weights', the last layer is new.
    weights : str or path, optional
        A hub name such as "timm/resnet18.a1_in1k", a folder with a model.safetensors, or a .safetensors or .pth file.
        A config.json in timm's layout that comes with them is honoured, as by `pretrained`.
        With weights, the model comes in evaluation mode.
    """
    return _classifier("resnet18", num_classes, weights)


def resnet34(num_classes: int | None = None, weights: Weights = None) -> nn.Sequential:
    """ResNet-34. `resnet18` describes the arguments."""
    return _classifier("resnet34", num_classes, weights)


def resnet50(num_classes: int | None = None, weights: Weights = None) -> nn.Sequential:
    """ResNet-50, with the stride in each block's 3x3 convolution. `resnet18` describes the arguments."""
    return _classifier("resnet50", num_classes, weights)


def pretrained(source: str | os.PathLike[str], num_classes: int | None = None) -> nn.Sequential:
    """The ResNet that a hub name or a folder holds in timm's layout: a config.json and a model.safetensors.

    An option or a weight that this network cannot honour raises a ValueError that names it.
    """
    architecture = _config(source).architecture
    if architecture not in _RESNETS:
        raise ValueError(f"{os.fspath(source)} is a {architecture:.80}, and fastconv.models has {', '.join(_RESNETS)}")
    return _classifier(architecture, num_classes, source)


def input_statistics(source: str | os.PathLike[str]) -> tuple[list[float], list[float]]:
    """The mean and the deviation by which the input of ``pretrained(source)``, from 0 to 1, must be standardised."""
    config = _config(source)
    return config.per_channel("mean", IMAGENET_MEAN), config.per_channel("std", IMAGENET_STD)


def imagenet_classes(source: str | os.PathLike[str] = "microsoft/resnet-50") -> list[str]:
    """The names of ImageNet's 1000 classes, from the "id2label" in the config.json of a hub name or a folder."""
    names = _entries(source).get("id2label")
    if not isinstance(names, dict) or names.keys() != set(map(str, range(len(names)))):
        raise ValueError(f'"id2label" in config.json of {os.fspath(source)} must name the classes from "0" on')
    return [str(names[str(index)]) for index in range(len(names))]


def alphago_zero(blocks: int = 19, channels: int = 256, board_size: int = 19, planes: int = 17) -> nn.Sequential:
    """AlphaGo Zero's residual tower, for positions of shape (planes, board_size, board_size).

    It gives two outputs: the logits of each move and of passing, and the position's value, from -1 to 1.

    Examples
    --------
    >>> import numpy as np
    >>> from fastconv import models
    >>> policy, value = models.alphago_zero(blocks=2, channels=16, board_size=9).predict(np.zeros((4, 17, 9, 9)))
    >>> policy.shape, value.shape
    ((4, 82), (4, 1))
    """
    points = whole_number(board_size, "board_size", 1) ** 2
    policy = nn.Sequential(*_normalized(channels, 2, 1), nn.ReLU(), nn.Flatten(), nn.Linear(2 * points, points + 1))
    value = nn.Sequential(
        *(*_normalized(channels, 1, 1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(points, 256), nn.ReLU(), nn.Linear(256, 1), nn.Tanh()),
    )
    return nn.Sequential(
        stem=nn.Sequential(*_normalized(planes, channels, 3), nn.ReLU()),
        tower=_stage([_block(channels, channels) for _ in range(whole_number(blocks, "blocks", 0))]),
        heads=nn.Heads(policy=policy, value=value),
    )
