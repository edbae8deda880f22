"""Well-known PyTorch models with random weights, for the benchmark and the tests of `torch.compile`.

They need ``pip install huggingface_hub pillow`` and ``pip install --no-deps timm monai segmentation-models-pytorch``.
"""

import importlib
import sys
from unittest import mock

import torch
from torch import nn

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
