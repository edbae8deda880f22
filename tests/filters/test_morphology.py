"""Grey and binary morphology, against SciPy and against cases worked out from the definitions."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from window_cases import disc, laid_out, random_window

from fastconv import ndimage

GREY = ["grey_erosion", "grey_dilation", "grey_opening", "grey_closing"]
DIFFERENCES = ["morphological_gradient", "white_tophat", "black_tophat"]
BINARY = ["binary_erosion", "binary_dilation", "binary_opening", "binary_closing"]


@pytest.fixture
def theirs():
    return pytest.importorskip("scipy", minversion="1.17").ndimage


def window_within(random):
    """SciPy reflects wrongly far beyond an array."""
    shape, window = random_window(random, 1500)
    shape[window["axes"]] = np.maximum(shape[window["axes"]], window["footprint"].shape)
    return shape, window


@pytest.mark.parametrize("name", GREY + DIFFERENCES)
@pytest.mark.parametrize("dtype", ["int16", "int64", "float32", "float64"])
def test_grey_morphology_has_scipys_answers(theirs, name, dtype):
    random = np.random.default_rng(0)
    for _ in range(20):
        shape, window = window_within(random)
        array = random.normal(0, 300, shape).astype(dtype)
        if random.random() < 0.6:
            window["structure"] = random.normal(0, 30, window["footprint"].shape) * (random.random() < 0.8)
        expected = getattr(theirs, name)(array, **window)
        assert_array_equal(
            getattr(ndimage, name)(laid_out(random, array), **window), expected, str(window), strict=True
        )


@pytest.mark.parametrize("name", GREY + DIFFERENCES[1:])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16"])
def test_pictures_and_masks(theirs, name, dtype):
    array = (np.random.default_rng(1).random((60, 150)) * 250).astype(np.uint8)
    array = array > 100 if dtype == "bool" else array.astype(dtype)
    for window in {"footprint": disc(7)}, {"size": (11, 5)}:
        assert_array_equal(getattr(ndimage, name)(array, **window), getattr(theirs, name)(array, **window), strict=True)


@pytest.mark.parametrize("name", ["grey_erosion", "white_tophat", "binary_opening"])
def test_repeated_calls_follow_the_footprint_and_the_values(theirs, name):
    random, footprint = np.random.default_rng(6), disc(9)
    keywords = {"structure" if "binary" in name else "footprint": footprint}
    for call in range(12):
        footprint[8, 8 - call // 3] ^= call % 3 == 0
        array = random.random((30, 30)) < 0.97 if "binary" in name else random.random((30, 30))
        assert_array_equal(getattr(ndimage, name)(array, **keywords), getattr(theirs, name)(array, **keywords))


def test_results_that_do_not_fit_are_refused():
    extremes, output = np.int8([-100, 100, 0]), np.int8([1, 2, 3])
    with pytest.raises(OverflowError, match="int8"):
        ndimage.morphological_gradient(extremes, 3, output=output)
    with pytest.raises(OverflowError, match="int8"):
        ndimage.grey_erosion(extremes, structure=[0, 50, 0], output=output)
    assert output.tolist() == [1, 2, 3]
    assert_array_equal(ndimage.morphological_gradient(extremes, 3, output=np.int16), [200, 200, 100])
    with pytest.raises(OverflowError, match="uint8"):
        ndimage.black_tophat(np.uint8([5, 5, 5]), 3, mode="constant")


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64"])
def test_a_difference_that_does_not_fit_is_noticed_anywhere(instruction_set, dtype):
    lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    for place in 0, 69_000, 70_000:
        array = np.zeros(70_001, dtype)
        array[place] = highest
        assert_array_equal(ndimage.white_tophat(array, 3, mode="wrap"), array)
        array[place] = lowest or highest
        # Each output is the element before it less the one after.
        with pytest.raises(OverflowError, match=dtype):
            ndimage.morphological_gradient(array, footprint=[0, 0, 1], mode="wrap")


def test_heights_on_booleans_are_left_to_scipy(theirs):
    array, keywords = np.random.default_rng(5).random((9, 9)) < 0.7, {"structure": np.ones((3, 3))}
    assert_array_equal(ndimage.white_tophat(array, **keywords), theirs.white_tophat(array, **keywords), strict=True)
    with pytest.raises(TypeError, match="footprint"):
        ndimage.white_tophat(np.ma.masked_equal(array, False), **keywords, nan_policy="omit")


def test_the_gradient_of_a_mask_is_its_outline():
    outline = ndimage.morphological_gradient(np.array([0, 0, 1, 1, 1, 0], bool), 3)
    assert_array_equal(outline, np.array([0, 1, 1, 0, 1, 1], bool), strict=True)


def test_only_the_result_has_to_fit():
    array = np.uint8([0, 3, 250, 255, 255, 255, 1])
    assert_array_equal(ndimage.grey_opening(array, structure=[9, 9, 9]), ndimage.grey_opening(array, 3), strict=True)
    assert_array_equal(ndimage.grey_erosion(array, structure=[-9, 0, -9]), [0, 3, 12, 255, 255, 10, 1])
    assert_array_equal(ndimage.grey_erosion(array, structure=[-np.inf, 0, -np.inf]), array)
    huge = np.uint64([2**64 - 1, 2**64 - 5, 2**64 - 9])
    assert ndimage.grey_erosion(huge, structure=[1, 2, 1]).tolist() == [2**64 - 6, 2**64 - 10, 2**64 - 11]


@pytest.mark.parametrize("structure", [[0, 0, 0], [0, 1, 0]])
def test_nan(structure):
    array, height = np.array([4, np.nan, 6, 2, 8, 9]), structure[1]
    assert np.isnan(ndimage.grey_dilation(array, structure=structure)).tolist() == [True] * 3 + [False] * 3
    expected = [4 + height, 6, 6 + height, 8, 9, 9 + height]
    assert_array_equal(ndimage.grey_dilation(array, structure=structure, nan_policy="omit"), expected)
    tophat = ndimage.white_tophat(array, structure=structure, nan_policy="omit")
    assert_array_equal(np.isnan(tophat), np.isnan(array))


@pytest.mark.parametrize("name", BINARY)
def test_binary_morphology_has_scipys_answers(theirs, name):
    random = np.random.default_rng(2)
    for _ in range(100):
        shape, window = window_within(random)
        array = (random.random(shape) < random.choice([0.02, 0.5, 0.98])) * random.choice([1, 256, 0.5])
        array = laid_out(random, array.astype(random.choice([bool, array.dtype])))
        structure = window["footprint"] if random.random() < 0.7 else None
        origin = window["origin"] if structure is not None else 0
        keywords = {"origin": origin, "axes": window["axes"], "border_value": window["cval"]}
        keywords["mask"] = random.random(shape) < 0.8 if random.random() < 0.5 else None
        settles = structure is None or structure[tuple(np.array(structure.shape) // 2 + origin)]
        iterations = random.choice([1, 1, 2, 3, 40, 0 if settles else 41])
        expected = getattr(theirs, name)(array, structure, iterations, brute_force=True, **keywords)
        assert_array_equal(getattr(ndimage, name)(array, structure, iterations, **keywords), expected, strict=True)


def test_a_dilation_follows_a_long_path():
    maze = np.ones((401, 400), bool)
    maze[1::4, :-1] = maze[3::4, 1:] = False
    seed = np.zeros_like(maze)
    seed[0, 0] = True
    assert_array_equal(ndimage.binary_dilation(seed, iterations=-1, mask=maze), maze)
    assert ndimage.binary_dilation(seed, iterations=5000, mask=maze).sum() == 5001


def test_a_structure_without_its_centre_can_go_round_for_ever():
    start, structure = np.array([1, 0], bool), [1, 0, 1]
    assert ndimage.binary_dilation(start, structure, 10**15 + 1).tolist() == [False, True]
    with pytest.raises(ValueError, match="never settles"):
        ndimage.binary_dilation(start, structure, 0)


def test_true_stored_as_255():
    array = np.uint8([255, 1, 255, 0, 255, 255, 255]).view(bool)
    assert ndimage.binary_erosion(array, border_value=1).view(np.uint8).tolist() == [1, 1, 0, 0, 0, 1, 1]
    assert ndimage.binary_erosion(array, mask=array, iterations=-1, border_value=1).view(np.uint8).max() == 0
    assert ndimage.white_tophat(array, 3).view(np.uint8).max() == 0


def test_binary_outputs():
    array = np.array([0, 1, 1, 1, 0, 1], bool)
    assert_array_equal(ndimage.binary_opening(array, output=np.empty(6, np.int32)), [0, 1, 1, 1, 0, 0])
    assert ndimage.binary_erosion(array, np.zeros(3)).all()
    assert ndimage.binary_erosion(array, iterations=2, mask=array, output=array) is array
    assert not array.any()


@pytest.mark.parametrize("name", BINARY)
def test_binary_morphology_on_dask_arrays(name):
    dask_array = pytest.importorskip("dask.array")
    noise = np.random.default_rng(4).random((2, 30, 41))
    array, mask = noise[0] < (0.05 if name.endswith(("dilation", "closing")) else 0.9), noise[1] < 0.8
    function, lazy = getattr(ndimage, name), dask_array.from_array(array, (9, 20))
    for keywords in {"iterations": 2}, {"iterations": 3, "mask": mask, "border_value": 1}:
        assert_array_equal(function(lazy, **keywords).compute(), function(array, **keywords), strict=True)
    with pytest.raises(ValueError, match="at least 1"):
        function(lazy, iterations=0)
