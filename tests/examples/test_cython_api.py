"""The compiled API, from an extension that is built outside the package."""

import importlib.util
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import reference
from harness import assert_accurate

import fastconv as fc


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    pytest.importorskip("Cython")
    folder = tmp_path_factory.mktemp("extension")
    for name in ("setup.py", "video.pyx"):
        shutil.copy(Path(__file__).parents[2] / "examples" / "cython_extension" / name, folder)
    quick = os.environ | {"CFLAGS": "-O0"}
    subprocess.run([sys.executable, "setup.py", "-q", "build_ext", "-i"], cwd=folder, env=quick, check=True)
    specification = importlib.util.spec_from_file_location("video", next(folder.glob("video*.so")))
    module = importlib.util.module_from_spec(specification)
    specification.loader.exec_module(module)
    return module


@pytest.fixture
def arrays():
    random = np.random.default_rng(0)
    return [random.standard_normal(shape, np.float32) for shape in [(3, 32, 21, 19), (32, 32, 3, 3), 32]]


@pytest.mark.parametrize("algorithm", ["auto", "direct", "im2col", "winograd"])
def test_the_values_are_right_on_every_instruction_set(video, arrays, algorithm, instruction_set):
    frames, weight, bias = arrays
    convolution = fc.Convolution(weight, bias, padding=1, activation="relu", algorithm=algorithm)
    results = video.convolve_frames(convolution, frames, threads=2)
    assert_accurate(results, np.maximum(reference.conv(*arrays, padding=1), 0))
    np.testing.assert_array_equal(results, [convolution(frame) for frame in frames])


def test_transposed_and_channels_last(video, arrays):
    frames, weight, bias = arrays
    convolution = fc.Convolution(weight, bias, stride=2, transposed=True, data_format="channels_last")
    results = video.convolve_frames(convolution, np.moveaxis(frames, 1, -1).copy())
    assert_accurate(np.moveaxis(results, -1, 1), reference.conv_transpose(*arrays, stride=2))


def test_a_nan_stays_in_its_windows(video, arrays):
    frames, weight, _ = arrays
    frames[1, 5, 9, 9] = np.nan
    results = video.convolve_frames(fc.Convolution(weight, algorithm="winograd"), frames)
    assert np.isnan(results).sum() == 32 * 9


def test_threads_share_a_runner_that_outlives_its_convolution(video, arrays):
    frames, weight, bias = arrays
    prepared = fc.Convolution(weight, bias).prepare(frames.shape[1:])
    shared = SimpleNamespace(prepare=lambda *_: prepared)
    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(lambda _: video.convolve_frames(shared, frames, 2), range(8)):
            assert_accurate(results, reference.conv(*arrays))


def test_what_cannot_be_prepared_says_why(video, arrays):
    frames, weight, _ = arrays
    with pytest.raises(TypeError, match="computes in, float64"):
        video.convolve_frames(fc.Convolution(weight.astype(np.float64)), frames)
    with pytest.raises(ValueError, match="fft"):
        video.convolve_frames(fc.Convolution(weight, algorithm="fft"), frames)
