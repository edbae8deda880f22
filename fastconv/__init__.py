"""Fast convolution, pooling and their gradients on the CPU, for NumPy."""

import importlib
from typing import TYPE_CHECKING, Any

from fastconv._core.binding import unpinned as _unpinned

try:
    with _unpinned():  # this loads OpenMP
        importlib.import_module("fastconv._core.parallel")
except ModuleNotFoundError as error:
    raise ImportError(
        f"fastconv was imported from the source folder {__path__[0]}, which is not built. "
        "Start Python in another folder to use the installed package, or build this one with `pip install -e .`"
    ) from error

from fastconv._conv.backward import Gradients
from fastconv._conv.convolution import Convolution, Explanation
from fastconv._conv.functions import (
    conv1d,
    conv1d_backward,
    conv2d,
    conv2d_backward,
    conv3d,
    conv3d_backward,
    conv_transpose1d,
    conv_transpose1d_backward,
    conv_transpose2d,
    conv_transpose2d_backward,
    conv_transpose3d,
    conv_transpose3d_backward,
)
from fastconv._conv.shapes import conv_output_shape, conv_transpose_output_shape, pool_output_shape
from fastconv._core.runtime import get_num_threads, set_num_threads, show_config, threads
from fastconv._pool.functions import (
    adaptive_avg_pool1d,
    adaptive_avg_pool1d_backward,
    adaptive_avg_pool2d,
    adaptive_avg_pool2d_backward,
    adaptive_avg_pool3d,
    adaptive_avg_pool3d_backward,
    adaptive_max_pool1d,
    adaptive_max_pool1d_backward,
    adaptive_max_pool2d,
    adaptive_max_pool2d_backward,
    adaptive_max_pool3d,
    adaptive_max_pool3d_backward,
    avg_pool1d,
    avg_pool1d_backward,
    avg_pool2d,
    avg_pool2d_backward,
    avg_pool3d,
    avg_pool3d_backward,
    max_pool1d,
    max_pool1d_backward,
    max_pool2d,
    max_pool2d_backward,
    max_pool3d,
    max_pool3d_backward,
)

if TYPE_CHECKING:
    from fastconv import models as models
    from fastconv import ndimage as ndimage
    from fastconv import nn as nn
    from fastconv import onnx as onnx
    from fastconv import plot as plot
    from fastconv import signal as signal
    from fastconv._ops.classes import one_hot as one_hot
    from fastconv._ops.classes import softmax as softmax
    from fastconv._patch import patch_scipy as patch_scipy
    from fastconv.filters import filter2d as filter2d

__all__ = [
    "Convolution",
    "Explanation",
    "Gradients",
    "adaptive_avg_pool1d",
    "adaptive_avg_pool1d_backward",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool2d_backward",
    "adaptive_avg_pool3d",
    "adaptive_avg_pool3d_backward",
    "adaptive_max_pool1d",
    "adaptive_max_pool1d_backward",
    "adaptive_max_pool2d",
    "adaptive_max_pool2d_backward",
    "adaptive_max_pool3d",
    "adaptive_max_pool3d_backward",
    "avg_pool1d",
    "avg_pool1d_backward",
    "avg_pool2d",
    "avg_pool2d_backward",
    "avg_pool3d",
    "avg_pool3d_backward",
    "conv1d",
    "conv1d_backward",
    "conv2d",
    "conv2d_backward",
    "conv3d",
    "conv3d_backward",
    "conv_output_shape",
    "conv_transpose1d",
    "conv_transpose1d_backward",
    "conv_transpose2d",
    "conv_transpose2d_backward",
    "conv_transpose3d",
    "conv_transpose3d_backward",
    "conv_transpose_output_shape",
    "get_num_threads",
    "max_pool1d",
    "max_pool1d_backward",
    "max_pool2d",
    "max_pool2d_backward",
    "max_pool3d",
    "max_pool3d_backward",
    "pool_output_shape",
    "set_num_threads",
    "show_config",
    "threads",
]

_SUBMODULES = ("models", "ndimage", "nn", "onnx", "plot", "signal", "torch")
_LATER_FUNCTIONS = {
    "filter2d": "filters",
    "one_hot": "_ops.classes",
    "patch_scipy": "_patch",
    "softmax": "_ops.classes",
}


def __getattr__(name: str) -> Any:
    # Imported on first use, which keeps `import fastconv` quick and the extras optional.
    if name in _SUBMODULES:
        return importlib.import_module(f"fastconv.{name}")
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("fastconv")
    if name in _LATER_FUNCTIONS:
        return getattr(importlib.import_module(f"fastconv.{_LATER_FUNCTIONS[name]}"), name)
    raise AttributeError(f"module 'fastconv' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES, *_LATER_FUNCTIONS, "__version__"})
