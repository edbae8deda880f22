"""A call that is repeated without Python gives what a first call gives."""

import contextlib
import copy
import gc
import os
import pickle
import signal as process_signal
import sys
import tracemalloc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np
import pytest
from isolation import linux_only, run_isolated

import fastconv as fc
from fastconv import ndimage, signal
from fastconv._core import runtime
from fastconv._core.frame import Frame
from fastconv._ops import classes
from fastconv.filters import _direct, _ranks

IMAGES, WEIGHTS, PICTURE = (2, 4, 9, 8), (6, 4, 3, 3), (14, 17)
CROSS, TAPS = np.array([[0, 1, 0], [1, 1, 1], [0, 1, 0]]), np.float32([1, -2, 0.5, 3, 1, 2, -1])
WINOGRAD = {"padding": 1, "algorithm": "winograd"}

# Each is a function of arrays alone, and their shapes. All are repeated without Python.
CALLS = {
    "conv1d": (partial(fc.conv1d, padding="causal", dilation=2), (4, 30), (6, 4, 3), (6,)),
    "conv2d": (partial(fc.conv2d, padding=1, activation=("leaky_relu", 0.2)), IMAGES, WEIGHTS, (6,)),
    "conv3d": (partial(fc.conv3d, stride=[1, 2, 1], padding=1), (1, 2, 4, 5, 6), (3, 2, 2, 3, 3)),
    "pointwise": (fc.conv2d, (3, 5, 1, 1), (4, 5, 1, 1), (4,)),
    "depthwise": (partial(fc.conv2d, padding=1, padding_mode="reflect", groups=4), IMAGES, (4, 1, 3, 3), (4,)),
    "winograd": (partial(fc.conv2d, **WINOGRAD), (2, 16, 20, 20), (16, 16, 3, 3), (16,)),
    "transposed": (partial(fc.conv_transpose2d, stride=2, padding=1), IMAGES, (4, 3, 3, 3), (3,)),
    "conv backward": (fc.conv2d_backward, (2, 6, 7, 6), IMAGES, WEIGHTS),
    "bias backward": (partial(fc.conv2d_backward, needs="bias"), (2, 6, 7, 6), IMAGES, WEIGHTS),
    "depthwise backward": (partial(fc.conv2d_backward, groups=4), (2, 4, 7, 6), IMAGES, (4, 1, 3, 3)),
    "winograd backward": (partial(fc.conv2d_backward, **WINOGRAD), (2, 16, 20, 20), (2, 16, 20, 20), (16, 16, 3, 3)),
    "transposed backward": (partial(fc.conv_transpose2d_backward, stride=2), (2, 3, 19, 17), IMAGES, (4, 3, 3, 3)),
    "max pool": (partial(fc.max_pool2d, kernel_size=3, stride=2, padding=1), IMAGES),
    "max pool indices": (partial(fc.max_pool2d, kernel_size=2, return_indices=True), IMAGES),
    "average pool": (partial(fc.avg_pool2d, kernel_size=2, ceil_mode=True), IMAGES),
    "global pool": (partial(fc.adaptive_avg_pool2d, output_size=1), IMAGES),
    "max pool backward": (partial(fc.max_pool2d_backward, kernel_size=2), (2, 4, 4, 4), IMAGES),
    "average pool backward": (partial(fc.avg_pool2d_backward, kernel_size=2), (2, 4, 4, 4), IMAGES),
    "filter2d": (fc.filter2d, (*PICTURE, 3), (3, 5)),
    "filter2d, large kernel": (fc.filter2d, (300, 300), (7, 7)),
    "filter2d, named kernel": (partial(fc.filter2d, kernel="sobel_x"), PICTURE),
    "filter2d, listed kernel": (partial(fc.filter2d, kernel=[[1, 0.5], [-2, 3]]), PICTURE),
    "convolve": (partial(signal.convolve, mode="same"), (50,), (5,)),
    "convolve, swapped": (signal.convolve, (5,), (50,)),
    "correlate2d": (partial(signal.correlate2d, fillvalue=2.5), PICTURE, (3, 4)),
    "fftconvolve": (signal.fftconvolve, PICTURE, (3, 4)),
    "ndimage.convolve": (partial(ndimage.convolve, mode="wrap", origin=(1, 0)), PICTURE, (3, 3)),
    "correlate1d": (partial(ndimage.correlate1d, axis=0, output="float32"), PICTURE, (4,)),
    "gaussian_filter": (partial(ndimage.gaussian_filter, sigma=(1.5, 0.7)), PICTURE),
    "uniform_filter": (partial(ndimage.uniform_filter, size=4), PICTURE),
    "sobel": (ndimage.sobel, PICTURE),
    "three passes": (partial(ndimage.gaussian_filter, sigma=1, mode="wrap"), (6, 7, 9)),
    "omitting NaN": (partial(ndimage.uniform_filter, size=3, nan_policy="omit"), PICTURE),
    "softmax": (partial(fc.softmax, axis=1), IMAGES),
    "softmax of rows": (fc.softmax, (5, 37)),
    "laplace": (ndimage.laplace, PICTURE),
    "median_filter": (partial(ndimage.median_filter, footprint=CROSS), PICTURE),
    "long box": (partial(ndimage.maximum_filter, size=np.int64(7)), (8, 9, 20)),
    "white_tophat": (partial(ndimage.white_tophat, footprint=CROSS), PICTURE),
    "gradient": (partial(ndimage.morphological_gradient, size=3, mode="constant"), PICTURE),
    "upfirdn": (partial(signal.upfirdn, TAPS, up=3, down=2), (2, 51)),
    "upfirdn, extended": (partial(signal.upfirdn, TAPS, down=3, mode="wrap", axis=0), (50, 2)),
    "resample_poly": (partial(signal.resample_poly, up=20, down=17, window=TAPS.repeat(9)), (100,)),
    "decimate": (partial(signal.decimate, q=2, ftype="fir"), (90,)),
    "lfilter": (partial(signal.lfilter, TAPS, np.float32(2)), (50,)),
    "filtfilt": (partial(signal.filtfilt, TAPS, np.ones(1)), (2, 50)),
    "savgol_filter": (partial(signal.savgol_filter, window_length=5, polyorder=2, mode="wrap"), (50,)),
}
every_call = pytest.mark.parametrize("name", CALLS)


@pytest.fixture(autouse=True)
def nothing_is_recorded():
    runtime.forget_plans()


@contextlib.contextmanager
def replays_only():
    """Fail any call that takes the long way."""
    refuse = mock.Mock(side_effect=AssertionError("the call was not repeated"))
    with (
        mock.patch.object(Frame, "view", refuse),
        mock.patch.object(_direct, "_is_done", refuse),
        mock.patch.object(classes, "bind_reduction", refuse),
        mock.patch.object(classes, "Marking", refuse),
        mock.patch.object(_ranks, "rank_kernels", refuse),
    ):
        yield


def draw(shapes, seed, dtype=np.float32):
    random = np.random.default_rng(seed)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def described(result):
    parts = result if isinstance(result, tuple) else [result]
    return type(result), [
        None if part is None else (part.dtype, part.shape, part.strides, part.flags.writeable, part.tobytes())
        for part in parts
    ]


def outcome(function, *arguments):
    """All that a caller can see of a call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = described(function(*arguments))
        except (ValueError, TypeError, RuntimeError, OverflowError) as error:
            result = repr(error)
    return result, [str(warning.message) for warning in caught]


def first_outcome(function, *arguments):
    runtime.forget_plans()
    return outcome(function, *arguments)


def check_order_is_immaterial(function, cases):
    """Each list of arguments must give what it gives as a first call, whatever came before."""
    expected = [first_outcome(function, *arguments) for arguments in cases]
    for indices in (range(len(cases)), range(len(cases))[::-1]):
        runtime.forget_plans()
        for index in [*indices, *indices]:
            assert outcome(function, *cases[index]) == expected[index], f"case {index}"


@pytest.mark.sanitized
@every_call
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_new_and_changed_arrays_are_read_without_python(name, dtype, instruction_set):
    function, *shapes = CALLS[name]
    old, new = draw(shapes, 0, dtype), draw(shapes, 1, dtype)
    with replays_only(), pytest.raises(AssertionError, match="not repeated"):
        function(*new)
    expected = first_outcome(function, *new)
    runtime.forget_plans()
    earlier = function(*old)
    kept = described(earlier)
    assert kept != expected[0]
    with replays_only():
        assert outcome(function, *new) == expected
        for array, values in zip(old, new, strict=True):
            array[...] = values
        assert outcome(function, *old) == expected
    assert described(earlier) == kept


def with_element(array, value):
    changed = array.copy()
    changed.flat[array.size // 3] = value
    return changed


def outer_product(array):
    return np.prod(np.indices(array.shape) + 1.5, axis=0).astype(array.dtype)


VALUES = [
    *(partial(with_element, value=value) for value in (0, np.nan, np.inf, 1e36)),
    lambda array: array * 1e-35,
    np.zeros_like,
    np.ones_like,
    np.rint,
    outer_product,
]


def unaligned(array):
    moved = np.ndarray(array.shape, array.dtype, bytearray(array.nbytes + 1), 1)
    moved[...] = array
    return moved


def with_odd_unit_strides(array):
    strides = [array.itemsize if size == 1 else step for size, step in zip(array.shape, array.strides, strict=True)]
    return np.lib.stride_tricks.as_strided(array, strides=strides)


FORMS = [
    np.asfortranarray,
    np.flip,
    unaligned,
    with_odd_unit_strides,
    lambda array: np.repeat(array, 2, -1)[..., ::2],
    lambda array: np.broadcast_to(array, array.shape),
    lambda array: np.broadcast_to(array[:1], array.shape),
    lambda array: array.astype(array.dtype.newbyteorder()),
    lambda array: array.view(np.recarray),
    lambda array: np.ma.masked_array(array, array > 0),
    lambda array: array.astype(np.int32),
    lambda array: array.astype(np.float16),
    lambda array: array.astype(np.complex64),
]


def varied(arrays, changes):
    return [
        [*arrays[:place], change(arrays[place]), *arrays[place + 1 :]]
        for place in range(len(arrays))
        for change in changes
    ]


@every_call
def test_no_choice_that_depends_on_values_is_kept(name):
    function, *shapes = CALLS[name]
    arrays = draw(shapes, 0)
    holed = [with_element(arrays[0], np.nan), *varied(arrays, VALUES[:1])[-1][1:]]
    check_order_is_immaterial(function, [arrays, holed, *varied(arrays, VALUES)])


@pytest.mark.parametrize("name", [name for name in CALLS if "large" not in name and "winograd" not in name])
def test_arrays_of_one_shape_and_other_forms(name):
    function, *shapes = CALLS[name]
    # Two sets of each form, so that a kept conversion would show.
    check_order_is_immaterial(function, [case for seed in (0, 1) for case in varied(draw(shapes, seed), FORMS)])


def test_strides_of_unit_axes_still_set_the_memory_order():
    planar, weight = draw([(2, 1, 6, 6), (4, 1, 3, 3)], 0)
    channels_last = with_odd_unit_strides(planar)
    assert fc.conv2d(planar, weight).strides != fc.conv2d(channels_last, weight).strides
    check_order_is_immaterial(fc.conv2d, [(planar, weight), (channels_last, weight)])


@pytest.mark.parametrize("function", [signal.convolve2d, ndimage.correlate, partial(fc.filter2d, dtype="int32")])
@pytest.mark.parametrize("dtype", [np.uint8, np.int32, np.int64])
def test_integers_stay_exact_and_overflow_is_noticed(function, dtype):
    sizes = (1, 11, np.iinfo(dtype).max // 20, np.iinfo(dtype).max)
    cases = [(np.full(PICTURE, size, dtype), np.full((3, 3), gain, dtype)) for size in sizes for gain in (1, 3)]
    check_order_is_immaterial(function, cases)


def test_bad_indices_are_refused_on_every_call():
    input, gradient = draw([IMAGES, (2, 4, 4, 4)], 0)
    good, other = (fc.max_pool2d(values, 2, return_indices=True)[1] for values in (input, -input))

    def backward(indices):
        return fc.max_pool2d_backward(gradient, input, 2, indices=indices)

    check_order_is_immaterial(backward, [[good], [other], [None], [other.astype(np.int32)], [with_element(good, -1)]])
    backward(good)
    with replays_only(), pytest.raises(ValueError, match="indices must be from 0 to 71, got 72"):
        backward(with_element(good, 72))


@pytest.mark.parametrize(
    ("function", "shape", "count"),
    [
        (fc.conv2d, (3, 3, 3, 3), 2),
        (partial(fc.conv2d_backward, padding=1), (3, 3, 3, 3), 3),
        (partial(fc.max_pool2d_backward, kernel_size=3, stride=1, padding=1), IMAGES, 2),
        (signal.convolve, (9,), 2),
        (ndimage.correlate, (5, 5), 2),
    ],
)
def test_one_array_as_several_arguments(function, shape, count):
    arrays = draw([shape] * count, 0)
    check_order_is_immaterial(function, [[arrays[0]] * count, arrays, [arrays[1]] * count])


@pytest.mark.parametrize("function", [signal.correlate, signal.convolve, signal.fftconvolve])
def test_an_argument_that_starts_where_the_other_ends(function):
    (samples,) = draw([(60,)], 0)
    check_order_is_immaterial(function, [(samples[9:12], samples[:10]), (samples[50:53], samples[20:30])])


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (ndimage.gaussian_filter, ([1.0, 1.0], [3.0, 0.5], [np.nan, 1.0])),
        (ndimage.gaussian_filter1d, (1.0, 3.0)),
        (ndimage.gaussian_laplace, ([1.0, 1.0], [3.0, 0.5])),
        (ndimage.uniform_filter, ([3, 3], [5, 2])),
    ],
)
def test_sizes_given_as_arrays(function, values):
    (picture,) = draw([PICTURE], 0)
    check_order_is_immaterial(function, [(picture, np.array(value)) for value in values])


X, W, P, K = draw([IMAGES, WEIGHTS, PICTURE, (3, 3)], 0)
ONES = (1, 1.0, True, np.int64(1), "1", None, (1,), [1, 1], (1, True), (1, 1.0), ((1, 1), (1, 1)), 2, -1, 1 + 2**61)
ARGUMENTS = {
    "stride": (lambda value: fc.conv2d(X, W, stride=value), ONES),
    "padding": (lambda value: fc.conv2d(X, W, padding=value), (*ONES, "same", "valid", [(1, 0), (0, 1)], [1, 0, 0, 1])),
    "array of strides": (lambda value: fc.conv2d(X, W, stride=np.array(value)), (1, 2, [1, 2], [2, 1])),
    "array of sizes": (lambda value: fc.avg_pool2d_backward(X[..., :1, :1], X, np.array(value)), ([9, 8], [8, 7])),
    "groups": (lambda value: fc.conv2d(X, W, groups=value), ONES),
    "bias": (lambda value: fc.conv2d(X, W, value), (None, [1] * 6, [2] * 6, np.ones(6), np.zeros(6), 1)),
    "slope": (lambda value: fc.conv2d(X, W, activation=("leaky_relu", value)), (0.1, 0.2, 0.0, 1, np.nan)),
    "needs": (lambda value: fc.conv2d_backward(X[..., 2:, 2:], X, W[:4], needs=value), ((), "input", ["weight"], "x")),
    "kernel_size": (lambda value: fc.max_pool2d(X, value), ONES),
    "divisor": (lambda value: fc.avg_pool2d(X, 2, divisor_override=value), (*ONES, 0)),
    "kernel": (lambda value: fc.filter2d(P, value), ("blur", "edges", "blurs", [[1, 2]], [[1, 3]], [[1], [2]], [1, 2])),
    "cval": (lambda value: ndimage.convolve(P, K, None, "constant", value), (0, 0.0, 1, True, 1j, np.nan, 1e300)),
    "output": (
        lambda value: ndimage.sobel(P, 0, value),
        (float, np.float32, np.dtype("f4"), np.dtype(">f4"), np.dtype("f8"), int, complex, np.complex64, "f", object),
    ),
    "output of complex numbers": (lambda value: ndimage.sobel(P * 1j, 0, value), (float, np.float32, complex, "f")),
    "complex taps": (lambda value: signal.upfirdn(TAPS * value, P * value.conjugate()), (1, 1j, 1 + 0j, 2j)),
    "complex taps on real data": (lambda value: signal.upfirdn(TAPS * value, P), (1, 1j, 1 + 0j, 2j)),
    "sigma": (lambda value: ndimage.gaussian_filter(P, value), (1, 1.0, True, 1.01, (1, 2), [2, 1], 0)),
    "keyword": (lambda name: ndimage.gaussian_filter(P, 2, **{name: 1}), ("order", "radius", "axes", "truncate", "x")),
    "keyword or not": (
        lambda call: call(P, K),
        (partial(signal.convolve, mode="same"), lambda *arrays: signal.convolve(*arrays, ("mode", "same"))),
    ),
    "weights by keyword": (lambda value: ndimage.convolve(P, weights=value), (K, -K, K.tolist(), (-K).tolist())),
}


@pytest.mark.parametrize("name", ARGUMENTS)
def test_arguments_that_look_alike(name):
    function, values = ARGUMENTS[name]
    check_order_is_immaterial(function, [[value] for value in values])


def test_a_list_that_is_changed_in_place():
    kernel = [[1.0, 2.0]]
    fc.filter2d(P, kernel)
    kernel[0][1] = 5.0
    assert outcome(fc.filter2d, P, kernel) == first_outcome(fc.filter2d, P, kernel)


@pytest.mark.parametrize(
    "function",
    [
        lambda out: fc.conv2d(X, W, out=out),
        lambda out: fc.avg_pool2d(X, 2, out=out),
        partial(fc.Convolution(W), X),
        lambda out: ndimage.correlate(P, K, out),
        lambda out: ndimage.laplace(P, out),
        lambda out: ndimage.sobel(P, output=out),
        lambda out: ndimage.minimum_filter(P, None, CROSS, out),
        lambda out: ndimage.black_tophat(P.astype(np.int16), 3, output=out),
        lambda out: ndimage.binary_closing(P > 0, output=out),
    ],
)
def test_a_given_output_is_written_on_every_call(function):
    expected = function(None)
    for _ in range(3):
        out = np.zeros_like(expected)
        assert function(out) is out
        np.testing.assert_array_equal(out, expected)
        assert not np.shares_memory(function(None), out)


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda footprint: ndimage.grey_opening(P, None, footprint), CROSS),
        (lambda structure: ndimage.grey_dilation(P, structure=structure - 1), np.ones((3, 3))),
        (lambda structure: ndimage.binary_opening(P > -1, structure, 2), CROSS > 0),
        (lambda size: ndimage.median_filter(P, size + 2), np.array([1, 1])),
        (lambda taps: signal.upfirdn(taps, P), TAPS),
        (lambda taps: signal.upfirdn(x=P, h=taps, up=2), TAPS),
        (lambda taps: signal.lfilter(taps, 1, P, zi=np.ones((1, 6))), TAPS),
        (lambda taps: signal.filtfilt(taps, 1, P.ravel()), TAPS),
    ],
)
def test_footprints_and_taps_that_are_changed_in_place(function, values):
    changed = values.copy()
    changed.flat[1] = 0
    array, expected = values.copy(), [first_outcome(function, each) for each in (values, changed)]
    assert expected[0] != expected[1]
    for index in 0, 1, 0, 1:
        array[...] = (values, changed)[index]
        assert outcome(function, array) == expected[index]
    with replays_only():
        assert outcome(function, values) == expected[0]


def numbers(shape, seed, dtype):
    real, imaginary = np.random.default_rng(seed).uniform(0, 9, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize(("up", "down"), [(2, 3), (160, 441)])
@pytest.mark.parametrize("shape", [(4800,), (4800, 2)])
def test_resampling_of_integers_is_repeated(shape, up, down):
    first, second = (numbers(shape, seed, "int16") for seed in range(2))
    function = partial(signal.resample_poly, up=up, down=down)
    expected = first_outcome(function, second)
    function(first)
    with replays_only():
        assert outcome(function, second) == expected


# The work of these follows from the weights' values. Each has the dtypes of its input and its weights.
WEIGHTED = {
    "bytes": (partial(fc.filter2d, dtype=np.uint8), "uint8", "float64"),
    "counts": (partial(ndimage.convolve, output=np.dtype("int32")), "uint16", "int64"),
    "integers": (signal.correlate2d, "int16", "int16"),
    "omitting NaN": (partial(ndimage.correlate, nan_policy="omit"), "float32", "float64"),
    "complex input": (ndimage.convolve, "complex128", "float64"),
    "complex weights": (ndimage.correlate, "float32", "complex64"),
    "complex convolution": (signal.convolve, "complex64", "complex64"),
    "complex correlation": (partial(signal.correlate2d, boundary="symm"), "complex128", "complex128"),
}


@pytest.mark.sanitized
@pytest.mark.parametrize("name", WEIGHTED)
@pytest.mark.parametrize("shape", [PICTURE, (200, 210)])
def test_work_that_follows_from_the_weights_is_repeated_only_with_them(name, shape):
    function, input_dtype, weights_dtype = WEIGHTED[name]
    inputs = [numbers(shape, seed, input_dtype) for seed in range(2)]
    kernels = [numbers((3, 3), seed, weights_dtype) for seed in range(2)]
    kernels += [np.ones((3, 3), weights_dtype), np.ones((3, 3), weights_dtype) * 3000]
    check_order_is_immaterial(function, [(input, kernel) for kernel in kernels for input in inputs])

    expected = [first_outcome(function, inputs[1], kernel) for kernel in kernels[:2]]
    weights = kernels[0].copy()
    function(inputs[0], weights)
    weights[...] = kernels[1]
    with replays_only():
        assert outcome(function, inputs[1], kernels[0]) == expected[0]
    assert outcome(function, inputs[1], weights) == expected[1]


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
@pytest.mark.parametrize("name", ["sobel", "three passes", "laplace", "uniform_filter", "lfilter", "upfirdn"])
def test_complex_data_is_read_without_python(name, dtype):
    function, shape = CALLS[name]
    old, new = (numbers(shape, seed, dtype) for seed in range(2))
    expected = first_outcome(function, new)
    runtime.forget_plans()
    function(old)
    with replays_only():
        assert outcome(function, new) == expected


@pytest.mark.parametrize(("up", "down"), [(1, 1), (2, 3), (160, 147)])
@pytest.mark.parametrize("axis", [0, 1])
def test_complex_taps_run_without_python(up, down, axis):
    function = partial(signal.upfirdn, numbers((20 + up,), 2, "complex64"), up=up, down=down, axis=axis)
    old, new = (numbers((300, 300), seed, "complex64") for seed in range(2))
    expected = first_outcome(function, new)
    runtime.forget_plans()
    function(old)
    with replays_only():
        assert outcome(function, new) == expected


@pytest.mark.parametrize("name", CALLS)
def test_read_only_arrays_run_without_python(name):
    function, *shapes = CALLS[name]
    arrays = [numbers(shape, seed, "float32") for seed, shape in enumerate(shapes)]
    for array in arrays:
        array.flags.writeable = False
    expected = first_outcome(function, *arrays)
    with replays_only():
        assert outcome(function, *arrays) == expected


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize("side", [20, 64, 110])
def test_an_outer_product_gives_the_same_bits_after_another_kernel(dtype, side):
    picture, line = numbers((side, side), 0, dtype), np.hanning(9)[1:-1]
    kernels = np.outer(line, line), numbers((7, 7), 1, "float64")
    expected = [first_outcome(fc.filter2d, picture, kernel) for kernel in kernels]
    assert [outcome(fc.filter2d, picture, kernel) for kernel in kernels * 2] == expected * 2


def test_new_labels_are_read_and_checked():
    fc.one_hot(np.array([0, 1]), 3, dtype=bool)
    with replays_only():
        assert fc.one_hot(np.array([2, 0]), 3, dtype=bool).tolist() == [[False, False, True], [True, False, False]]
    with pytest.raises(ValueError, match="label 3 is not one of the 3 classes"):
        fc.one_hot(np.array([2, 3]), 3, dtype=bool)
    assert [fc.one_hot(np.array([0, last])).shape[1] for last in (1, 4)] == [2, 5]


def test_a_repeated_call_checks_its_output():
    picture, out = np.arange(12, dtype=np.int8).reshape(3, 4), np.empty((3, 4), np.int8)
    gradient = partial(ndimage.morphological_gradient, size=3)
    expected = gradient(picture, output=out).copy()
    with replays_only():
        assert gradient(picture, output=out) is out
    with pytest.raises(OverflowError):
        gradient(np.where(picture % 2, 100, -100).astype(np.int8), output=out)
    np.testing.assert_array_equal(out, expected)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        gradient(picture, output=out)

    expected = ndimage.maximum_filter(P, 3, output=np.empty_like(P))
    memory = np.concatenate([P, P])
    np.testing.assert_array_equal(ndimage.maximum_filter(memory[:14], 3, output=memory[5:19]), expected)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (fc.conv2d, [(2, 16, 40, 40), (16, 16, 3, 3)]),
        (fc.conv2d_backward, [(2, 16, 38, 38), (2, 16, 40, 40), (16, 16, 3, 3)]),
        (partial(fc.max_pool2d, kernel_size=2), [(4, 16, 80, 80)]),
        (fc.filter2d, [(400, 400), (3, 3)]),
    ],
)
def test_a_large_call_is_planned_again_for_other_threads(function, shapes):
    arrays = draw(shapes, 0)
    with fc.threads(2):
        if fc.get_num_threads() == 1:
            pytest.skip("needs threads")
        expected = outcome(function, *arrays)
        with replays_only():
            assert outcome(function, *arrays) == expected
    with fc.threads(1):
        with replays_only(), pytest.raises(AssertionError, match="not repeated"):
            function(*arrays)
        assert outcome(function, *arrays) == expected


def test_many_threads_share_recordings_while_they_are_forgotten():
    names = [name for name in CALLS if "large" not in name]
    jobs = [(CALLS[name][0], draw(CALLS[name][1:], seed)) for name in names for seed in range(4)]
    expected = [described(function(*arrays)) for function, arrays in jobs]

    def work(index):
        function, arrays = jobs[index]
        if index == 0:
            runtime.forget_plans()
        return all(described(function(*arrays)) == expected[index] for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(work, [*range(len(jobs))] * 2))


def repeat_in_a_forked_child():
    fc.set_num_threads(2)
    arrays = draw([(2, 16, 40, 40), (16, 16, 3, 3)], 0)
    expected = described(fc.conv2d(*arrays))
    if not (child := os.fork()):
        process_signal.alarm(300)
        with replays_only():
            os._exit(described(fc.conv2d(*arrays)) != expected)
    assert os.waitpid(child, 0)[1] == 0


@linux_only
def test_a_forked_child_repeats_calls():
    run_isolated(repeat_in_a_forked_child)


@every_call
def test_no_array_is_kept_alive(name):
    function, *shapes = CALLS[name]
    for seed in range(2):
        arrays = draw(shapes, seed)
        result = function(*arrays)
        parts = [part for part in (result if isinstance(result, tuple) else [result]) if part is not None]
        owners = [weakref.ref(array if array.base is None else array.base) for array in arrays + parts]
        del arrays, result, parts
        assert all(owner() is None for owner in owners)


def test_repeats_leak_nothing():
    jobs = [(function, draw(shapes, 0)) for name, (function, *shapes) in CALLS.items() if "large" not in name]

    def traced_after(rounds):
        for function, arrays in jobs * rounds:
            function(*arrays)
        return tracemalloc.get_traced_memory()[0], [sys.getrefcount(arrays[0]) for _, arrays in jobs]

    traced_after(2)
    tracemalloc.start()
    try:
        before, after = traced_after(20), traced_after(200)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 8000
    assert after[1] == before[1]


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda index: ndimage.correlate(P, K, cval=float(index)), 5000),
        # Each of these keeps over 3,000 weights.
        (lambda index: ndimage.gaussian_filter(P[0], 400.0, cval=float(index)), 150),
    ],
)
def test_recordings_are_capped_in_bytes(function, count):
    for index in range(count):
        function(index)
    with replays_only():
        function(count - 1)
        with pytest.raises(AssertionError, match="not repeated"):
            function(0)


def test_arrays_given_by_keyword_are_read_without_python():
    arrays = [draw([IMAGES, WEIGHTS, (6,)], seed) for seed in range(2)]
    expected = outcome(fc.conv2d, *arrays[1])
    calls = [partial(fc.conv2d, bias=bias, input=input, weight=weight) for input, weight, bias in arrays]
    calls[0]()
    with replays_only():
        assert outcome(calls[1]) == expected


def overwrite_freed_memory():
    gc.collect()
    return [np.full(size, np.nan, np.float32) for size in (6, 12, 216, 432, 576, 2304) for _ in range(20)]


@pytest.mark.parametrize("options", [{}, WINOGRAD, {"transposed": True, "stride": 2}], ids=str)
def test_a_convolution_repeats_calls_on_its_own_weights(options, instruction_set):
    weight, bias, *inputs = draw([(16, 16, 3, 3), (16,), (16, 12, 12), (16, 12, 12)], 0)
    inputs += [with_element(inputs[0], np.inf), inputs[0].astype(np.float64), inputs[1].astype(np.float64)]
    expected = [outcome(fc.Convolution(weight, bias, **options), input) for input in inputs]
    convolution, other = fc.Convolution(weight, bias, **options), fc.Convolution(-weight, bias, **options)
    for input in (inputs[0], inputs[3]):
        convolution(input)
        other(input)
    weight[...] = bias[...] = 0
    with replays_only():
        assert [outcome(convolution, input) for input in inputs] == expected
    plain = convolution(inputs[0])
    np.testing.assert_allclose(convolution(inputs[0], residual=np.ones_like(plain)), plain + 1, atol=1e-4)
    assert outcome(convolution, inputs[0]) == expected[0]


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_a_convolution_outlives_the_original(duplicate):
    original = fc.Convolution(W, np.arange(6))
    expected = outcome(original, X)
    copied, reference = duplicate(original), weakref.ref(original)
    del original
    _litter = overwrite_freed_memory()
    assert reference() is None
    assert outcome(copied, X) == expected
    with replays_only():
        assert outcome(copied, X) == expected


def test_a_bound_call_keeps_all_that_it_reads():
    bias, input = np.arange(6), X.astype(np.float64)
    residual = fc.conv2d(input, -W)
    expected = fc.Convolution(W, bias)(input, residual=residual)
    bound = fc.Convolution(W, bias).bind(input.copy(), np.empty_like(expected), residual.copy())
    runtime.forget_plans()
    _litter = overwrite_freed_memory()
    np.testing.assert_array_equal(bound(), expected)


@pytest.mark.parametrize("function", [fc.filter2d, signal.convolve, ndimage.gaussian_filter])
def test_filters_can_be_pickled(function):
    assert pickle.loads(pickle.dumps(function)) is function
