"""Filters of Dask arrays."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import scipy.ndimage

import fastconv as fc
from fastconv import ndimage
from fastconv.filters import _ndimage_arguments

da = pytest.importorskip("dask.array")

random = np.random.default_rng(0)
IMAGE, KERNEL = random.standard_normal((19, 22)), random.standard_normal((4, 7))
THIN = ((1, 2, 1, 6, 0, 8, 1), (2, 2, 2, 15, 1))
MODES = ("reflect", "constant", "nearest", "mirror", "wrap")
CALLS = {
    "correlate": {"weights": KERNEL, "origin": (1, -3)},
    "convolve": {"weights": KERNEL + 1j, "origin": (-2, 2)},
    "correlate1d": {"weights": random.standard_normal(45), "axis": 0},
    "convolve1d": {"weights": KERNEL[0], "origin": 3},
    "gaussian_filter": {"sigma": (1, 1.5), "order": (0, 1)},
    "gaussian_filter1d": {"sigma": 1, "axis": 0},
    "gaussian_gradient_magnitude": {"sigma": 1},
    "gaussian_laplace": {"sigma": 1},
    "laplace": {},
    "prewitt": {"axis": 0},
    "sobel": {},
    "uniform_filter": {"size": (6, 3), "origin": (2, -1)},
    "uniform_filter1d": {"size": 8},
    "maximum_filter": {"footprint": KERNEL > 0, "origin": (1, -3)},
    "maximum_filter1d": {"size": 25, "axis": 0},
    "minimum_filter": {"size": (6, 3), "origin": (2, -1)},
    "minimum_filter1d": {"size": 4},
    "median_filter": {"size": (4, 7), "origin": (1, -2)},
    "percentile_filter": {"percentile": 20, "size": 3},
    "rank_filter": {"rank": -3, "footprint": KERNEL > 0},
    "grey_erosion": {"structure": KERNEL},
    "grey_dilation": {"size": 4, "origin": 1},
    **{
        name: {"footprint": KERNEL[:, :4] > -0.5, "origin": (1, -1)}
        for name in ("grey_opening", "grey_closing", "white_tophat", "black_tophat", "morphological_gradient")
    },
}


def computed(lazy):
    assert isinstance(lazy, da.Array)
    values = lazy.compute(scheduler="synchronous")
    assert (values.shape, values.dtype) == (lazy.shape, lazy.dtype)
    return values


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", [name for name in ndimage.__all__ if "binary" not in name])
def test_every_filter_and_border_on_thin_chunks(name, mode):
    options = {"mode": mode, "cval": 1.5, **CALLS[name]}
    actual = computed(getattr(ndimage, name)(da.from_array(IMAGE, THIN), **options))
    np.testing.assert_allclose(actual, getattr(scipy.ndimage, name)(IMAGE, **options), atol=1e-12)


@pytest.mark.parametrize("name", ["gaussian_filter", "gaussian_laplace", "laplace", "sobel", "uniform_filter"])
@pytest.mark.parametrize("modes", [("wrap", "mirror"), ("constant", "wrap")])
def test_a_mode_for_each_axis(name, modes):
    actual = computed(getattr(ndimage, name)(da.from_array(IMAGE, THIN), mode=modes, **CALLS[name]))
    np.testing.assert_allclose(actual, getattr(ndimage, name)(IMAGE, mode=modes, **CALLS[name]), atol=1e-12)


@pytest.mark.parametrize("output", [None, np.int32])
@pytest.mark.parametrize(
    ("name", "argument"), [("gaussian_filter", 2), ("uniform_filter", 9), ("correlate", np.full((35, 35), 35**-2))]
)
def test_integers_are_exactly_those_in_memory(name, argument, output):
    image = np.random.default_rng(0).integers(0, 256, (300, 260), np.uint8)
    image[100:200] = 251
    actual = computed(getattr(ndimage, name)(da.from_array(image, (77, 140)), argument, output=output))
    np.testing.assert_array_equal(actual, getattr(ndimage, name)(image, argument, output=output), strict=True)


@pytest.mark.parametrize("border", ["symmetric", "reflect", "edge", "wrap", "constant"])
@pytest.mark.parametrize(("kernel", "dtype"), [(KERNEL, None), ("sharpen", np.uint8)])
def test_filter2d(border, kernel, dtype):
    image = np.random.default_rng(0).integers(0, 256, (*IMAGE.shape, 3), np.uint8)
    actual = computed(fc.filter2d(da.from_array(image, (*THIN, 2)), kernel, border=border, dtype=dtype))
    np.testing.assert_allclose(actual, fc.filter2d(image, kernel, border=border, dtype=dtype), atol=1e-3, strict=True)


def test_masked_elements_are_left_out_or_refused():
    masked = np.ma.masked_greater(IMAGE, 1)
    lazy = da.from_array(masked, THIN)
    expected = ndimage.gaussian_filter(masked, 1, nan_policy="omit")
    np.testing.assert_allclose(computed(ndimage.gaussian_filter(lazy, 1, nan_policy="omit")), expected, atol=1e-12)
    with pytest.raises(TypeError, match="mask would be lost"):
        computed(ndimage.gaussian_filter(lazy, 1))


@pytest.mark.parametrize("shape", [(), (0, 5), (1, 1)])
def test_empty_and_tiny_arrays(shape):
    expected = ndimage.uniform_filter(np.ones(shape), mode="wrap")
    np.testing.assert_allclose(computed(ndimage.uniform_filter(da.ones(shape), mode="wrap")), expected, strict=True)


def test_a_huge_array_is_filtered_lazily_on_one_thread_a_block():
    weights, counts, apply = np.ones((3, 3)), [], _ndimage_arguments.apply

    def counting(*arguments):
        counts.append(fc.get_num_threads())
        apply(*arguments)

    lazy = ndimage.correlate(da.ones((10**6, 10**6), chunks=((50, 50, 10**6 - 200, 50, 50),) * 2), weights)
    weights[...] = 0
    with mock.patch.object(_ndimage_arguments, "apply", counting), fc.threads(4):
        assert computed(lazy[:2, :2]).tolist() == [[9, 9], [9, 9]]
    assert counts == [1]


def test_mistakes_are_reported_before_anything_is_computed():
    lazy = da.from_array(IMAGE, THIN)
    with pytest.raises(TypeError, match=r"dask\.array\.store"):
        ndimage.sobel(lazy, output=np.empty(lazy.shape))
    with pytest.raises(ValueError, match="border must be"):
        fc.filter2d(lazy, "edges", border="mirror")
    with pytest.raises(ValueError, match="compute_chunk_sizes"):
        ndimage.sobel(lazy[lazy[:, 0] > 0])


@pytest.mark.skipif(not importlib.util.find_spec("distributed"), reason="needs distributed")
def test_a_cluster_filters_a_file_of_four_times_its_memory():
    example = Path(__file__).parents[2] / "examples" / "dask_cluster.py"
    command = [sys.executable, example, "--workers=1"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=900).stdout
    size, _, limit, peak = map(int, re.findall(r"\d+", output))
    assert size >= 4 * limit > 4 * peak
