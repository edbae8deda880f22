"""The main job, for an installed package with nothing but its own dependencies."""

import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import fastconv as fc

assert Path(fc.__file__).is_relative_to(sys.prefix), f"{fc.__file__} is not the installed package"
random = np.random.default_rng(0)
images, weight = random.standard_normal((2, 32, 30, 30)), random.standard_normal((48, 32, 3, 3))
expected = np.einsum("bcyxij,ocij->boyx", sliding_window_view(images, (3, 3), (2, 3)), weight)
for dtype, tolerance in [(np.float32, 1e-5), (np.float64, 1e-13)]:
    features = fc.conv2d(images.astype(dtype), weight.astype(dtype))
    np.testing.assert_allclose(features, expected, rtol=0, atol=tolerance * np.abs(expected).max())
    np.testing.assert_array_equal(fc.max_pool2d(features, 2), features.reshape(2, 48, 14, 2, 14, 2).max((3, 5)))
print(f"conv2d and max_pool2d are right in {Path(fc.__file__).parent}")
