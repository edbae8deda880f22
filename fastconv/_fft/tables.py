"""The sizes that the compiled FFT takes, and its roots of unity."""

from typing import NamedTuple

import numpy as np

from fastconv._core.caches import capped_cache

ODD_RADICES = {1: (), 3: (3,), 5: (5,), 9: (3, 3), 15: (3, 5)}  # by their product
_QUARTER_TURNS = np.array([1, 1j, -1, -1j])


class Tables(NamedTuple):
    """As `Transform` in _native/fft/transform.pxi."""

    n: int
    radices: tuple[int, ...]
    roots: tuple[np.ndarray, ...]  # of each stage, then of the pairs of vectors, then of the lanes


def _roots(angles: np.ndarray, turn: int) -> np.ndarray:
    """Angles are whole numbers. Taking out quarter turns first leaves each root right to its last bit."""
    quarters = (8 * angles + turn) // (2 * turn)
    return np.exp((angles - quarters * (turn // 4)) * (2j * np.pi / turn)) * _QUARTER_TURNS[quarters % 4]


@capped_cache(96 << 20)
def tables(size: int, dtype: np.dtype, lanes: int) -> Tables:
    """For `size` reals: a power of two from ``8 * lanes`` on, times a key of `ODD_RADICES`."""
    n, turn = size // 2, 2 * size
    doublings = (n & -n).bit_length() - lanes.bit_length()
    radices = (*ODD_RADICES[n // (n & -n)], *[2] * (doublings % 2), *[4] * (doublings // 2))
    angles, roots = np.array([turn // 4]), []  # of each block's c
    for radix in radices:
        angles //= radix
        roots.append(_roots(np.outer(angles, np.arange(1, radix)), turn))
        angles = np.add.outer(angles, np.arange(radix) * (turn // radix)).ravel()
    levels = np.arange(1, lanes.bit_length())
    roots.append(_roots(angles[::2, None] >> levels, turn))
    # Follow the lanes of two vectors, whose blocks lie a quarter turn apart, through their exchanges.
    pair, by_level = np.repeat([[0], [turn // 4]], lanes, axis=1), []
    for level in levels:
        halved = pair.reshape(2, -1, 2, lanes >> level)[:, :, 0].swapaxes(0, 1).ravel() // 2
        pair, root = np.array([halved, halved + turn // 2]), _roots(halved, turn)
        by_level += [root.real, root.imag]
    flat = [root.ravel().view(np.float64).astype(dtype, copy=False) for root in roots]
    return Tables(n, radices, (*flat, np.concatenate(by_level).astype(dtype)))
