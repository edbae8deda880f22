"""Well-known PyTorch models with random weights, for the benchmark and the tests of `torch.compile`.

They need ``pip install huggingface_hub pillow`` and ``pip install --no-deps timm monai segmentation-models-pytorch``.
"""

import importlib
import sys
from unittest import mock

import torch
from torch import nn

from fastconv.bench import networks, pytorch

_STAND_INS = "datasets models models.densenet models.feature_extraction models.resnet models.vgg ops ops.misc utils"
_STAND_INS += " transforms transforms.functional"


class _StandIn:
    """A module in which every name is a class, because the packages derive from some."""

    __path__ = ()
    InterpolationMode = mock.Mock()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self if name.islower() and name in _STAND_INS.split() else type(name, (nn.Module,), {})


def imported(name):
    """The packages import torchvision, which none of these models uses and which may not fit this PyTorch."""
    names = ["torchvision", *(f"torchvision.{part}" for part in _STAND_INS.split())]
    missing = [] if "torchvision" in sys.modules else names
    sys.modules.update(dict.fromkeys(missing, _StandIn()))
    try:
        return importlib.import_module(name)
    finally:
        for module in missing:
            del sys.modules[module]


def timm(name, **options):
    return imported("timm").create_model(name, **options)


def segmenter(kind, encoder, **options):
    return getattr(imported("segmentation_models_pytorch"), kind)(f"tu-{encoder}", encoder_weights=None, **options)


def monai(kind, *arguments, **options):
    return getattr(importlib.import_module("monai.networks.nets"), kind)(*arguments, **options)


def modern(name):
    """From the suite of that name in ``fastconv bench``."""
    return pytorch.translated(networks.build(name))


@torch.no_grad()
def calibrated(model, batch):
    """In evaluation mode, with no branch that starts at zero and with the batch's statistics in its batch norms."""
    for name, parameter in model.named_parameters():
        if name.endswith(("weight", "gamma", "gain")) and parameter.min() == parameter.max():
            parameter.uniform_(0.3, 0.8)
    norms = [layer for layer in model.eval().modules() if isinstance(layer, nn.modules.batchnorm._BatchNorm)]
    momenta = [norm.momentum for norm in norms]
    for norm in norms:
        norm.train().momentum = 1.0
    model(batch)
    for norm, momentum in zip(norms, momenta, strict=True):
        norm.momentum = momentum
        norm.running_var += 0.1 * norm.running_var.mean()
    return model.eval()


class Skip(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def style_transfer():
    """Johnson's network."""

    def layer(inputs, outputs, kernel=3, stride=1):
        convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, padding_mode="reflect")
        return nn.Sequential(convolution, nn.InstanceNorm2d(outputs, affine=True), nn.ReLU())

    blocks = [Skip(layer(128, 128), layer(128, 128)[:2]) for _ in range(5)]
    decoder = [nn.Upsample(scale_factor=2), layer(128, 64), nn.Upsample(scale_factor=2), layer(64, 32)]
    encoder = [layer(3, 32, 9), layer(32, 64, 3, 2), layer(64, 128, 3, 2)]
    return nn.Sequential(*encoder, *blocks, *decoder, layer(32, 3, 9)[0])


def _silu_layer(inputs, outputs, kernel=3, stride=1):
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class CrossStage(nn.Module):
    def __init__(self, inputs, outputs, depth=1, block=nn.Sequential):
        super().__init__()
        half = outputs // 2
        self.split, self.join = _silu_layer(inputs, outputs, 1), _silu_layer((2 + depth) * half, outputs, 1)
        self.blocks = nn.ModuleList(block(_silu_layer(half, half), _silu_layer(half, half)) for _ in range(depth))

    def forward(self, x):
        branches = [*self.split(x).chunk(2, 1)]
        for block in self.blocks:
            branches += [block(branches[-1])]
        return self.join(torch.cat(branches, 1))


class Detector(nn.Module):
    """YOLOv8n's layers, without the decoding of boxes."""

    def __init__(self):
        super().__init__()
        widths, depths = (16, 32, 64, 128, 256), (1, 2, 2, 1)
        self.stem, self.squeeze, self.mix = _silu_layer(3, 16, 3, 2), _silu_layer(256, 128, 1), _silu_layer(512, 256, 1)
        self.stages = nn.ModuleList(
            nn.Sequential(_silu_layer(width // 2, width, 3, 2), CrossStage(width, width, depth, Skip))
            for width, depth in zip(widths[1:], depths, strict=True)
        )
        self.upward = nn.ModuleList(CrossStage(3 * width, width) for width in (128, 64))
        self.strided = nn.ModuleList(_silu_layer(width, width, 3, 2) for width in (64, 128))
        self.downward = nn.ModuleList(CrossStage(3 * width, 2 * width) for width in (64, 128))
        self.heads = nn.ModuleList(
            nn.Sequential(_silu_layer(width, count), _silu_layer(count, count), nn.Conv2d(count, count, 1))
            for width in widths[2:]
            for count in (64, 80)
        )

    def forward(self, x):
        maps = [self.stem(x)]
        for stage in self.stages:
            maps.append(stage(maps[-1]))
        maps, pooled = maps[2:], [self.squeeze(maps[-1])]
        for _ in range(3):
            pooled.append(nn.functional.max_pool2d(pooled[-1], 5, 1, 2))
        maps[2] = self.mix(torch.cat(pooled, 1))
        for level, stage in zip((1, 0), self.upward, strict=True):
            maps[level] = stage(torch.cat([nn.functional.interpolate(maps[level + 1], scale_factor=2), maps[level]], 1))
        for level in (0, 1):
            maps[level + 1] = self.downward[level](torch.cat([self.strided[level](maps[level]), maps[level + 1]], 1))
        results = [head(maps[index // 2]).flatten(2) for index, head in enumerate(self.heads)]
        return torch.cat([torch.cat(results[::2], 2), torch.cat(results[1::2], 2).sigmoid()], 1)
