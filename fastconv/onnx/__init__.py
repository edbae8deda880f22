"""Run ONNX models. This needs the ``onnx`` package: ``pip install onnx``."""

from fastconv.onnx.loading import Model, UnsupportedModelError, load

__all__ = ["Model", "UnsupportedModelError", "load"]
