"""What the direct filters promise: SciPy's bits, equal outputs for equal windows, and 8-bit and 16-bit pictures."""

import math
import platform
import warnings

import numpy as np
import pytest
import scipy.ndimage
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import ndimage, signal
from fastconv.filters import _engine, _linear

pytestmark = pytest.mark.usefixtures("instruction_set")
RANDOM = np.random.default_rng(0)
PHOTO = RANDOM.normal(300, 20, (75, 530))
DISC = np.hypot(*np.ogrid[-11:12, -11:12]) <= 11
BELL = np.exp(-np.add.outer(*[np.arange(-20, 21) ** 2] * 2) / 8) / 25
CALLS = {
    "dense": lambda module, image: module.correlate(image, PHOTO[:5, :7] / 1000 - 0.3),
    "disc": lambda module, image: module.convolve(image, DISC / DISC.sum(), mode="wrap"),
    "tails below the rounding": lambda module, image: module.convolve(image, BELL),
    "nearly symmetric": lambda module, image: module.correlate1d(image, np.sin(np.linspace(0, np.pi, 21)) / 9, 0),
    "even length": lambda module, image: module.convolve1d(image, [0.1, 0.4, 0.4, 0.1], mode="constant", cval=0.3),
    "gaussian": lambda module, image: module.gaussian_filter(image, (1.7, 3)),
    "float32 sigma": lambda module, image: module.gaussian_filter(image, np.float32([1.7, 2.3]), (3, 2)),
    "reversed axes": lambda module, image: module.gaussian_filter(image, 2, axes=(1, 0), mode="constant", cval=7.7),
    "wide gaussian": lambda module, image: module.gaussian_filter(image, (2, 60), 1, mode="nearest"),
    "sobel": lambda module, image: module.sobel(image),
    "laplace": lambda module, image: module.laplace(image),
    "gaussian laplace": lambda module, image: module.gaussian_laplace(image, 1.5),
    "magnitude": lambda module, image: module.gaussian_gradient_magnitude(image, 1.5),
    "into Fortran order": lambda module, image: module.correlate(
        image, PHOTO[:4, :3], np.empty(image.shape, "f4", "F")
    ),
    "idle axes": lambda module, image: module.convolve(
        image.reshape(15, 5, 106, 5, order="A"), PHOTO[:3, :4].reshape(1, 3, 4, 1), mode="constant", cval=0.3
    ),
    "infinite pair": lambda module, image: module.correlate1d(image - image.dtype.type(300), [np.inf, 1, np.inf]),
    "complex magnitude": lambda module, image: module.gaussian_gradient_magnitude(image * -1j, 1.5),
    "volume": lambda module, image: module.gaussian_filter(image.reshape(75, 10, 53, order="A"), 1.2),
    "dense volume": lambda module, image: module.correlate(
        image.reshape(75, 10, 53, order="A"), PHOTO[:3, :6].reshape(3, 2, 3)
    ),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="SciPy fuses its multiplications and additions elsewhere")
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("dtype", "order"), [("f4", "C"), ("f4", "F"), (">f4", "C"), ("f8", "C"), (">f8", "F")])
def test_scipys_bits(name, dtype, order):
    image = PHOTO.astype(dtype, order)
    result, expected = CALLS[name](ndimage, image), CALLS[name](scipy.ndimage, image)
    assert (result.dtype, result.strides) == (expected.dtype, expected.strides)
    assert result.tobytes() == expected.tobytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="SciPy fuses its multiplications and additions elsewhere")
@pytest.mark.parametrize("name", ["sobel", "prewitt", "laplace"])
@pytest.mark.parametrize("shape", [(300,), (70, 5), (45, 150), (9, 40, 70)])
@pytest.mark.parametrize("order", "CF")
def test_differences_of_float32_keep_scipys_bits_at_any_magnitude(name, shape, order):
    random = np.random.default_rng(1)
    special = np.float32([0, -0.0, 1e-45, -3e-39, 3e38, -3.4e38, 2**24, 1, np.inf, np.nan])
    image = (random.normal(size=shape) * 10.0 ** random.integers(-12, 12, shape)).astype(np.float32, order)
    is_special = random.random(shape) < np.linspace(0, 1, shape[-1])
    image[is_special] = random.choice(special, is_special.sum(), p=[0.124] * 8 + [0.004] * 2)
    for options in ({}, {"mode": "constant", "cval": 0.5}, {"mode": "constant", "cval": 0.1}, {"mode": "wrap"}):
        for axis in [()] if name == "laplace" else np.ndindex(len(shape)):
            result = getattr(ndimage, name)(image, *axis, **options)
            with np.errstate(all="ignore"):
                expected = getattr(scipy.ndimage, name)(image, *axis, **options)
            assert_array_equal(result, expected)
            assert_array_equal(np.signbit(result[result == 0]), np.signbit(expected[result == 0]))


@pytest.mark.parametrize("name", ["sobel", "prewitt", "laplace"])
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("cval", [1 + 2j, 0j])
def test_differences_with_a_complex_border(name, dtype, cval):
    image = (PHOTO[:9, :20] + 1j * PHOTO[9:18, :20]).astype(dtype)
    ours, theirs = (getattr(module, name)(image, mode="constant", cval=cval) for module in (ndimage, scipy.ndimage))
    assert_allclose(ours, theirs, 0, 1e-3, strict=True)


@pytest.mark.parametrize("height", [8, 31, 33, 70, 300])
@pytest.mark.parametrize("mode", ["reflect", "wrap", "nearest"])
def test_fortran_order_gives_the_bits_of_c_order(height, mode):
    for dtype in (np.float32, np.float64, np.uint8):
        image = np.resize(PHOTO / 2, (height, 85)).astype(dtype)
        for call in (
            lambda image: ndimage.gaussian_filter(image, (12, 1), mode=mode),
            lambda image: ndimage.sobel(image, 0, np.float32, mode),
            lambda image: ndimage.maximum_filter(image, (41, 3), mode=mode),
        ):
            assert_array_equal(call(np.asfortranarray(image)), call(image))


def test_axes_of_one_tap_stay_compiled(monkeypatch):
    monkeypatch.delattr(_engine, "_plain_sums")
    assert (ndimage.convolve(np.ones((2, 9, 9, 3)), np.ones((1, 3, 3, 1))) == 9).all()


def test_a_derivative_of_one_tap_is_zero():
    assert not ndimage.gaussian_filter(PHOTO.astype(np.int16), 0.1, order=(0, 1)).any()


def test_a_border_of_negative_zero(monkeypatch):
    monkeypatch.setattr(_engine, "_SMALL_JOB_CYCLES", 0)
    arguments = PHOTO.astype(np.uint16), np.ones((5, 5)), np.int32, "constant", -0.0
    assert_array_equal(ndimage.correlate(*arguments), scipy.ndimage.correlate(*arguments))


def test_an_unused_cval_leaves_integers_exact():
    assert (ndimage.correlate1d(np.arange(3) + 2**60, [1, 1, 1], cval=np.nan) - 3 * 2**60).tolist() == [1, 3, 5]


def test_a_mean_of_huge_floats_is_finite():
    image = np.full((300, 300), -3e38, np.float32)
    assert_allclose(fc.filter2d(image, np.ones((7, 7)) / 49), image, rtol=1e-6)


def test_flat_images_stay_flat():
    assert (ndimage.convolve(np.ones((512, 512)), DISC) == DISC.sum()).all()
    assert not ndimage.gaussian_filter(np.full((64, 64), 0.7), 2, order=(1, 0)).any()
    assert ndimage.gaussian_filter(np.ones((64, 64), np.float32), 2).max() == 1
    laplacian = np.array([[1, 4, 1], [4, -20, 4], [1, 4, 1]]) / 6
    assert np.abs(ndimage.convolve(np.full((9, 9), 101325, np.float32), laplacian)).max() < 1e-10
    flat = np.full((300, 330), 0.7)
    for result in (
        ndimage.uniform_filter(flat, (31, 100)),
        ndimage.correlate(flat, BELL),
        signal.convolve2d(flat, BELL, "valid"),
        signal.convolve(flat.ravel(), BELL.ravel(), "valid", "direct"),
    ):
        assert len(np.unique(result)) == 1


@pytest.mark.parametrize("convolve", [ndimage.convolve, signal.convolve2d])
def test_stars_cast_no_negative_light(convolve):
    sky = np.zeros((200, 200))
    sky[50, 60], sky[90, 95] = 1234.5, 0.7
    assert convolve(sky, BELL).min() == 0


def test_heat_is_kept():
    ours = theirs = RANDOM.normal(288, 1, (32, 32)).astype(np.float32)
    kernel, start = np.array([[0, 0.2, 0], [0.2, 0.2, 0.2], [0, 0.2, 0]]), ours.mean(dtype=float)
    for _ in range(5000):
        ours, theirs = ndimage.convolve(ours, kernel, mode="wrap"), scipy.ndimage.convolve(theirs, kernel, mode="wrap")
    assert abs(ours.mean(dtype=float) - start) <= abs(theirs.mean(dtype=float) - start) + 1e-4


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("size", [2, 7, 10, 16, 23, 64, 255])
def test_uniform_filter_is_no_less_accurate_than_scipys(dtype, size):
    image = PHOTO.astype(dtype)
    exact = np.pad(image.astype(np.longdouble), (size // 2, (size - 1) // 2), "symmetric")
    for axis in (0, 1):
        exact = sliding_window_view(exact, size, axis).mean(axis=-1)
    ours, theirs = (np.abs(module.uniform_filter(image, size) - exact) for module in (ndimage, scipy.ndimage))
    assert ours.max() <= theirs.max() and ours.mean() <= theirs.mean()


def test_an_answer_does_not_depend_on_earlier_calls():
    for _ in range(2):
        with pytest.raises(TypeError):
            ndimage.uniform_filter(PHOTO, 3, origin=(0.0, 0))
        ndimage.uniform_filter(PHOTO, 3, origin=(0, 0))
        with warnings.catch_warnings(action="error"), pytest.raises(RuntimeWarning, match="overflow"):
            signal.convolve2d(*[np.ones((3, 3), np.float32)] * 2, fillvalue=1e300)
        with warnings.catch_warnings(action="ignore"):
            signal.convolve2d(*[np.ones((3, 3), np.float32)] * 2, fillvalue=1e300)


def test_a_result_that_must_fit_is_computed_once(monkeypatch):
    writes, write = [], _linear.Separable.write
    monkeypatch.setattr(_linear.Separable, "write", lambda *arguments: writes.append(write(*arguments)))
    picture = PHOTO.astype(np.uint8)
    ndimage.gaussian_filter(picture, 2, output=np.empty_like(picture))
    ndimage.sobel(picture, output=np.empty(picture.shape, np.int16))
    assert len(writes) == 2


def test_another_librarys_masked_array():
    class Masked(np.ndarray):
        mask = _mask = PHOTO > 330

    expected = ndimage.gaussian_filter(np.where(PHOTO > 330, np.nan, PHOTO), 2, nan_policy="omit")
    assert_allclose(ndimage.gaussian_filter(PHOTO.view(Masked), 2, nan_policy="omit"), expected, rtol=1e-13)


@pytest.mark.parametrize("mode", ["reflect", "constant", "wrap"])
@pytest.mark.parametrize("cval", [2.5, np.nan])
@pytest.mark.parametrize("shape", [(40, 50), (9, 12, 20)])
def test_omitting_along_several_axes(mode, cval, shape):
    values = PHOTO.ravel()[: math.prod(shape)].reshape(shape)
    is_present, is_filled = values < 315, not np.isnan(cval)
    for name, size in (("gaussian_filter", 1.5), ("uniform_filter", 11)):
        filter = getattr(scipy.ndimage, name)
        expected = filter(values * is_present, size, mode=mode, cval=cval if is_filled else 0)
        expected /= filter(is_present * 1.0, size, mode=mode, cval=float(is_filled))
        result = getattr(ndimage, name)(
            np.where(is_present, values, np.nan), size, mode=mode, cval=cval, nan_policy="omit"
        )
        assert_allclose(result, expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_omitting_nothing_changes_nothing_whatever_the_weights_dtype(dtype):
    kernel = (PHOTO[:15, :15] * 1.1).astype(dtype)
    assert_allclose(ndimage.convolve(PHOTO, kernel, nan_policy="omit"), ndimage.convolve(PHOTO, kernel), rtol=1e-13)


BINOMIAL = np.array([1, 4, 6, 4, 1])
WHOLE_KERNELS = {  # name: whole weights and their divisor
    "blur": ([[1, 2, 1], [2, 4, 2], [1, 2, 1]], 16),
    "binomial": (np.outer(BINOMIAL, BINOMIAL), 256),
    "sharpen": ([[0, -1, 0], [-1, 5, -1], [0, -1, 0]], 1),
    "sobel": ([[-1, 0, 1], [-2, 0, 2], [-1, 0, 1]], 1),
    "half a sobel": ([[-1, -2, -1], [0, 0, 0], [1, 2, 1]], 2),
    "emboss": ([[-2, -1, 0], [-1, 3, 1], [0, 1, 2]], 3),
    "loud": ([[100, 101], [-90, 30]], 1),
    "streak": (np.ones((1, 9)), 9),
    "disc": (DISC[::3, ::3], 37),
    **{f"box {side}": (np.ones((side, side)), side**2) for side in (2, 3, 5, 7, 11, 15, 17)},
}


@pytest.mark.kernel
@pytest.mark.sanitized
@pytest.mark.parametrize("name", WHOLE_KERNELS)
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_pictures_round_to_the_nearest(monkeypatch, name, dtype):
    monkeypatch.setattr(_engine, "_SMALL_JOB_CYCLES", 0)
    weights, divisor = np.array(WHOLE_KERNELS[name][0], np.int64), WHOLE_KERNELS[name][1]
    highest, random = np.iinfo(dtype).max, np.random.default_rng(0)
    for shape, border in [((21, 300), "symmetric"), ((9, 67, 3), "constant"), ((6, 5), "edge"), ((5, 2300, 4), "wrap")]:
        picture = random.integers(0, highest, shape, dtype, endpoint=True)
        picture[: shape[0] // 2, : shape[1] // 2] = highest
        padding = [(taps // 2, (taps - 1) // 2) for taps in weights.shape] + [(0, 0)] * (len(shape) - 2)
        sums = np.einsum(
            "...ij,ij", sliding_window_view(np.pad(picture, padding, border), weights.shape, (0, 1)), weights
        )
        result, exact = (
            fc.filter2d(picture, weights / divisor, border=border, dtype=dtype),
            (sums / divisor).clip(0, highest),
        )
        if dtype == np.uint8:
            assert_array_equal(result, np.rint(exact))
        else:
            assert np.abs(result - exact).max() < 0.51
