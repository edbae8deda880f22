"""Minima, maxima, medians and other ranks, against sorting each window and against SciPy."""

import math
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from window_cases import DTYPES, PADDINGS, disc, laid_out, random_window, ranked, values, windows

import fastconv as fc
from fastconv import ndimage, signal
from fastconv._core import runtime
from fastconv.filters import _ranks

LANE_DTYPES = ["uint8", "uint16", "int16", "float32", "uint64"]


@pytest.fixture(params=["networks", "ordinals"])
def method(request, monkeypatch):
    runtime.forget_plans()
    monkeypatch.setattr(_ranks, "_network_cycles", lambda *_: 0 if request.param == "networks" else math.inf)
    monkeypatch.setattr(_ranks, "_histogram_cycles", lambda *_: math.inf)
    yield
    runtime.forget_plans()


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", DTYPES)
def test_any_rank_of_any_window(instruction_set, method, dtype):
    random = np.random.default_rng(DTYPES.index(dtype))
    for _ in range(10):
        shape, window = random_window(random)
        array, count = values(random, shape, dtype), window["footprint"].sum()
        expected = np.sort(windows(array, **window))
        for rank in (0, -1, count // 2, random.integers(-count, count)):
            result = ndimage.rank_filter(laid_out(random, array), rank, **window)
            assert_array_equal(result, expected[..., rank], strict=True, err_msg=f"{shape} {rank} {window}")


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", LANE_DTYPES)
@pytest.mark.parametrize("shape", [(11, 3400), (300, 70), (9, 1100, 3)])
def test_pictures_that_are_cut_into_tasks(instruction_set, dtype, shape):
    array = values(np.random.default_rng(0), shape, dtype)
    for footprint, mode in zip([np.ones((3, 3), bool), np.ones((5, 5), bool), disc(5)], PADDINGS, strict=False):
        expected = np.sort(windows(array, footprint, mode, axes=(0, 1)))
        for rank in (0, footprint.sum() // 2, -2):
            with fc.threads(3):
                result = ndimage.rank_filter(array, rank, footprint=footprint, mode=mode, axes=(0, 1))
            assert_array_equal(result, expected[..., rank])


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", LANE_DTYPES)
@pytest.mark.parametrize(
    ("shape", "size"),
    [
        ((9000,), (1500,)),
        ((2000, 3), (700, 1)),
        ((300, 200), (31, 65)),
        ((40, 50, 60), (9, 10, 2)),
        ((50, 60, 40), (17, 12, 1)),
    ],
)
def test_extremes_of_large_boxes(instruction_set, dtype, shape, size):
    # A random walk, so that wide windows differ.
    walk = np.random.default_rng(1).standard_normal(shape).cumsum(axis=0).cumsum(axis=-1 if shape[1:] else 0)
    array = ((walk - walk.min()) / np.ptp(walk) * 250 + np.random.default_rng(2).uniform(0, 5, shape)).astype(dtype)
    for function, pick, mode in (ndimage.minimum_filter, np.min, "wrap"), (ndimage.maximum_filter, np.max, "constant"):
        expected = array
        for axis, length in enumerate(size):
            expected = pick(windows(expected, np.ones(length, bool), mode, axes=[axis]), axis=-1)
        assert_array_equal(function(array, size, mode=mode), expected)


@pytest.mark.parametrize("mode", PADDINGS)
def test_a_box_far_larger_than_the_array(mode):
    array = np.random.default_rng(0).integers(1, 1000, (4, 7))
    assert_array_equal(ndimage.minimum_filter(array, 10**12, mode=mode), 0 if mode == "constant" else array.min())
    for origin in (-20, 0, 20):
        expected = ranked(array, -1, footprint=np.ones(41, bool), mode=mode, origin=[origin], axes=[1])
        assert_array_equal(ndimage.maximum_filter1d(array, 41, mode=mode, origin=origin), expected)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "float64"])
@pytest.mark.parametrize(
    ("shape", "footprint"),
    [
        ((90, 110), disc(21)),
        ((70, 80), np.ones((15, 15), bool)),
        ((12, 40, 40), disc(7, 3)),
        ((6000,), np.ones(301, bool)),
    ],
)
def test_large_windows(dtype, shape, footprint):
    array = values(np.random.default_rng(3), shape, dtype)
    expected = np.sort(windows(array, footprint))
    assert_array_equal(ndimage.median_filter(array, footprint=footprint), expected[..., footprint.sum() // 2])
    assert_array_equal(ndimage.maximum_filter(array, footprint=footprint), expected[..., -1])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_nan_stays_in_its_windows_or_is_left_out(instruction_set, method, dtype):
    random = np.random.default_rng(4)
    for _ in range(6):
        shape, window = random_window(random, 1500)
        array = values(random, shape, dtype)
        array[random.random(shape) < random.choice([0.002, 0.1, 0.7])] = random.choice([np.nan, -np.nan])
        window["cval"] = random.choice([0, np.nan])
        ordered = np.sort(windows(array, **window))
        count, left = ordered.shape[-1], (~np.isnan(ordered)).sum(axis=-1)
        for function, arguments, rank_among in [
            (ndimage.minimum_filter, (), lambda count: 0 * count),
            (ndimage.maximum_filter, (), lambda count: count - 1),
            (ndimage.median_filter, (), lambda count: count // 2),
            (ndimage.percentile_filter, (25,), lambda count: count // 4),
            (ndimage.rank_filter, (-min(count, 2),), lambda count: np.maximum(count - 2, 0)),
            (ndimage.rank_filter, (min(count - 1, 2),), lambda count: np.minimum(count - 1, 2)),
        ]:
            expected = np.take_along_axis(ordered, rank_among(left)[..., None], -1)[..., 0]
            assert_array_equal(function(array, *arguments, **window, nan_policy="omit"), expected)
            assert_array_equal(function(array, *arguments, **window), np.where(left < count, np.nan, expected))


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
def test_boxes_of_bytes_by_histograms(instruction_set, dtype, monkeypatch):
    for way in ("_network_cycles", "_ordinal_cycles"):
        monkeypatch.setattr(_ranks, way, lambda *_: 1e9)
    random = np.random.default_rng(10)
    cases = [random_window(random) for _ in range(20)]
    cases += [((30, 1200), {"footprint": np.ones((3, 7), bool)}), ((5, 4), {"footprint": np.ones((255, 255), bool)})]
    for shape, window in cases:
        window["footprint"][...] = True
        array, count = values(random, shape, dtype), window["footprint"].size
        expected = np.sort(windows(array, **window))
        for rank in (count // 2, random.integers(count)):
            with fc.threads(2):
                assert_array_equal(ndimage.rank_filter(laid_out(random, array), rank, **window), expected[..., rank])


def test_a_repeated_call_notices_nan():
    array = np.arange(40.0).reshape(5, 8)
    for _ in range(3):
        assert not np.isnan(ndimage.median_filter(array, 3)).any()
    array[2, 3] = np.nan
    for _ in range(3):
        assert np.isnan(ndimage.median_filter(array, 3)).sum() == 9


def test_a_repeated_call_reads_its_footprint_again():
    array, footprint = np.arange(9), np.array([True, True, False])
    for _ in range(3):
        assert_array_equal(ndimage.maximum_filter(array, footprint=footprint), array)
    footprint[2] = True
    assert_array_equal(ndimage.maximum_filter(array, footprint=footprint), np.minimum(array + 1, 8))


def test_masked_elements():
    array = np.ma.masked_equal(np.array([1, 99, 3, 4, 99, 99, 99, 2], np.uint8), 99)
    assert_array_equal(ndimage.maximum_filter(array[:5], 3, nan_policy="omit"), np.uint8([1, 3, 4, 4, 4]), strict=True)
    assert_array_equal(ndimage.median_filter(array, 3, output=float, nan_policy="omit"), [1, 3, 4, 4, 4, np.nan, 2, 2])
    with pytest.raises(OverflowError, match="float64"):
        ndimage.median_filter(array, 3, nan_policy="omit")
    with pytest.raises(TypeError, match="masked"):
        ndimage.median_filter(array, 3)


def test_scipys_answers_for_its_spellings_of_the_arguments():
    theirs = pytest.importorskip("scipy", minversion="1.17").ndimage
    random = np.random.default_rng(5)
    for _ in range(150):
        array = random.uniform(0, 100, random.integers(5, 12, 3)).astype(random.choice(["uint8", "int32", "float32"]))
        axes = random.permutation(3)[: random.integers(1, 4)].tolist()
        sides = random.integers(3, 6, len(axes)).tolist()
        window = (
            {"size": sides} if random.random() < 0.5 else {"footprint": random.random(sides) < random.choice([0.9, 1])}
        )
        window |= {"axes": axes, "origin": random.integers(-1, 2, len(axes)).tolist(), "cval": random.uniform(0, 100)}
        window |= {"mode": random.choice(list(PADDINGS)), "output": random.choice([None, np.float64, np.int16])}
        for name, *arguments in [["minimum_filter"], ["maximum_filter"], ["median_filter"], ["percentile_filter", -30]]:
            expected = getattr(theirs, name)(array, *arguments, **window)
            assert_array_equal(
                getattr(ndimage, name)(array, *arguments, **window), expected, f"{name} {window}", strict=True
            )
    modes = ["wrap", "constant", "mirror"]
    assert_array_equal(ndimage.minimum_filter(array, 4, mode=modes), theirs.minimum_filter(array, 4, mode=modes))


def test_a_border_outside_the_dtype():
    array = np.array([5, 9, 7], np.uint8)
    assert_array_equal(ndimage.minimum_filter(array, 3, mode="constant", cval=np.inf), np.uint8([5, 5, 7]), strict=True)
    assert_array_equal(ndimage.median_filter(array, 3, mode="constant", cval=-1), np.uint8([5, 7, 7]), strict=True)
    assert_array_equal(ndimage.minimum_filter(array, 3, output=int, mode="constant", cval=-1), [-1, 5, -1])
    with pytest.raises(OverflowError, match="does not fit uint8"):
        ndimage.minimum_filter(array, 3, output=array, mode="constant", cval=-1)
    assert array.tolist() == [5, 9, 7]
    huge = np.uint64([2**64 - 2, 2**64 - 3])
    assert ndimage.minimum_filter(huge[:1], 3, mode="constant", cval=huge[1]).tolist() == [2**64 - 3]


def test_outputs_of_any_layout_and_over_the_input():
    array = np.random.default_rng(6).integers(0, 60000, (70, 70), np.uint16)
    expected = ranked(array, 4, footprint=np.ones((3, 3), bool))
    for output in np.empty((70, 70), np.uint16, "F"), np.empty((70, 140), np.uint16)[:, ::2], np.empty((70, 70), ">u2"):
        assert ndimage.median_filter(array, 3, output=output) is output
        assert_array_equal(output, expected)
    assert_array_equal(ndimage.median_filter(array, 3, output=array.T), expected)


@pytest.mark.parametrize("shape", [(100, 3), (5, 70, 4)])
def test_a_short_last_axis(shape):
    array, box = np.random.default_rng(9).integers(0, 256, shape, np.uint8), np.ones((3,) * len(shape), bool)
    assert_array_equal(ndimage.maximum_filter(array, 3), ranked(array, -1, footprint=box))
    assert_array_equal(ndimage.rank_filter(array, 4, 3, output=float), ranked(array, 4, footprint=box))


def test_arrays_without_elements_or_axes():
    assert ndimage.median_filter(np.zeros((0, 4)), 3).shape == (0, 4)
    assert_array_equal(ndimage.maximum_filter(np.float32(3), 3), np.array(3, np.float32), strict=True)


@pytest.mark.parametrize(
    ("error", "words", "keywords"),
    [
        (RuntimeError, "no footprint", {}),
        (RuntimeError, "rank not within", {"size": 2, "rank": 4}),
        (RuntimeError, "must match", {"footprint": [1, 1]}),
        (RuntimeError, "must not be empty", {"size": 0}),
        (RuntimeError, "sequence of modes", {"size": 3, "mode": ["wrap", "mirror"]}),
        (ValueError, "invalid origin", {"size": 3, "origin": 2}),
        (ValueError, "nan_policy", {"size": 3, "nan_policy": "drop"}),
        (TypeError, "Complex", {"size": 3, "input": [[1j]]}),
    ],
)
def test_bad_arguments(error, words, keywords):
    with pytest.raises(error, match=words):
        ndimage.rank_filter(**{"input": np.ones((4, 4)), "rank": 1} | keywords)


@pytest.mark.parametrize("function", [signal.medfilt, signal.medfilt2d])
@pytest.mark.parametrize("dtype", ["uint8", "int32", "float64"])
def test_medfilt(function, dtype):
    array = values(np.random.default_rng(7), (20, 30), dtype)
    assert_array_equal(function(array), ranked(array, 4, footprint=np.ones((3, 3), bool), mode="constant"), strict=True)
    assert_array_equal(function(array, [7, 1]), ranked(array, 3, footprint=np.ones((7, 1), bool), mode="constant"))
    with pytest.raises(ValueError, match="odd"):
        function(array, 4)


def test_every_call_warns():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            signal.medfilt(np.ones(2), 3)
            ndimage.median_filter(np.ones(5), 3, [1, 1, 1])
    assert [warning.filename for warning in caught] == [__file__] * 6


def test_a_dask_array_leaves_out_nan_and_masked_elements():
    dask_array = pytest.importorskip("dask.array")
    array = np.ma.masked_greater(np.random.default_rng(8).random((30, 41), np.float32), 0.9)
    array[7, 9] = np.nan
    keywords = {"size": (4, 7), "output": np.float64, "nan_policy": "omit"}
    lazy = ndimage.median_filter(dask_array.from_array(array, (8, 10)), **keywords)
    assert_array_equal(lazy.compute(), ndimage.median_filter(array.filled(np.nan), **keywords), strict=True)
