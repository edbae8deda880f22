"""The example for the autograd package."""

import runpy
from pathlib import Path

import numpy as np
import pytest

test_util = pytest.importorskip("autograd.test_util")
EXAMPLE = str(Path(__file__).parents[2] / "examples" / "numpy_autograd.py")


@pytest.mark.parametrize("options", [{}, {"stride": 2, "padding": "same", "padding_mode": "reflect"}])
def test_gradients_agree_with_finite_differences(options):
    example = runpy.run_path(EXAMPLE)

    def layer(arrays):
        return example["max_pool2d"](example["conv2d"](*arrays, **options), 2, stride=1)

    np.random.seed(0)  # noqa: NPY002 (autograd draws its directions from the global generator)
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in [(2, 3, 7, 8), (4, 3, 3, 3), 4]]
    test_util.check_grads(layer, modes=["rev"], order=1)(arrays)


def test_the_example_recovers_the_filter(capsys):
    example = runpy.run_path(EXAMPLE, run_name="__main__")
    np.testing.assert_allclose(example["weight"], example["hidden"], atol=1e-6)
    assert "largest error" in capsys.readouterr().out
