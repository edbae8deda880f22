"""Layers, losses, optimisers and model files: enough to train a convolutional network, with PyTorch's names."""

from fastconv.nn._batches import InputFormat
from fastconv.nn._context import manual_seed
from fastconv.nn.activations import (
    GELU,
    Hardsigmoid,
    Hardswish,
    LeakyReLU,
    Mish,
    ReLU,
    ReLU6,
    Sigmoid,
    SiLU,
    Softmax,
    Tanh,
)
from fastconv.nn.containers import Concat, Heads, Residual, Sequential
from fastconv.nn.files import load, load_optimizer, read_weights, save
from fastconv.nn.fitting import History, evaluate, fit
from fastconv.nn.layer import Layer
from fastconv.nn.losses import binary_cross_entropy, binary_cross_entropy_with_logits, cross_entropy, mse_loss
from fastconv.nn.metrics import Score
from fastconv.nn.normalization import BatchNorm1d, BatchNorm2d, BatchNorm3d, Standardize
from fastconv.nn.optimizers import SGD, Adam, AdamW, CosineDecay, Optimizer
from fastconv.nn.parameter import Parameter
from fastconv.nn.pooling import (
    AdaptiveAvgPool1d,
    AdaptiveAvgPool2d,
    AdaptiveAvgPool3d,
    AvgPool1d,
    AvgPool2d,
    AvgPool3d,
    MaxPool1d,
    MaxPool2d,
    MaxPool3d,
)
from fastconv.nn.shaping import Dropout, Flatten, Identity, Upsample
from fastconv.nn.training import train_step
from fastconv.nn.weighted import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d, Linear

__all__ = [
    "GELU",
    "SGD",
    "Adam",
    "AdamW",
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Concat",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineDecay",
    "Dropout",
    "Flatten",
    "Hardsigmoid",
    "Hardswish",
    "Heads",
    "History",
    "Identity",
    "InputFormat",
    "Layer",
    "LeakyReLU",
    "Linear",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
    "Mish",
    "Optimizer",
    "Parameter",
    "ReLU",
    "ReLU6",
    "Residual",
    "Score",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Standardize",
    "Tanh",
    "Upsample",
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "evaluate",
    "fit",
    "load",
    "load_optimizer",
    "manual_seed",
    "mse_loss",
    "read_weights",
    "save",
    "train_step",
]
