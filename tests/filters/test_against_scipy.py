"""Random problems, compared with SciPy where it is right."""

import inspect
import platform

import numpy as np
import pytest

from fastconv import ndimage, signal
from fastconv.filters import _window

scipy_ndimage = pytest.importorskip("scipy.ndimage")
scipy_signal = pytest.importorskip("scipy.signal")

MODES = ["reflect", "constant", "nearest", "mirror", "wrap"]
DTYPES = ["f4", "f8", "f4", "f8", "u1", "u2", "i2", "i4", "i8", "c8", "c16", ">f4", ">i2"]


def pick(random, options):
    return options[random.integers(len(options))]


def random_array(random, shape, dtype):
    """In C order, in Fortran order, reversed or with gaps."""
    dtype = np.dtype(dtype)
    values = random.standard_normal(shape) if dtype.kind in "fc" else random.integers(0, 100, shape)
    array = (values + 1j * random.standard_normal(shape) if dtype.kind == "c" else values).astype(dtype)
    layout = random.integers(6)
    if layout == 0:
        return np.asfortranarray(array)
    if layout == 1:
        return np.flip(array)
    return np.repeat(array, 2, -1)[..., : shape[-1]] if layout == 2 else array


def random_shape(random):
    largest = pick(random, [(9,), (6000,), (9, 9), (70, 90), (12, 1500), (9, 700, 4), (9, 12, 70), (5, 6, 5, 40)])
    return tuple(random.integers([max(1, size // 3) for size in largest], largest).tolist())


def random_axes(random, rank):
    return None if random.random() < 0.4 else random.permutation(rank)[: random.integers(1, rank + 1)].tolist()


def assert_matches(result, expected, context):
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape), context
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(result, expected, err_msg=str(context))
    else:
        error = (1e-5 if np.finfo(expected.dtype).bits == 32 else 1e-12) * max(1, np.abs(expected).max())
        np.testing.assert_allclose(result, expected, rtol=0, atol=error, err_msg=str(context))


def compare(name, input, *arguments, **options):
    if input.dtype.kind in "iu":
        options.setdefault("output", np.float64)
    result, expected = (getattr(module, name)(input, *arguments, **options) for module in (ndimage, scipy_ndimage))
    context = (name, input.shape, input.dtype, input.strides, arguments, options)
    assert_matches(result, expected, context)
    assert result.flags.c_contiguous
    if name != "uniform_filter" and platform.machine() == "x86_64":
        assert result.tobytes() == expected.tobytes(), context


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(_window, "BLOCK_ELEMENTS", 3000)


@pytest.mark.parametrize(("ours", "theirs"), [(signal, scipy_signal), (ndimage, scipy_ndimage)])
def test_signatures(ours, theirs):
    for name in ours.__all__:
        mine, reference = (
            [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
            for module in (ours, theirs)
        )
        assert [parameter for parameter in mine if parameter[0] != "nan_policy"] == reference


@pytest.mark.sanitized
def test_ndimage_with_weights(instruction_set):
    for seed in range(300):
        random = np.random.default_rng(seed)
        input = random_array(random, random_shape(random), pick(random, DTYPES))
        axes = random_axes(random, input.ndim)
        sizes = [input.shape[axis] for axis in sorted(axes or range(input.ndim))]
        kernel = [random.integers(1, min([150, 13, 6, 4][len(sizes) - 1], 2 * size) + 1) for size in sizes]
        weights = random_array(random, kernel, pick(random, ["f8", "f4", "i8", "c16"]))
        if seed % 4 == 0:
            weights = np.prod(np.meshgrid(*(random.integers(-3, 4, taps) for taps in kernel), indexing="ij"), axis=0)
        options = {"mode": pick(random, MODES), "cval": pick(random, [0.0, 3])}
        if input.dtype.kind in "iu":
            options["output"] = {"i": np.int64, "f": np.float64, "c": np.complex128}[weights.dtype.kind]
        origins = [random.integers(-(taps // 2), (taps - 1) // 2 + 1) for taps in kernel]
        if axes and len(axes) < input.ndim:
            origins = [origins[sorted(axes).index(axis)] for axis in axes]
        name = pick(random, ["correlate", "convolve"])
        compare(name, input, weights, axes=axes, origin=origins, **options)
        compare(f"{name}1d", input, weights.ravel()[:200], random.integers(input.ndim), **options)


@pytest.mark.sanitized
def test_ndimage_axis_by_axis(instruction_set):
    for seed in range(150):
        random = np.random.default_rng(seed)
        input = random_array(random, random_shape(random), pick(random, DTYPES))
        axes = random_axes(random, input.ndim)
        count = len(axes or input.shape)
        modes = [pick(random, MODES) for _ in range(input.ndim)]
        options = {"mode": modes[:count] if seed % 2 else modes[0], "cval": pick(random, [0.0, 2.5]), "axes": axes}
        sigmas = [pick(random, [0, 0.6, 1.3, 4.0]) for _ in range(count)]
        compare("gaussian_filter", input, sigmas, random.integers(0, 4, count), **options)
        sizes = [pick(random, [1, 2, 5, 24, 37, 70, 131, 450]) for _ in range(count)]
        compare("uniform_filter", input, sizes, origin=[-(size // 3) for size in sizes], **options)
        compare("laplace", input, **options)
        compare("gaussian_laplace", input, 0.8, truncate=3, **options)
        if input.dtype.kind != "c":
            compare("gaussian_gradient_magnitude", input, 0.8, **options)
        compare(pick(random, ["sobel", "prewitt"]), input, seed % input.ndim, mode=modes, cval=options["cval"])


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2", "i8", ">u2"])
def test_integer_outputs_truncate_after_each_pass(instruction_set, dtype):
    random = np.random.default_rng(0)
    input = random_array(random, (11, 40, 50), dtype)
    for axes in (None, (2, 0)):
        compare("gaussian_filter", input, 1.2, output=input.dtype, axes=axes)
        compare("uniform_filter", input, 4, output=input.dtype, axes=axes)
    compare("gaussian_gradient_magnitude", input, 0.7, output=np.int32)
    compare("sobel", input, 1, output=np.int16)
    compare("laplace", input / 4, output=np.int32)
    compare("correlate", input, random.random((3, 3, 4)) / 36, output=input.dtype)
    compare("correlate", input, random.random((1, 3, 3)) / 200, output=bool)


def test_signal(instruction_set):
    for seed in range(300):
        random = np.random.default_rng(seed)
        rank = pick(random, [1, 1, 2, 2, 2, 3, 4])
        dtypes = [pick(random, ["f4", "f8", "i8", "i4", "c8", "c16", ">f8"]) for _ in range(2)]
        shapes = random.integers(1, [pick(random, [9, 900]), 22, 7, 4][rank - 1], (2, rank))
        mode = pick(random, ["full", "same", "valid"])
        if mode == "valid":
            shapes = np.sort(shapes, axis=0)[:: pick(random, [1, -1])]
        first, second = (random_array(random, *spec) for spec in zip(shapes, dtypes, strict=True))
        wide = np.result_type(first, second)
        calls = [("convolve", {"method": "direct"}), ("correlate", {"method": "direct"})]
        if rank == 2:
            options = {"boundary": pick(random, ["fill", "wrap", "symm"]), "fillvalue": seed % 2}
            calls += [("convolve2d", options), ("correlate2d", options)]
        for name, options in calls:
            expected = getattr(scipy_signal, name)(first.astype(wide), second.astype(wide), mode, **options)
            if name == "correlate2d" and mode == "valid":  # SciPy conjugates the smaller array, whichever it is
                expected = scipy_signal.correlate(first.astype(wide), second.astype(wide), mode, "direct")
            result = getattr(signal, name)(first, second, mode, **({} if "method" in options else options))
            assert_matches(result, expected, (seed, name))


@pytest.mark.parametrize("name", ["fftconvolve", "oaconvolve"])
def test_signal_along_axes(name):
    for seed in range(300):
        random = np.random.default_rng(seed)
        shapes = random.integers(1, 7, (2, 3))
        mode, axes = pick(random, ["full", "same", "valid"]), random_axes(random, 3)
        if mode == "valid":
            shapes = np.sort(shapes, axis=0)[:: pick(random, [1, -1])]
        for axis in set(range(3)) - set(axes or range(3)):
            shapes[random.integers(2), axis] = pick(random, [1, 1, 0])
            shapes[:, axis] = shapes[:, axis] if shapes[:, axis].all() else shapes[:, axis].max()
        dtype = pick(random, ["f4", "f8", "i2", "c8"])
        first, second = (random_array(random, shape, dtype) for shape in shapes)
        expected = scipy_signal.fftconvolve(first, second, mode, axes)
        assert_matches(getattr(signal, name)(first, second, mode, axes), expected, seed)
