"""The taps that the FIR functions make for themselves. They are cached, so callers must not change them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.polynomial import legendre

from fastconv._core.caches import capped_cache
from fastconv._core.handover import hand_over


def low_pass(count: int, factor: int, window: Any) -> np.ndarray:
    """A windowed sinc that sums to 1, and keeps the frequencies that survive downsampling by `factor`."""
    if window == "hamming":
        return _windowed_sinc(count, factor, None)
    if isinstance(window, tuple) and len(window) == 2 and window[0] == "kaiser":
        return _windowed_sinc(count, factor, float(window[1]))
    return hand_over("signal.firwin", f"the window {window!r}", count, 1 / factor, window=window)


@capped_cache(4 << 20)
def _windowed_sinc(count: int, factor: int, beta: float | None) -> np.ndarray:
    window = np.hamming(count) if beta is None else np.kaiser(count, beta)
    taps = np.sinc((np.arange(count) - (count - 1) / 2) / factor) * window
    return taps / taps.sum()


class PolynomialFit(NamedTuple):
    """A least-squares fit to a window, as matrices."""

    to_coefficients: np.ndarray  # from the window's elements
    to_values: np.ndarray  # from the coefficients, at each element
    centre: np.ndarray  # both in one, at the window's centre


@capped_cache(4 << 20)
def polynomial_fit(length: int, order: int, derivative: int, spacing: float) -> PolynomialFit:
    """Legendre's polynomials on -1 to 1 keep this well conditioned, where powers of the places would not."""
    half = max(length - 1, 1) / 2
    places = (np.arange(length) - (length - 1) / 2) / half
    to_coefficients = np.linalg.pinv(legendre.legvander(places, order))
    derived = legendre.legder(np.eye(order + 1), derivative, 1 / (half * spacing) if derivative else 1)
    centre = legendre.legval(0, derived) @ to_coefficients
    # With exact symmetry, the sums run in pairs, and an odd derivative of a constant is exactly zero.
    centre = (centre + (-1) ** derivative * centre[::-1]) / 2
    return PolynomialFit(to_coefficients, legendre.legval(places, derived).T, centre)
