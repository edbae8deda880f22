"""Run ONNX models, and export those of `fastconv.nn`. This needs the ``onnx`` package: ``pip install onnx``."""

from fastconv.onnx.loading import Model, UnsupportedModelError, load
from fastconv.onnx.saving import export

__all__ = ["Model", "UnsupportedModelError", "export", "load"]
