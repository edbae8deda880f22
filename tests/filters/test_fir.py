"""The FIR functions of `fastconv.signal`, against SciPy's and against their definitions."""

import inspect
import itertools

import numpy as np
import pytest
import scipy.signal
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import fastconv as fc
from fastconv import signal

MODES = ("constant", "edge", "wrap", "symmetric", "reflect", "antisymmetric", "antireflect", "smooth", "line")
DTYPES = ("float64", "float32", "complex128", "complex64", "int16", "uint8", ">f8")


def noise(shape, dtype="float64", seed=0):
    values = np.random.default_rng(seed).standard_normal((2, *np.atleast_1d(shape)))
    kind = np.dtype(dtype).kind
    return (values[0] + 1j * values[1] if kind == "c" else 90 + 5 * values[0] if kind in "iu" else values[0]).astype(
        dtype
    )


@st.composite
def signals(draw, shortest=2):
    """An array in one of several layouts, and its axis."""
    outer, inner = (draw(st.sampled_from([(), (), (1,), (2,), (2, 3), (19,)])) for _ in range(2))
    x = noise((*outer, shortest + draw(st.integers(0, 300)), *inner), draw(st.sampled_from(DTYPES)))
    x = draw(st.sampled_from([np.asarray, np.asfortranarray, np.flip]))(x)
    return x, len(outer) - draw(st.sampled_from([0, x.ndim]))


def taps(most=60):
    return st.builds(noise, st.integers(2, most), st.sampled_from(DTYPES[:4]), st.just(1))


def check(name, *arguments, tolerance=None, **keywords):
    ours, theirs = (getattr(module, name)(*arguments, **keywords) for module in (signal, scipy.signal))
    for result, expected in zip(*(each if isinstance(each, tuple) else [each] for each in (ours, theirs)), strict=True):
        share = tolerance or (3e-5 if expected.dtype.char in "fF" else 1e-12)
        assert_allclose(result, expected, 0, share * np.abs(expected).max(initial=0), strict=True)


@pytest.mark.parametrize("name", ["upfirdn", "resample_poly", "decimate", "lfilter", "filtfilt", "savgol_filter"])
def test_signatures_are_scipys(name):
    ours, theirs = (inspect.signature(getattr(module, name)).parameters.values() for module in (signal, scipy.signal))
    assert [(each.name, each.default) for each in ours] == [(each.name, each.default) for each in theirs]


@settings(max_examples=300)
@given(taps(), signals(), st.integers(1, 70) | st.just(1), st.integers(1, 70) | st.just(1), st.sampled_from(MODES))
def test_upfirdn(h, signal_and_axis, up, down, mode):
    x, axis = signal_and_axis
    check("upfirdn", h, x, up, down, axis, mode, cval=up % 2 * 1.5)


@pytest.mark.parametrize("mode", MODES)
def test_every_mode_on_long_signals_and_on_ones_shorter_than_the_filter(mode):
    for (up, down), length in itertools.product([(1, 1), (1, 3), (5, 2), (41, 37)], [2, 3, 7, 17_000]):
        check("upfirdn", noise(90), noise((2, length)), up, down, mode=mode, cval=2)


@pytest.mark.parametrize("mode", ["reflect", "antireflect", "smooth", "line"])
def test_one_element_continues_as_a_constant(mode):
    assert signal.upfirdn([1, 2, 3], [2], mode=mode).tolist() == [12, 12, 12]


@settings(max_examples=120)
@given(
    signals(),
    st.integers(1, 12),
    st.integers(1, 12),
    st.sampled_from([("kaiser", 5.0), ("kaiser", 9), "hamming", "hann", 3.0]) | taps(),
    st.sampled_from([*MODES, "mean", "median", "minimum"]),
)
def test_resample_poly(signal_and_axis, up, down, window, padtype):
    x, axis = signal_and_axis
    # SciPy scales single taps in single precision.
    is_single = getattr(window, "dtype", None) in (np.float32, np.complex64)
    check("resample_poly", x, up, down, axis, window, padtype, tolerance=3e-5 if is_single else None)


@pytest.mark.kernel
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_audio_rates(instruction_set, dtype):
    for shape, (up, down) in [((20_000, 2), (48_000, 44_100)), ((9000,), (44_100, 48_000)), ((700, 2), (1001, 1000))]:
        check("resample_poly", noise(shape, dtype), up, down)


@settings(max_examples=60)
@given(signals(), st.integers(2, 13), st.none() | st.integers(0, 40), st.booleans())
def test_decimate(signal_and_axis, q, n, zero_phase):
    x, axis = signal_and_axis
    check("decimate", x, q, n, "fir", axis, zero_phase)
    check("decimate", x, q, n, scipy.signal.dlti(noise(8), 2), axis, zero_phase)


@settings(max_examples=100)
@given(taps() | taps(700), st.sampled_from([1, [2.0], np.float32(4), 1j]), signals(1), st.sampled_from([None, 0, 1]))
def test_lfilter(b, a, signal_and_axis, state):
    x, axis = signal_and_axis
    shape = list(x.shape) if state else [1] * x.ndim
    shape[axis] = len(b) - 1
    check("lfilter", b, a, x, axis, None if state is None else noise(shape, "float32"))


def test_lfilter_in_blocks_is_lfilter_of_the_whole():
    b, x, state, parts = noise(40), noise((3, 500), seed=1), np.zeros((1, 39)), []
    for block in np.split(x, [1, 8, 47, 300], axis=1):
        part, state = signal.lfilter(b, 1, block, zi=state)
        parts.append(part)
    assert_allclose(np.hstack(parts), [np.convolve(row, b)[:500] for row in x], 0, 1e-13)


@settings(max_examples=100)
@given(taps(30), signals(91), st.sampled_from(["odd", "even", "constant", None]), st.none() | st.integers(0, 40))
def test_filtfilt(b, signal_and_axis, padtype, padlen):
    x, axis = signal_and_axis
    # SciPy pads in the precision of x, and finds the first state in that of b.
    is_single = bool({b.dtype.char, x.dtype.char} & set("fF"))
    check("filtfilt", b, b.real[:1], x, axis, padtype, padlen, tolerance=3e-5 if is_single else None)


def test_the_padding_of_loud_integers_does_not_wrap_around():
    x, b = np.tile(np.int16([30_000, -30_000, 20_000]), 20), noise(5)
    assert_allclose(signal.filtfilt(b, 1, x), scipy.signal.filtfilt(b, 1, x.astype(float)), 0, 1e-9)


@settings(max_examples=100)
@given(
    signals(21),
    st.integers(5, 21),
    st.integers(0, 4),
    st.integers(0, 3),
    st.sampled_from(["interp", "interp", "mirror", "constant", "nearest", "wrap"]),
)
def test_savgol_filter(signal_and_axis, length, order, derivative, mode):
    x, axis = signal_and_axis
    # SciPy fits the ends of float32 in float32, and powers of the places cost it digits.
    tolerance = 2e-3 if x.real.dtype == np.float32 else 1e-8
    check("savgol_filter", x.real, length, order, derivative, 0.5, axis, mode, 3.0, tolerance=tolerance)


def test_savgol_filter_keeps_a_polynomial_in_a_long_window():
    curve = np.polynomial.Chebyshev(noise(11), domain=(0, 3000))
    places = np.arange(3001)
    assert_allclose(signal.savgol_filter(curve(places), 1001, 10), curve(places), 0, 1e-12)
    assert_allclose(signal.savgol_filter(curve(places), 1001, 10, 1), curve.deriv()(places), 0, 1e-13)
    assert not signal.savgol_filter(np.full(50, 1e6 / 3), 11, 3, 1, mode="nearest").any()


def by_definition(h, x, up, down):
    """Each element adds its own multiple of the taps, so no NaN meets anything else."""
    full = np.zeros((len(x) - 1) * up + len(h))
    with np.errstate(invalid="ignore"):
        for index, value in enumerate(x):
            full[index * up : index * up + len(h)] += value * h
    return full[::down]


@pytest.mark.parametrize(
    ("count", "up", "down"), [(31, 1, 1), (900, 1, 1), (31, 1, 4), (31, 4, 1), (333, 160, 147), (5, 17, 3), (3, 7, 5)]
)
def test_a_nan_or_an_infinity_stays_in_its_windows(count, up, down):
    h, x = noise(count), noise((2, 9000), seed=1)
    x[0, [0, 2000, 4000, 8999]] = np.nan, np.inf, 1e300, -np.inf
    expected = np.array([by_definition(h, row, up, down) for row in x])
    assert_allclose(signal.upfirdn(h, x, up, down), expected, 1e-9, 1e-11)
    assert_allclose(signal.upfirdn(h, x.T.copy(), up, down, axis=0).T, expected, 1e-9, 1e-11)


@pytest.mark.parametrize("taps_dtype", ["float64", "complex128"])
@pytest.mark.parametrize(("count", "up", "down"), [(31, 160, 147), (400, 160, 441), (90, 17, 3), (31, 2, 3)])
def test_complex_signals_keep_a_nan_in_its_windows_at_every_call(taps_dtype, count, up, down):
    h, x = noise(count, taps_dtype), noise((2, 17_000), "complex128", 1)
    for seed in (2, 3):
        check("upfirdn", h, noise(x.shape, x.dtype, seed), up, down)
    expected, touched = scipy.signal.upfirdn(h, x, up, down), np.zeros(x.shape)
    x.real[0, 3000:3500], x.imag[1, 9000:9500] = np.nan, np.inf
    touched[0, 3000:3500] = touched[1, 9000:9500] = 1
    is_touched = scipy.signal.upfirdn(np.ones(count), touched, up, down) > 0
    result = signal.upfirdn(h, x, up, down)
    assert_array_equal(np.isfinite(result), ~is_touched)
    assert_allclose(result[~is_touched], expected[~is_touched], 0, 1e-11)


def test_a_nan_at_one_end_does_not_reach_the_other():
    x = noise(200)
    x[-1] = np.nan
    assert np.flatnonzero(np.isnan(signal.filtfilt(noise(5), 1, x))).tolist() == [195, 196, 197, 198, 199]
    assert np.flatnonzero(np.isnan(signal.savgol_filter(x, 7, 2))).tolist() == [196, 197, 198, 199]


def test_a_long_filter_keeps_the_digits_of_a_decaying_tail():
    energy = (noise(60_000) ** 2 * np.geomspace(1, 1e-20, 60_000)).astype(np.float32)
    b = np.hanning(1500).astype(np.float32)
    expected = np.convolve(energy.astype(float), b)[:60_000]
    assert_allclose(signal.lfilter(b, np.float32(1), energy)[1500:], expected[1500:], 1e-3)


def test_threads_do_not_change_the_bits():
    x, results = noise((40_000, 2), "float32"), []
    for count in (1, 3):
        with fc.threads(count):
            results.append([signal.resample_poly(x, 160, 147), signal.filtfilt(noise(300), 1, x, axis=0)])
    for one, several in zip(*results, strict=True):
        assert_array_equal(one, several)


def test_other_cases_are_scipys():
    x = noise(200)
    for name, arguments, keywords in [
        ("lfilter", ([1, 2], [1, 0.5], x), {"zi": [1]}),
        ("lfilter", ([1, 2], 1, x.astype(np.longdouble)), {}),
        ("filtfilt", ([1, 2], [1, 0.5], x), {"padtype": "even"}),
        ("filtfilt", ([1, 2], 1, x), {"method": "gust"}),
        ("decimate", (x, 3), {}),
        ("decimate", (x, 3), {"ftype": scipy.signal.dlti([1], [1, 0.5])}),
        ("upfirdn", ([1, 2], x[:0]), {}),
        ("upfirdn", ([1, 2], np.zeros((0, 5)), 2), {}),
    ]:
        check(name, *arguments, **keywords)


@pytest.mark.parametrize(
    ("name", "arguments", "words"),
    [
        ("upfirdn", ([], [1]), "h must be 1-D"),
        ("upfirdn", ([1], [1], 0), "up and down"),
        ("upfirdn", ([1], [1], 1, 1, 0, "bent"), "bent"),
        ("resample_poly", ([1], 1.5, 2), "up must be an integer"),
        ("resample_poly", ([1], 1, 2, 0, [[1]]), "window must be 1-D"),
        ("resample_poly", ([1], 1, 2, 0, [1], "bent"), "padtype"),
        ("resample_poly", ([1], 1, 2, 0, [1], "mean", 1), "cval"),
        ("decimate", ([1], 2, None, "bent"), "ftype"),
        ("decimate", ([1], 1, None, "fir"), "q must be"),
        ("lfilter", ([[1.0]], 1, [1]), "Parameter b"),
        ("lfilter", ([1.0], 1, 1), "at least 1-D"),
        ("lfilter", ([1.0, 2], 1, [1], 0, [1, 2]), "shape for parameter zi"),
        ("filtfilt", ([1, 2], 1, [1] * 6), "padlen, which is 6"),
        ("filtfilt", ([1, 2], 1, [1] * 9, 0, "bent"), "padtype"),
        ("savgol_filter", ([1] * 9, 3, 3), "polyorder"),
        ("savgol_filter", ([1] * 9, 11, 3), "window_length"),
    ],
)
def test_bad_arguments_raise_as_in_scipy(name, arguments, words):
    with pytest.raises(ValueError):
        getattr(scipy.signal, name)(*arguments)
    with pytest.raises(ValueError, match=words):
        getattr(signal, name)(*arguments)
