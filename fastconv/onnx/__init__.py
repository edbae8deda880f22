"""Run ONNX models. This needs the ``onnx`` package: ``pip install onnx``."""

from fastconv.onnx.loading import UnsupportedModelError, load

__all__ = ["UnsupportedModelError", "load"]
