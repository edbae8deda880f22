"""The models from PyTorch that the onnx package holds as files. Its newest versions have none."""

import pathlib

import numpy as np
import pytest
from onnx_models import onnx

from fastconv.onnx import load

FOLDERS = sorted(pathlib.Path(onnx.__file__).parent.glob("backend/test/data/pytorch-*/test_*"))


def tensors(folder, kind):
    return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in sorted(folder.glob(f"*_0/{kind}_*.pb"))]


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_model(folder):
    results = load(folder / "model.onnx")(*tensors(folder, "input"))
    results = results if isinstance(results, tuple) else [results]
    for actual, expected in zip(results, tensors(folder, "output"), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-7, strict=True)
