"""The minimum, maximum and rank filters of `fastconv.ndimage`, and the medians of `fastconv.signal`."""

import operator
import warnings

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.replay import note
from fastconv.filters import _rank_arguments as _arguments
from fastconv.filters._linear import as_input
from fastconv.filters._ndimage_arguments import Ints, Modes, Output, callers_level, frozen, per_axis
from fastconv.filters._rank_arguments import as_real_input, replayed, run


@replayed
def minimum_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take the lowest element of each window. For a box, the time does not grow with its size.

    Parameters
    ----------
    input : array_like
    size : int or sequence of int, optional
        The side of a box along each axis.
    footprint : array_like of bool, optional
        The elements of the window that count. Replaces `size`.
    output, mode, cval, origin, axes, nan_policy
        See `fastconv.ndimage`.

    Examples
    --------
    >>> minimum_filter([3, 1, 4, 5, 9, 2], 3)
    array([1, 1, 1, 4, 2, 2])
    """
    input = as_real_input(input, nan_policy)
    _arguments.warn_of_unused_size(size, footprint)
    filter = _arguments.extreme(footprint, input.ndim, size, mode, origin, axes, nan_policy, False)
    return run(filter, input, output, cval, nan_policy)


@replayed
def maximum_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take the highest element of each window. The parameters are those of `minimum_filter`."""
    input = as_real_input(input, nan_policy)
    _arguments.warn_of_unused_size(size, footprint)
    filter = _arguments.extreme(footprint, input.ndim, size, mode, origin, axes, nan_policy, True)
    return run(filter, input, output, cval, nan_policy)


@replayed
def minimum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Like `minimum_filter`, along one axis."""
    input = as_real_input(input, nan_policy)
    filter = _arguments.line(input.ndim, size, axis, mode, origin, nan_policy, False)
    return run(filter, input, output, cval, nan_policy)


@replayed
def maximum_filter1d(
    input: ArrayLike,
    size: int,
    axis: int = -1,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: int = 0,
    *,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Like `maximum_filter`, along one axis."""
    input = as_real_input(input, nan_policy)
    filter = _arguments.line(input.ndim, size, axis, mode, origin, nan_policy, True)
    return run(filter, input, output, cval, nan_policy)


@replayed
def median_filter(
    input: ArrayLike,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take the middle element of each sorted window, or the higher of the two in the middle.

    Parameters
    ----------
    input : array_like
    size : int or sequence of int, optional
        The side of a box along each axis.
    footprint : array_like of bool, optional
        The elements of the window that count. Replaces `size`.
    output, mode, cval, origin, axes, nan_policy
        See `fastconv.ndimage`.

    Examples
    --------
    >>> median_filter([3, 1, 40, 5, 9, 2], 3)
    array([3, 3, 5, 9, 5, 2])
    """
    input = as_real_input(input, nan_policy)
    _arguments.warn_of_unused_size(size, footprint)
    filter = _arguments.ranked(footprint, input.ndim, 50.0, size, mode, origin, axes, nan_policy)
    return run(filter, input, output, cval, nan_policy)


@replayed
def rank_filter(
    input: ArrayLike,
    rank: int,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take element `rank` of each sorted window. A negative one counts from the highest.

    The other parameters are those of `median_filter`. If too few elements remain with ``nan_policy="omit"``, the rank
    stops at the last of them.
    """
    input = as_real_input(input, nan_policy)
    _arguments.warn_of_unused_size(size, footprint)
    filter = _arguments.ranked(footprint, input.ndim, operator.index(rank), size, mode, origin, axes, nan_policy)
    return run(filter, input, output, cval, nan_policy)


@replayed
def percentile_filter(
    input: ArrayLike,
    percentile: float,
    size: Ints | None = None,
    footprint: ArrayLike | None = None,
    output: Output = None,
    mode: str = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
    nan_policy: str = "propagate",
) -> np.ndarray:
    """Take element ``int(n * percentile / 100)`` of the `n` in each sorted window, or the highest for 100.

    A negative `percentile` counts from 100. The other parameters are those of `median_filter`.
    """
    input = as_real_input(input, nan_policy)
    _arguments.warn_of_unused_size(size, footprint)
    filter = _arguments.ranked(footprint, input.ndim, float(percentile), size, mode, origin, axes, nan_policy)
    return run(filter, input, output, cval, nan_policy)


@replayed
def medfilt(volume: ArrayLike, kernel_size: Ints | None = None) -> np.ndarray:
    """Take the median of each box, with zeros beyond the edges.

    Parameters
    ----------
    volume : array_like
    kernel_size : int or sequence of int, optional
        The odd side of the box along each axis; by default 3.

    Examples
    --------
    >>> medfilt([3, 1, 40, 5, 9, 2])
    array([1, 3, 5, 9, 5, 2])
    """
    return _median_with_zeros(as_input(volume, "volume", False), kernel_size, True)


@replayed
def medfilt2d(input: ArrayLike, kernel_size: Ints | None = 3) -> np.ndarray:
    """Like `medfilt`, for two axes."""
    input = as_input(input, "input", False)
    # For any other dtype, SciPy's function is its `medfilt`.
    is_own = input.dtype.char in "Bfd"
    if is_own and input.ndim != 2:
        raise ValueError(f"input must have two axes, got shape {input.shape}")
    return _median_with_zeros(input, kernel_size, not is_own)


def _median_with_zeros(array: np.ndarray, kernel_size: Ints | None, warns_of_padding: bool) -> np.ndarray:
    if array.dtype.kind not in "iu" and array.dtype.char not in "fd":
        raise ValueError(f"dtype={array.dtype} is not supported by medfilt; use integers, np.float32 or np.float64")
    array = array if array.ndim else array[None]
    sizes = per_axis(frozen(3 if kernel_size is None else kernel_size), array.ndim, "kernel_size")
    if any(size % 2 != 1 or size < 1 for size in sizes):
        raise ValueError(f"Each element of kernel_size should be odd and positive, got {kernel_size}")
    if warns_of_padding and any(size > length for size, length in zip(sizes, array.shape, strict=True)):
        note(None)
        warnings.warn("kernel_size exceeds volume extent: the volume will be zero-padded.", stacklevel=callers_level())
    filter = _arguments.ranked(None, array.ndim, 50.0, tuple(map(int, sizes)), "constant", 0, None, "propagate")
    return run(filter, array, None, 0)
