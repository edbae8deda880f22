import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

import fastconv as fc
from fastconv import _fft, _fft_tiles
from fastconv._borders import Padding


def windows(input, kernel, size, padding):
    """(batch, channels, *size, *kernel), in float64."""
    margin = max(*kernel, *size) + max(map(abs, padding.before))
    options = {"constant_values": padding.fill} if padding.mode == "constant" else {}
    padded = np.pad(input.astype(float), [(0, 0)] * 2 + [(margin, margin)] * len(kernel), padding.mode, **options)
    view = sliding_window_view(padded, kernel, axis=tuple(range(2, input.ndim)))
    return view[:, :, *(slice(margin - b, margin - b + n) for b, n in zip(padding.before, size, strict=True))]


def direct(input, weight, size, padding, groups=1):
    view = windows(input, weight.shape[2:], size, padding)
    place, tap = "xyz"[: len(size)], "uvw"[: len(size)]
    view = view.reshape(len(view), groups, -1, *view.shape[2:])
    grouped = weight.astype(float).reshape(groups, -1, *weight.shape[1:])
    return np.einsum(f"ngc{place}{tap},goc{tap}->ngo{place}", view, grouped).reshape(len(view), -1, *size)


def transformed(input, weight, size, padding, groups=1):
    """The result, the direct sums, and how many outputs were redone."""
    expected = direct(input, weight, size, padding, groups)
    out = np.full(expected.shape[::-1], 77, weight.dtype).T
    redone = []

    def redo(sample, box):
        out[sample, :, *box] = expected[sample, :, *box]
        redone.append(out[sample, 0, *box].size)

    _fft.correlate(input, weight, out, padding, redo, groups)
    return out, expected, sum(redone)


def random_problem(seed):
    random = np.random.default_rng(seed)
    rank, groups, batch, channels, outputs = random.integers(1, 4, 5).tolist()
    size, out_size = random.integers(1, [3000, 60, 14][rank - 1], (2, rank)).tolist()
    kernel = random.integers(1, [60, 9, 5][rank - 1], rank).tolist()
    dtype = [np.float32, np.float64][seed % 2]
    input = random.standard_normal((batch, groups * channels, *size)).astype(dtype)
    weight = random.standard_normal((groups * outputs, channels, *kernel)).astype(dtype)
    mode = ["constant", "edge", "wrap", "reflect", "symmetric"][seed % 5]
    padding = Padding(random.integers(-3, 9, rank).tolist(), mode, seed % 3)
    return input, weight, tuple(out_size), padding, groups


def tolerance(expected, dtype):
    return (1e-5 if dtype == np.float32 else 1e-13) * np.abs(expected).max()


@pytest.mark.parametrize("seed", range(40))
def test_correlation_and_weight_gradient_match_direct_sums(seed, monkeypatch):
    monkeypatch.setattr(_fft_tiles, "_PIECE_BYTES", 1 << (12 + seed % 7))
    input, weight, size, padding, groups = random_problem(seed)
    out, expected, _ = transformed(input, weight, size, padding, groups)
    np.testing.assert_allclose(out, expected, rtol=0, atol=tolerance(expected, weight.dtype))

    gradient = np.random.default_rng(seed).standard_normal(out.shape).astype(weight.dtype)
    view = windows(input, weight.shape[2:], size, padding)
    place, tap = "xyz"[: len(size)], "uvw"[: len(size)]
    expected = np.einsum(
        f"ngc{place}{tap},ngo{place}->goc{tap}",
        view.reshape(len(view), groups, -1, *view.shape[2:]),
        gradient.reshape(len(view), groups, -1, *size),
    ).reshape(weight.shape)
    # A tap that meets only zeros would be nothing but rounding error, which the guard leaves to direct sums.
    if not _fft.weight_gradient(input, gradient, weight, padding, groups):
        assert not expected.all()
        return
    np.testing.assert_allclose(weight, expected, rtol=0, atol=tolerance(expected, weight.dtype))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e36, -1e17, 1e6])
@pytest.mark.parametrize(("size", "kernel"), [((5000,), (101,)), ((90, 100), (11, 13))])
def test_one_bad_cell_changes_only_its_windows(value, size, kernel):
    random = np.random.default_rng(0)
    input = random.standard_normal((2, 2, *size), np.float32)
    weight = random.standard_normal((2, 1, *kernel), np.float32)
    padding = Padding([taps // 2 for taps in kernel])
    clean = direct(input, weight, size, padding, 2)
    input[1, 1, *(length // 2 for length in size)] = value
    out, expected, redone = transformed(input, weight, size, padding, 2)
    untouched = expected == clean
    assert np.count_nonzero(~untouched) == np.prod(kernel) >= redone
    np.testing.assert_allclose(out[untouched], clean[untouched], rtol=0, atol=tolerance(clean, np.float32))
    np.testing.assert_allclose(out[~untouched], expected[~untouched], rtol=1e-5, atol=1e-5 * min(1e36, abs(value)))
    assert not _fft.weight_gradient(input, clean.astype(np.float32), weight, padding, 2)


def test_windows_of_zeros_give_exact_zeros():
    input = np.zeros((1, 1, 4000))
    input[..., 1000:1500] = np.random.default_rng(0).random(500)
    out, expected, redone = transformed(input, np.ones((1, 1, 200)), (4000,), Padding([100]))
    assert redone == 0
    np.testing.assert_array_equal(out == 0, expected == 0)


@pytest.mark.parametrize("place", [0, -1])
def test_outlier_in_an_input_shorter_than_the_kernel(place):
    input = np.ones((1, 1, 20))
    input[..., place] = 1e30
    out, expected, _ = transformed(input, np.ones((1, 1, 99)), (118,), Padding([98]))
    np.testing.assert_allclose(out, expected, rtol=1e-12)


def test_nan_weight_is_left_to_direct_sums():
    assert transformed(np.ones((1, 1, 50)), np.array([[[1, np.nan]]]), (49,), Padding([0]))[2] == 49


def test_same_bits_on_any_number_of_threads():
    random = np.random.default_rng(0)
    input, weight = random.random((2, 1, 300_000), np.float32), random.random((2, 1, 300), np.float32)
    results = []
    for count in (1, 3):
        out, gradient = np.empty((2, 2, 300_000), np.float32), np.empty_like(weight)
        with fc.threads(count):
            _fft.correlate(input, weight, out, Padding([150]), None)
            assert _fft.weight_gradient(input, out, gradient, Padding([150]))
        results.append(out.tobytes() + gradient.tobytes())
    assert results[0] == results[1]
