"""The FFT's results on any data, against direct sums in NumPy."""

import numpy as np
import pytest
import scipy.signal
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import _fft, ndimage, signal
from fastconv.filters import _engine

pytestmark = pytest.mark.usefixtures("instruction_set")
SHAPES = [((3000,), (101,)), ((700,), (700,)), ((70, 90), (11, 14)), ((12, 20, 25), (4, 5, 6))]
every_shape = pytest.mark.parametrize(("size", "taps"), SHAPES)
every_float = pytest.mark.parametrize("dtype", [np.float32, np.float64])


def convolved(first, second):
    """The full convolution, in the arrays' own arithmetic, with no product outside their overlap."""
    out = np.zeros(np.add(first.shape, second.shape) - 1, np.result_type(first, second))
    with np.errstate(all="ignore"):
        for tap, weight in np.ndenumerate(second):
            out[tuple(map(slice, tap, np.add(tap, first.shape)))] += first * weight
    return out


def noise(*shapes, dtype=float):
    random = np.random.default_rng(0)
    return [random.standard_normal(shape).astype(dtype) for shape in shapes]


def assert_near(result, expected, where=..., share=20):
    error = share * np.finfo(result.dtype).eps * np.abs(expected[where]).max()
    assert_allclose(result[where], expected[where], rtol=0, atol=error)


@pytest.mark.kernel
@pytest.mark.sanitized
def test_any_shapes_modes_and_dtypes(prefer_fft):
    for seed in range(60):
        random = np.random.default_rng(seed)
        rank = seed % 3 + 1
        shapes = np.sort(random.integers(2, [900, 30, 9][rank - 1], (2, rank)), axis=0)[:: (-1) ** (seed // 3)]
        dtypes = random.choice(["f4", "f8", "c8", "c16", ">f8", "i2"], 2)
        first, second = (
            (
                random.normal(0, 30, shape) + 1j * random.normal(0, 30, shape)
                if "c" in dtype
                else random.normal(0, 30, shape)
            )
            .astype(dtype)
            .T.copy()
            .T
            for shape, dtype in zip(shapes, dtypes, strict=True)
        )
        full = convolved(first.astype(complex), second.astype(complex))
        for mode, shape in {"full": full.shape, "same": first.shape, "valid": abs(shapes[0] - shapes[1]) + 1}.items():
            starts, result = (np.array(full.shape) - shape) // 2, signal.fftconvolve(first, second, mode)
            error = 20 * np.finfo(result.dtype).eps * np.abs(full).max()
            assert_allclose(result, full[tuple(map(slice, starts, starts + shape))], rtol=0, atol=error)
    assert len(prefer_fft) >= 180


@every_float
@pytest.mark.parametrize("factor", [1, 3, 5, 9, 15])
def test_every_radix_shared_among_threads(dtype, factor):
    length = factor << (15 - factor.bit_length() + 1)
    first, second = noise(length - 9, length, dtype=dtype)
    expected = np.fft.irfft(np.fft.rfft(first * 1.0, 4 * length) * np.fft.rfft(np.float64(second), 4 * length))
    results = []
    for count in (1, 2, 3):
        with fc.threads(count):
            results.append(signal.fftconvolve(first, second))
    assert_near(results[0], expected[: 2 * length - 10])
    assert results[0].tobytes() == results[1].tobytes() == results[2].tobytes()


@pytest.mark.parametrize("dtype", [float, complex])
def test_a_kernel_for_each_row(prefer_fft, dtype):
    for shapes in [((3, 4, 50), (3, 4, 20)), ((3, 1, 50), (1, 4, 60)), ((3, 4, 50), (3, 1, 20))]:
        first, second = (array * (1 + 2j if dtype is complex else 1) for array in noise(*shapes))
        first[1, 0, 7], second[0, 0, 3] = np.nan, np.nan
        expected = [
            [np.convolve(first[i, j % first.shape[1]], second[i % len(second), j % second.shape[1]]) for j in range(4)]
            for i in range(3)
        ]
        assert_allclose(signal.fftconvolve(first, second, axes=2), expected, rtol=0, atol=1e-12)
    assert prefer_fft


@pytest.mark.sanitized
@every_shape
@every_float
@pytest.mark.parametrize("share", [0, 0.3])
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("value", [-9999e3, 9.96921e36, np.nan, -np.inf])
def test_a_fill_value_stays_in_its_windows(prefer_fft, size, taps, dtype, share, side, value):
    arrays = noise(size, taps, dtype=dtype)
    if side and arrays[1].size < 256 and np.isfinite(value):
        arrays = noise(size, np.multiply(taps, 3), dtype=dtype)
    arrays[1 - side] *= 1e-3
    clean = convolved(*map(np.float64, arrays))
    arrays[side][tuple(slice(length // 2, int(length * (0.5 + share)) + 1) for length in arrays[side].shape)] = value
    expected, result = convolved(*map(np.float64, arrays)), signal.fftconvolve(*arrays)
    assert_near(result, clean, expected == clean, 50)
    if np.isfinite(value):
        assert_near(result, expected)
    else:
        assert_array_equal(result[expected != clean], expected[expected != clean])
    assert prefer_fft


@every_shape
@every_float
def test_fill_values_of_several_sizes(prefer_fft, size, taps, dtype):
    values, kernel = noise(np.multiply(size, 2), np.maximum(np.floor_divide(taps, 3), 2), dtype=dtype)
    for index, value in enumerate([1e30, 1e17, 1e8]):
        values.flat[values.size * (index + 1) // 4] = value
    expected, result = convolved(np.float64(values), np.float64(kernel)), signal.fftconvolve(values, kernel)
    for ceiling in (1e5, 1e12, 1e25):
        assert_near(result, expected, convolved(1.0 * (values > ceiling), np.ones(kernel.shape)) == 0, 50)


@every_float
def test_infinities_keep_their_signs(prefer_fft, dtype):
    values, kernel = noise(2000, 50, dtype=dtype)
    values[[100, 500, 520, 900, 910, 1500]] = np.inf, np.inf, -np.inf, np.nan, np.inf, -np.inf
    kernel[7] = 0
    for weights in (kernel, np.abs(kernel) + 1):
        expected = convolved(values, weights)
        assert_allclose(signal.fftconvolve(values, weights), expected, rtol=0, atol=1e-3)


@every_float
@pytest.mark.parametrize("stars", [3, 400, 4000])
def test_point_sources_leave_the_sky_black(prefer_fft, dtype, stars):
    random = np.random.default_rng(0)
    sky, kernel = np.zeros((150, 260), dtype), random.random((15, 15)) + 0.1
    sky[random.integers(150, size=stars), random.integers(130, size=stars)] = 10 ** random.uniform(0, 2, stars)
    expected = convolved(np.float64(sky), kernel)[7:-7, 7:-7]
    for result in (
        signal.fftconvolve(sky, kernel.astype(dtype), "same"),
        fc.filter2d(sky, kernel[::-1, ::-1], border="constant"),
    ):
        assert_near(result, expected)
        assert_array_equal(np.sign(result), np.sign(expected))


@every_float
@pytest.mark.parametrize("exponent", [-100, 100])
def test_huge_and_tiny_values(prefer_fft, dtype, exponent):
    values, kernel = noise(3000, 200, dtype=dtype)
    exponent *= 9 if dtype == np.float64 else 1
    expected = np.ldexp(convolved(np.float64(values), np.float64(kernel)), exponent)
    assert_near(signal.fftconvolve(np.ldexp(values, exponent), kernel), expected)
    assert_near(signal.fftconvolve(values, np.ldexp(kernel, exponent)), expected)


def test_smooth_tails_take_one_run_of_transforms(prefer_fft, monkeypatch):
    transforms, transform = [], _fft.Spectra._transformed
    monkeypatch.setattr(_fft.Spectra, "_transformed", lambda *arguments: transforms.append(1) or transform(*arguments))
    bell, tails = np.exp(-(np.linspace(-40, 40, 8000) ** 2) / 2), np.exp(-abs(np.linspace(-20, 20, 4000)))
    assert_near(signal.fftconvolve(bell, tails), np.convolve(bell, tails))
    assert len(transforms) == 1


@pytest.mark.parametrize(("bits", "kernel_bits"), [(1, 1), (8, 8), (15, 15), (21, 21), (40, 9), (9, 42), (25, 25)])
def test_integers_are_exact(prefer_fft, bits, kernel_bits):
    random = np.random.default_rng(0)
    for low in (-1, 0.9):
        first, second = (
            random.integers(int(low * 2**n), 2**n, size) for n, size in ((bits, 5000), (kernel_bits, 2000))
        )
        expected = np.convolve(first, second)
        assert_array_equal(signal.convolve(first, second), expected)
        assert_array_equal(signal.fftconvolve(first, second), expected.astype(float))
    assert len(prefer_fft) >= 4


def test_integers_past_64_bits_overflow_or_round(prefer_fft):
    huge = np.full(300, 2**62 + 12345)
    with pytest.raises(OverflowError, match="int64"):
        signal.convolve(huge, huge)
    assert signal.convolve(huge, np.int64([1, -1] * 40))[:2].tolist() == [2**62 + 12345, 0]
    assert_array_equal(
        signal.fftconvolve(huge, huge), np.convolve(huge.astype(object), huge.astype(object)).astype(float)
    )


@pytest.mark.parametrize("dtype", ["?", "u1", "u2", "f4", "f8"])
@pytest.mark.parametrize("mode", ["symmetric", "wrap", "constant"])
def test_counts_in_a_mask_are_exact(prefer_fft, dtype, mode):
    mask = ((noise((90, 130))[0] > -1) * 255).astype(dtype)
    disc = (np.hypot(*np.ogrid[-7:8, -7:8]) <= 7) * 1.0
    expected = np.einsum("...ij,ij", sliding_window_view(np.pad(mask * 1.0, 7, mode), disc.shape), disc)
    assert_array_equal(ndimage.correlate(mask, disc, np.float64, mode.replace("symmetric", "reflect")), expected)
    assert_array_equal(fc.filter2d(mask, disc, border=mode), expected)
    assert len(prefer_fft) == 2


def test_direct_functions_never_transform_fractions(prefer_fft):
    image, kernel = noise((60, 70), (15, 15))
    for weights in (kernel, np.rint(kernel)):
        (
            ndimage.convolve(image, weights),
            signal.convolve2d(image, weights),
            signal.convolve(image, weights, method="direct"),
        )
    (
        ndimage.convolve(np.rint(image), kernel),
        signal.convolve2d(np.float32(np.rint(image * 1e6)), np.float32(np.rint(kernel))),
    )
    assert not prefer_fft


@pytest.fixture
def only_fft(monkeypatch):
    """Fail on dense direct sums, whose cost is the product of the two sizes."""
    for name in ("run_dense", "_plain_sums", "_correlate_bad_weights"):
        monkeypatch.setattr(_engine, name, lambda *arguments, name=name: pytest.fail(f"{name} ran"))


def test_a_box_that_the_stencil_declines_is_transformed(only_fft):
    counts = np.random.default_rng(0).integers(2**45, size=20000)
    sums = np.cumsum(np.pad(counts, (5000, 4999)))
    assert_array_equal(signal.convolve(counts, np.ones(5000, int)), sums[5000:] - sums[:-5000])
    assert not signal.convolve(counts, np.zeros(5000, int)).any()
    result = signal.fftconvolve(np.float32(counts), np.full(5000, 2.0**-120, np.float32))
    assert_near(result, (sums[5000:] - sums[:-5000]) * 2.0**-120)


def test_an_outer_product_on_many_channels_is_transformed(only_fft):
    cube, line = noise((90, 100, 40), 61)
    kernel = np.outer(line, line)[..., None]
    assert_near(signal.fftconvolve(cube, kernel, "same"), scipy.signal.fftconvolve(cube, kernel, "same"))


def test_huge_floats_do_not_count_as_integers(only_fft):
    values, kernel = noise(9000, 3000)
    counts = (values * 100).astype(np.int16)
    assert_near(signal.fftconvolve(counts, kernel * 1e100), np.convolve(counts, kernel * 1e100))


def test_gaps_in_float16_are_transformed(only_fft):
    values, kernel = noise(9000, 3000, dtype=np.float16)
    kernel[:1000:3] = np.nan
    expected = np.convolve(np.float64(values), np.float64(kernel))
    assert_allclose(signal.fftconvolve(values, kernel), expected, rtol=0, atol=1e-3)
    assert_allclose(signal.convolve(values, kernel), expected, rtol=1e-3, atol=1e-3)


def test_four_axes_are_sliced_along_the_shortest(prefer_fft):
    first, second = noise((300, 3, 4, 2), (200, 3, 3, 2))
    assert_near(signal.convolve(first, second), convolved(first, second))
    assert len(prefer_fft) == 2


def test_an_infinite_weight_leaves_tiny_ones_their_digits(prefer_fft):
    values, kernel = noise(500, 300)
    kernel *= 1e-20
    kernel[-1] = np.inf
    assert_near(signal.fftconvolve(values, kernel), convolved(values, kernel), slice(299))
