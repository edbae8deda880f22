"""Known values, exactness, locality, memory and errors."""

import subprocess
import sys
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import ndimage, signal
from fastconv.filters import _window

RANDOM = np.random.default_rng(0)
IMAGE = RANDOM.standard_normal((150, 170))
KERNEL = RANDOM.standard_normal((41, 41))
FILTERS = {  # name: the filter, and the side of its window
    "dense": (lambda image: ndimage.correlate(image, KERNEL[:5, :5]), 5),
    "outer product": (lambda image: ndimage.convolve(image, np.outer(KERNEL[0, :9], KERNEL[1, :9])), 9),
    "transformed": (lambda image: signal.fftconvolve(image, KERNEL.astype(image.dtype), "same"), 41),
    "gaussian": (lambda image: ndimage.gaussian_filter(image, 1.0), 9),
    "box": (lambda image: ndimage.uniform_filter(image, 67), 67),
}


def direct(image, kernel, mode="symmetric"):
    padding = [(taps // 2, (taps - 1) // 2) for taps in kernel.shape] + [(0, 0)] * (image.ndim - 2)
    return np.einsum("...ij,ij->...", sliding_window_view(np.pad(image, padding, mode), kernel.shape, (0, 1)), kernel)


def test_scipy_is_not_imported():
    code = "import sys, fastconv as f; f.signal.convolve(1, 1); f.ndimage.sobel([1.]); print('scipy' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_centring_of_even_kernels():
    line, kernel = np.arange(1, 6), np.array([1, 10])
    assert signal.convolve2d([line], [kernel], "same").tolist() == [[1, 12, 23, 34, 45]]
    assert signal.correlate2d([line], [kernel], "same").tolist() == [[21, 32, 43, 54, 5]]
    assert ndimage.convolve(line, kernel, mode="constant").tolist() == [12, 23, 34, 45, 50]
    assert fc.filter2d([line], [kernel], border="constant").tolist() == [[10, 21, 32, 43, 54]]


@pytest.mark.kernel
def test_values_that_other_libraries_miss(instruction_set):
    assert ndimage.correlate([1.0, 2.0], np.ones(17)).tolist() == [25, 26]
    assert_array_equal(ndimage.uniform_filter([1, np.nan, 1, 1, 1, 1, 1]), [np.nan] * 3 + [1] * 4)
    assert ndimage.uniform_filter([0.1, 0.7, 0.2, 0, 0, 0, 0])[4:].tolist() == [0, 0, 0]
    assert ndimage.uniform_filter([1, 1e17, 1, 1, 1, 1, 1])[3:].tolist() == [1, 1, 1, 1]
    assert ndimage.correlate([1, np.nan, 3], [1, 0, 1])[1] == 4
    assert signal.correlate([1j], [2j]) == ndimage.correlate([1j], [2j]) == 2
    for scale in (1e-17, 1e-50):
        result = ndimage.correlate1d(np.float32([1e20, 2e20, 4e20]), np.array([-1, 0, 1]) * scale)
        assert_allclose(result, np.array([1e20, 3e20, 2e20]) * scale, rtol=1e-6)
    lowest = np.finfo(np.float32).min
    assert_allclose(ndimage.uniform_filter(np.full((9, 9), lowest), 4), lowest, rtol=1e-6)


def test_smoothing_keeps_a_constant_integer_image(instruction_set):
    for level in (*range(256), 65535):
        image = np.full((3, 3), level, np.min_scalar_type(level))
        assert_array_equal(ndimage.gaussian_filter(image, 2), image)
        assert_array_equal(ndimage.uniform_filter(image, 7), image)
        assert_array_equal(ndimage.convolve(image, np.ones((3, 3)) / 9), image)


def test_output_may_overlap_the_input():
    line = np.arange(1.0, 6)
    assert ndimage.correlate1d(line, [1, 2, 1], output=line) is line
    assert line.tolist() == [5, 8, 12, 16, 19]
    square = IMAGE[:150, :150].copy()
    assert_array_equal(ndimage.gaussian_filter(square, 1, output=square.T), ndimage.gaussian_filter(IMAGE[:, :150], 1))


@pytest.mark.parametrize("dtype", ["u1", ">u2"])
def test_overflow_names_a_dtype_and_writes_nothing(instruction_set, dtype):
    line, out = np.array([200, 200, 200, 0, 0, 0], np.uint8), np.full(6, 7, dtype)
    with pytest.raises(OverflowError, match=r"output=np\.int16"):
        ndimage.gaussian_filter(line, 1, order=1, output=out)
    with pytest.raises(OverflowError, match=r"output=np\.float64"):
        ndimage.uniform_filter([1, 1, 1, 1, 1, np.nan], output=out)
    assert (out == 7).all()
    with pytest.raises(OverflowError, match=r"np\.int32"):
        signal.correlate2d(np.full((2, 2), 256, np.uint16), np.full((2, 2), 256, np.uint16))
    with pytest.raises(OverflowError, match=r"np\.float64"):
        signal.fftconvolve(np.uint8([16]), np.uint8([16]))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "u4", "i4", "u8", "i8"])
def test_integer_sums_are_exact_up_to_the_limits(instruction_set, dtype):
    limits = np.iinfo(dtype)
    line = np.array([limits.max - 1, 1, 0, limits.min + 1, 0], dtype)
    expected = [limits.max - 1, limits.max, 1, limits.min + 1, limits.min + 1, 0]
    assert signal.convolve(line, np.ones(2, dtype)).tolist() == expected
    assert ndimage.convolve(line, [1.0, 1.0], mode="constant").tolist() == expected[1:]
    line[1] = 2
    with pytest.raises(OverflowError):
        signal.convolve(line, np.ones(2, dtype))
    ramp = np.array([[limits.max - 9, limits.max - 8, limits.max - 5]] * 2, dtype)
    assert ndimage.sobel(ramp)[0].tolist() == [4, 16, 12]
    for mode in ("reflect", ["wrap", "reflect"]):
        assert ndimage.laplace(ramp, np.int8, mode)[0].tolist() == [1, 2, -3]


def test_integer_sums_are_exact_through_the_fft(prefer_fft):
    random = np.random.default_rng(0)
    first, second = random.integers(-30000, 30000, 9000), random.integers(-3000, 3000, 2000)
    assert_array_equal(signal.convolve(first, second), np.convolve(first, second))
    assert prefer_fft


def test_rare_dtypes():
    thirds = np.array([Fraction(1, 3), Fraction(2, 3)])
    assert signal.convolve(thirds, thirds).tolist() == [Fraction(1, 9), Fraction(4, 9), Fraction(4, 9)]
    assert signal.convolve([True, True, False, False], [True, True]).tolist() == [True, True, True, False, False]
    unaligned = np.zeros(41, np.uint8)[1:].view(np.float64)
    unaligned[:] = range(5)
    assert ndimage.uniform_filter(unaligned, 2).tolist() == [0, 0.5, 1.5, 2.5, 3.5]
    assert ndimage.gaussian_filter(np.float64(3), 1) == 3
    assert ndimage.sobel(np.empty((0, 4))).shape == (0, 4)


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_bad_element_changes_only_its_windows(instruction_set, prefer_fft, name, dtype):
    filter, side = FILTERS[name]
    image = IMAGE.astype(dtype)
    clean = filter(image)
    outside = np.ones(image.shape, bool)
    outside[75 - side // 2 : 76 + side // 2, 80 - side // 2 : 81 + side // 2] = False
    for value in (1e9, 1e36, np.inf, np.nan):
        image[75, 80] = value
        result = filter(image)
        assert_allclose(result[outside], clean[outside], rtol=0, atol=50 * np.finfo(dtype).eps * np.abs(clean).max())
    assert_array_equal(np.isnan(result), ~outside)
    assert bool(prefer_fft) == (name == "transformed")


@pytest.mark.parametrize("mode", ["symmetric", "wrap", "constant"])
def test_fft_on_colour_images_with_a_hole_in_the_kernel(prefer_fft, mode):
    image, kernel = np.dstack([IMAGE[:60], IMAGE[60:120]]), KERNEL[:15, :20].copy()
    kernel[:8, :8] = 0
    expected = direct(image, kernel, mode)
    image[30, 50, 1], image[2, 168, 0] = 1e30, np.nan
    kept = direct((image != np.dstack([IMAGE[:60], IMAGE[60:120]])) * 1.0, 1.0 * (kernel != 0), mode) == 0
    assert_allclose(fc.filter2d(image, kernel, border=mode)[kept], expected[kept], rtol=0, atol=1e-11)
    assert prefer_fft


def test_nan_in_the_shorter_signal_stays_where_it_overlaps():
    short, long = np.array([np.nan, 1, 2, np.inf]), np.arange(1.0, 9)
    assert_array_equal(signal.convolve(short[:3], long), np.convolve(short[:3], long))
    assert_array_equal(signal.correlate(long, short[1:]), np.correlate(long, short[1:], "full"))


@pytest.mark.parametrize("name", FILTERS)
def test_same_bits_on_any_number_of_threads(instruction_set, name):
    image = np.tile(IMAGE.astype(np.float32), (2, 7))
    results = []
    for count in (1, 3):
        with fc.threads(count):
            results.append(FILTERS[name][0](image).tobytes())
    assert results[0] == results[1]


def test_rows_more_than_two_gigabytes_apart():
    source, target = (np.zeros((3, 2**30 + 64), np.uint8)[:, -5:] for _ in range(2))  # untouched pages cost nothing
    source[2] = 9
    ndimage.uniform_filter(source, output=target)
    assert target[:, 0].tolist() == [0, 3, 6]


def test_float32_error_bound(instruction_set):
    image, kernel = IMAGE.astype(np.float32), KERNEL[:11, :11]
    error = np.abs(fc.filter2d(image, kernel) - direct(image.astype(float), kernel))
    assert (error <= (kernel.size + 1) * 2.0**-24 * direct(np.abs(image), np.abs(kernel))).all()


@pytest.mark.parametrize("dtype", ["<f4", ">f4"])
@pytest.mark.parametrize(
    "filter",
    [
        lambda image, out: ndimage.gaussian_filter(image, 2, output=out, nan_policy="omit"),
        lambda image, out: ndimage.gaussian_gradient_magnitude(image, 1, out),
        lambda image, out: ndimage.correlate(image, KERNEL, out),
    ],
)
def test_a_mapped_file_is_not_copied(tmp_path, dtype, filter):
    image = np.memmap(tmp_path / "image", dtype, "w+", shape=(2500, 2000))
    image[:] = 1
    out = np.empty(image.shape, np.float32)
    tracemalloc.start()
    with fc.threads(1):
        filter(np.memmap(tmp_path / "image", dtype, "r", shape=image.shape), out)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < image.nbytes / 2


@pytest.mark.kernel
@pytest.mark.parametrize("mode", ["symmetric", "reflect", "edge", "wrap", "constant"])
@pytest.mark.parametrize(
    ("dtype", "result"),
    [("u1", "f4"), (">u2", "f4"), ("?", "f4"), ("f2", "f4"), ("i4", "f8"), ("f8", "f8"), ("g", "g")],
)
def test_filter2d(instruction_set, mode, dtype, result):
    for shape in ((2, 3), (9, 40, 3)):
        image = np.random.default_rng(0).integers(0, 200, shape).astype(dtype)
        filtered = fc.filter2d(image, KERNEL[:7, :4].tolist(), border=mode)
        assert filtered.dtype == result
        assert_allclose(
            filtered, direct(image.astype(float), KERNEL[:7, :4], mode), atol=1e-3 if result == "f4" else 1e-10
        )


@pytest.mark.kernel
def test_filter2d_names_and_rounding(instruction_set):
    pixels = np.array([[[20, 202, 56], [100, 198, 176], [132, 66, 100]]], np.uint8).transpose(0, 2, 1)
    assert fc.filter2d(pixels, [[-0.5, 1, -0.5]])[0, 1].tolist() == [164, 60, -50]
    values = np.array([[-300, -0.6, 0.4, 1.5, 2.5, 254.6, 1e30, np.inf]])
    assert fc.filter2d(values, [[1]], dtype="u1").tolist() == [[0, 0, 0, 2, 2, 255, 255, 255]]
    assert fc.filter2d(values, [[1]], dtype="i4").tolist() == [[-300, -1, 0, 2, 2, 255, 2**31 - 1, 2**31 - 1]]
    rows, columns = np.indices((5, 5))
    expected = {"edges": -6, "sharpen": 8, "blur": 10.5, "sobel_x": 32, "Sobel-Y": 24}
    assert {name: fc.filter2d(3 * rows + columns**2, name)[2, 2] for name in expected} == expected


@pytest.mark.parametrize("mode", ["symmetric", "wrap", "constant"])
def test_omitted_elements_are_left_out_and_the_rest_rescaled(monkeypatch, mode):
    monkeypatch.setattr(_window, "BLOCK_ELEMENTS", 3000)
    missing, kernel = IMAGE > 1, np.abs(KERNEL[:3, :5])
    missing[20:40, 20:40] = True
    with np.errstate(invalid="ignore"):
        present = direct(1.0 - missing, kernel, mode)
        if mode == "constant":
            present += direct(np.pad(np.zeros(IMAGE.shape), 2, constant_values=1), kernel)[2:-2, 2:-2]
        expected = direct(np.where(missing, 0, IMAGE), kernel, mode) / present * kernel.sum()
    assert np.isnan(expected).any()
    for image in (np.where(missing, np.nan, IMAGE), np.ma.array(IMAGE, mask=missing)):
        assert_allclose(fc.filter2d(image, kernel, border=mode, nan_policy="omit"), expected, atol=1e-12)
        scipy_mode = mode.replace("symmetric", "reflect")
        assert_allclose(ndimage.correlate(image, kernel, mode=scipy_mode, nan_policy="omit"), expected, atol=1e-12)


def test_omitting_in_smoothing_filters():
    flat = np.ma.array(np.full((9, 9), 7, np.uint8), mask=np.eye(9))
    flat.data[flat.mask] = 255
    assert (ndimage.gaussian_filter(flat, 1, nan_policy="omit") == 7).all()
    assert (ndimage.uniform_filter(flat, mode="constant", cval=np.nan, nan_policy="omit") == 7).all()
    assert_allclose(ndimage.convolve1d([1j, np.nan, 3j], [1, 1, 1], nan_policy="omit"), [3j, 6j, 9j])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ndimage.correlate1d(IMAGE, [1] * 4, origin=2), ValueError, "from -2 to 1"),
        (lambda: ndimage.convolve(IMAGE, np.ones((3, 3)), origin=-2), ValueError, "from -1 to 1"),
        (lambda: ndimage.sobel(IMAGE, output=np.broadcast_to(0.0, IMAGE.shape)), ValueError, "read-only"),
        (lambda: ndimage.gaussian_filter(IMAGE, np.nan), ValueError, "sigma must be finite"),
        (lambda: ndimage.gaussian_filter(IMAGE, 1, 2, nan_policy="omit"), ValueError, "order must be 0"),
        (lambda: ndimage.uniform_filter(np.ma.masked_less(IMAGE, 0)), TypeError, "nan_policy='omit'"),
        (lambda: ndimage.uniform_filter(IMAGE, nan_policy="raise"), ValueError, "'propagate' or 'omit'"),
        (lambda: signal.convolve([], [1]), ValueError, "must not be empty"),
        (lambda: signal.convolve(["a"], [1]), ValueError, "in1 must hold numbers"),
        (lambda: fc.filter2d(IMAGE, "emboss"), ValueError, "edges, sharpen"),
        (lambda: fc.filter2d(IMAGE, [1, 2, 1]), ValueError, "rows and columns"),
        (lambda: fc.filter2d(IMAGE[0], "blur"), ValueError, "height, width"),
        (lambda: fc.filter2d(IMAGE * 1j, "blur"), TypeError, "imaginary"),
        (lambda: fc.filter2d(IMAGE, "blur", border="nearest"), ValueError, "'edge'"),
        (lambda: fc.filter2d(IMAGE, "edges", nan_policy="omit"), ValueError, "sum of the weights"),
        (lambda: fc.filter2d([[np.nan]], "blur", dtype=np.uint8), OverflowError, "NaN"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize(
    "filter",
    [
        lambda mask: signal.convolve2d(mask, KERNEL[:3, :3]),
        lambda mask: signal.correlate(IMAGE, mask[:3, :3]),
        lambda mask: signal.convolve(mask[0], [1, 2]),
        lambda mask: ndimage.convolve(mask, KERNEL, output=float),
        lambda mask: ndimage.correlate(IMAGE, mask[:3, :3]),
        lambda mask: ndimage.correlate1d(IMAGE, mask[0, :5]),
        lambda mask: ndimage.uniform_filter(mask, output=float),
        lambda mask: ndimage.laplace(mask, output=int),
        lambda mask: fc.filter2d(mask, "blur"),
        lambda mask: fc.filter2d(np.ma.masked_array(mask, IMAGE > 2), "blur", nan_policy="omit"),
        lambda mask: fc.filter2d(IMAGE, mask[:3, :3]),
    ],
)
def test_true_is_one_whatever_its_byte(filter):
    mask = IMAGE > -1
    assert_array_equal(filter((mask * np.uint8(255)).view(bool)), filter(mask))
