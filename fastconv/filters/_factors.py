"""What a kernel is made of: whole numbers over a divisor, or an outer product."""

import math
from typing import NamedTuple

import numpy as np

from fastconv._core.caches import capped_cache
from fastconv.filters._numbers import EXACT_IN_FLOAT64, Whole, measure

LONGEST_FUSED_PASS = 400  # keeps the rows that a task holds to a few MB
_MOST_KEPT_BYTES = 64 << 10
_SHORTEST_BOX = 7  # a constant line as long as this is quicker as a moving sum

Division = tuple[int, int, int, int, int]


class Factors(NamedTuple):
    """The kernel is ``weights / divisor``, to within its own rounding."""

    weights: np.ndarray
    divisor: float
    whole: Whole | None  # of `weights`
    lines: tuple[np.ndarray, ...]  # whose outer product is `weights`, if there are such and they are of use
    division: Division | None  # for sums of bytes in 16-bit lanes, if those hold them


def factors(kernel: np.ndarray, dtype: np.dtype, is_exact: bool, may_divide: bool) -> Factors:
    """For finite weights and sums in `dtype`. If `is_exact`, not even the kernel's own rounding is forgiven.

    A divisor suits integer inputs. A sum of floats could overflow before it is divided.
    """
    error = 0.0 if is_exact else 4 * float(np.finfo(dtype).eps)
    if kernel.nbytes > _MOST_KEPT_BYTES:
        return _factors(kernel.astype(np.float64), error, may_divide)
    return _kept_factors(kernel.tobytes(), kernel.dtype, kernel.shape, error, may_divide)


def may_have_lines(kernel: np.ndarray) -> bool:
    """A glance at four weights, or for one axis at three."""
    if not 0 < kernel.ndim <= 2 or (kernel.ndim == 2 and max(kernel.shape) > LONGEST_FUSED_PASS):
        return False
    rows = np.atleast_2d(kernel)
    height, width = rows.shape[0] // 2, rows.shape[1] // 2
    corner, top, side, middle = (float(rows[row, column]) for row in (0, height) for column in (0, width))
    return corner == top == kernel[-1] if kernel.ndim == 1 else math.isclose(corner * middle, top * side, rel_tol=1e-5)


@capped_cache(4 << 20)
def _kept_factors(memory: bytes, dtype: np.dtype, shape: tuple[int, ...], error: float, may_divide: bool) -> Factors:
    return _factors(np.frombuffer(memory, dtype).reshape(shape).astype(np.float64), error, may_divide)


def _factors(weights: np.ndarray, error: float, may_divide: bool) -> Factors:
    whole, divisor = measure(weights), 1.0
    if not whole and error and may_divide:
        # Such as a box or a binomial kernel over its sum.
        smallest = float(np.abs(weights).min(where=weights != 0, initial=1))
        guess = round(1 / smallest) if smallest > 2**-24 else 1
        rounded = np.rint(weights * guess)
        if _is_near(rounded / guess, weights, error):
            weights, whole, divisor = rounded, measure(rounded), float(guess)
    is_whole = whole is not None and whole.total < EXACT_IN_FLOAT64
    lines = _lines(weights, is_whole, 0 if is_whole else error) if is_whole or error else ()
    return Factors(weights, divisor, whole, lines, _division(weights, int(divisor)) if whole else None)


def _is_near(product: np.ndarray, weights: np.ndarray, error: float) -> bool:
    return bool((np.abs(product - weights) <= error * np.abs(weights)).all())


def _lines(weights: np.ndarray, is_whole: bool, error: float) -> tuple[np.ndarray, ...]:
    """Whole weights give whole factors."""
    if not may_have_lines(weights):
        return ()
    if weights.ndim == 1:
        return (weights,) if weights.size >= _SHORTEST_BOX and weights[0] and (weights == weights[0]).all() else ()
    peak = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    if weights[peak] == 0:
        return ()
    row = weights[peak[0]]
    row = row / (np.gcd.reduce(row.astype(np.int64)) if is_whole else weights[peak])
    column = weights[:, peak[1]] / row[peak[1]]
    return (column, row) if _is_near(np.outer(column, row), weights, error) else ()


def _division(weights: np.ndarray, divisor: int) -> Division | None:
    """The `Division` of _native/base/narrow.h, which rounds ``max(sum, 0) / divisor`` to the nearest, and ties to even.

    It adds half the divisor, and multiplies by the reciprocal rounded up. Only powers of two may leave ties.
    """
    low, high = 255 * float(weights.sum(where=weights < 0)), 255 * float(weights.sum(where=weights > 0))
    is_signed = low < 0 or divisor == 1
    if low < -(2**15) or high + divisor >= 2 ** (16 - is_signed):
        return None
    lowest, half = 0 if is_signed else -(2**15), divisor // 2
    if not divisor & (divisor - 1):
        return lowest, divisor, half, 2**16 // max(divisor, 2), 0
    shift = divisor.bit_length() - 1
    multiplier = -(-(2 ** (16 + shift)) // divisor)
    is_right = divisor % 2 and (high + half) * (multiplier * divisor - 2 ** (16 + shift)) < 2 ** (16 + shift)
    return (lowest, 0, half + 1, multiplier, shift) if is_right else None
