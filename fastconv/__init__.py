"""Fast convolution, pooling and their gradients on the CPU, for NumPy."""

import importlib
from typing import Any

from fastconv._runtime import get_num_threads, set_num_threads, show_config, threads

__all__ = ["get_num_threads", "set_num_threads", "show_config", "threads"]

_SUBMODULES = ("models", "ndimage", "nn", "onnx", "plot", "signal", "torch")


def __getattr__(name: str) -> Any:
    # Imported on first use, which keeps `import fastconv` quick and the extras optional.
    if name in _SUBMODULES:
        return importlib.import_module(f"fastconv.{name}")
    if name == "filter2d":
        return importlib.import_module("fastconv.filters").filter2d
    raise AttributeError(f"module 'fastconv' has no attribute {name!r}")
