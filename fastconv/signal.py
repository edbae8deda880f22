"""Convolution, correlation and FIR filters, with the signatures and the answers of `scipy.signal`.

In a convolution or correlation, `mode` sets the result's size: "full" has every overlap of the two arrays, "valid" only
the complete overlaps, and "same" the size of `in1`, from the middle of "full". An integer result that does not fit its
dtype raises `OverflowError`.

Any name that is not defined here is SciPy's own.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastconv._core.arrays import as_array, empty
from fastconv._core.borders import CONSTANT, SYMMETRIC, WRAP
from fastconv._core.geometry import Shape
from fastconv._core.handover import scipy_attribute
from fastconv._core.replay import note
from fastconv._core.runtime import replayed
from fastconv._core.shared import DIRECT, FASTEST
from fastconv.filters import _engine
from fastconv.filters._fir import decimate, filtfilt, lfilter, resample_poly, savgol_filter, upfirdn
from fastconv.filters._numbers import DoesNotFitError, roomy_dtype, rounding_for
from fastconv.filters._rank_functions import medfilt, medfilt2d
from fastconv.filters._window import Rules, Window

__all__ = [
    "convolve",
    "convolve2d",
    "correlate",
    "correlate2d",
    "decimate",
    "fftconvolve",
    "filtfilt",
    "lfilter",
    "medfilt",
    "medfilt2d",
    "oaconvolve",
    "resample_poly",
    "savgol_filter",
    "upfirdn",
]

_BOUNDARIES = {
    "fill": CONSTANT,
    "pad": CONSTANT,
    "wrap": WRAP,
    "circular": WRAP,
    "symm": SYMMETRIC,
    "symmetric": SYMMETRIC,
}


class _Plan(NamedTuple):
    shape: Shape
    window: Window
    is_swapped: bool  # `in1` is the kernel


def __getattr__(name: str) -> Any:
    return scipy_attribute("signal", name)


@replayed
def convolve(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> np.ndarray:
    """Convolve two arrays with the same number of axes.

    Parameters
    ----------
    in1, in2 : array_like
    mode : {"full", "valid", "same"}
    method : {"auto", "direct", "fft"}
        "direct" gives the results of direct sums. The others use the FFT where it is faster.

    Examples
    --------
    >>> convolve([1, 2, 3, 4, 5], [1, 10], "same")
    array([ 1, 12, 23, 34, 45])
    """
    return _with_zero_border(as_array(in1, "in1"), as_array(in2, "in2"), mode, method, True)


@replayed
def correlate(in1: ArrayLike, in2: ArrayLike, mode: str = "full", method: str = "auto") -> np.ndarray:
    """Cross-correlate: like `convolve`, with `in2` mirrored and conjugated.

    Examples
    --------
    >>> correlate([1, 2, 3, 4, 5], [1, 10], "same")
    array([10, 21, 32, 43, 54])
    """
    return _with_zero_border(as_array(in1, "in1"), _conjugated(as_array(in2, "in2")), mode, method, False)


@replayed
def convolve2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> np.ndarray:
    """Convolve two arrays of two axes.

    Parameters
    ----------
    in1, in2 : array_like
    mode : {"full", "valid", "same"}
    boundary : {"fill", "wrap", "symm"}
        What lies beyond the edge of `in1`: `fillvalue`, the far side, or a mirror image that repeats the edge.
    fillvalue : scalar
    """
    return _with_boundary(as_array(in1, "in1"), as_array(in2, "in2"), mode, boundary, fillvalue, True)


@replayed
def correlate2d(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", boundary: str = "fill", fillvalue: Any = 0
) -> np.ndarray:
    """Cross-correlate: like `convolve2d`, with `in2` mirrored and conjugated.

    As in SciPy, "same" centres a kernel of even size one element away from where `correlate` does.
    """
    return _with_boundary(as_array(in1, "in1"), _conjugated(as_array(in2, "in2")), mode, boundary, fillvalue, False)


@replayed
def fftconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> np.ndarray:
    """Convolve in floating point, by the FFT or by whatever is faster.

    Parameters
    ----------
    in1, in2 : array_like
    mode : {"full", "valid", "same"}
    axes : int or sequence of int, optional
        The axes to convolve along; by default all. The arrays broadcast along the others.
    """
    first, second = as_array(in1, "in1"), as_array(in2, "in2")
    _check_ranks(first.ndim, second.ndim)
    if not first.ndim:
        return _product(first[None], second[None])[0]
    if not first.size or not second.size:
        return np.array([])
    summed = _summed_axes(first.shape, second.shape, axes)
    plan = _broadcast_plan(first.shape, second.shape, mode, summed)
    dtype = _floating_dtype(first.dtype, second.dtype)
    if mode == "same":
        for axis in set(range(first.ndim)) - set(summed):
            if first.shape[axis] < second.shape[axis]:
                second = second.take([(second.shape[axis] - 1) // 2], axis)
    if not summed:
        return _product(first, second)
    out = empty(plan.shape, dtype)
    input, kernel = (second, first) if plan.is_swapped else (first, second)
    _engine.correlate_each(input, kernel, out, plan.window)
    return out


def oaconvolve(
    in1: ArrayLike, in2: ArrayLike, mode: str = "full", axes: int | Sequence[int] | None = None
) -> np.ndarray:
    """The same as `fftconvolve`, which already works in tiles."""
    return fftconvolve(in1, in2, mode, axes)


def _conjugated(array: np.ndarray) -> np.ndarray:
    return array.conj() if array.dtype.kind in "cO" else array


def _product(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """With no axis to sum along, SciPy keeps integers."""
    product = first * second
    if product.dtype.kind in "iu" and not np.allclose(product, np.multiply(first, second, dtype=np.float64)):
        raise OverflowError(f"the result does not fit {product.dtype}; pass in1.astype(np.float64)")
    return product


def _with_zero_border(first: np.ndarray, second: np.ndarray, mode: str, method: str, is_flipped: bool) -> np.ndarray:
    if not first.ndim and not second.ndim:
        return _with_zero_border(first[None], second[None], mode, method, is_flipped)[0]
    return _run(first, second, _plan(first.shape, second.shape, mode, method, is_flipped), 0)


def _with_boundary(
    first: np.ndarray, second: np.ndarray, mode: str, boundary: str, fill: Any, is_flipped: bool
) -> np.ndarray:
    if type(fill) is not int or fill:
        fill = _fill_value(fill, _result_dtype(first.dtype, second.dtype)[0])
    return _run(first, second, _plan_2d(first.shape, second.shape, mode, boundary, is_flipped, fill == 0), fill)


def _run(first: np.ndarray, second: np.ndarray, plan: _Plan, fill: Any) -> np.ndarray:
    shape, window, is_swapped = plan
    dtype, rounding = _result_dtype(first.dtype, second.dtype)
    if is_swapped:
        first, second = second if window.is_flipped else np.flip(second), first
        window = window._replace(is_flipped=True)
    if fill.__class__ is complex and first.dtype.kind != "c":
        first = first.astype(dtype)
    out = empty(shape, dtype)
    try:
        _engine.correlate(first, second, out, window, Rules(fill, rounding))
    except DoesNotFitError:
        roomy = roomy_dtype(first, float(np.abs(second.astype(np.float64)).sum()), fill, dtype)
        raise OverflowError(f"the result does not fit {dtype}; pass in1.astype(np.{roomy})") from None
    return out


@functools.lru_cache(maxsize=256)
def _result_dtype(first: np.dtype, second: np.dtype) -> tuple[np.dtype, int]:
    for name, dtype in (("in1", first), ("in2", second)):
        if dtype.kind not in "biufcO":
            raise ValueError(f"{name} must hold numbers, got dtype {dtype}")
    dtype = np.result_type(first, second)
    return dtype, rounding_for(dtype)


@functools.lru_cache(maxsize=256)
def _floating_dtype(first: np.dtype, second: np.dtype) -> np.dtype:
    _result_dtype(first, second)
    return np.result_type(*(dtype if dtype.kind in "fc" else np.float64 for dtype in (first, second)), np.float32)


def _fill_value(value: Any, dtype: np.dtype) -> Any:
    array = np.asarray(value)
    if array.size != 1:
        raise ValueError(f"`fillvalue` must be scalar or an array with one element, got {array.size} elements")
    try:
        fill = np.array(array.item(), dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"could not cast `fillvalue` directly to the output type {dtype}: {error}") from None
    if dtype.kind in "fc" and not np.isfinite(fill):
        note(None)  # or NumPy would warn of an overflow only once
    return complex(fill) if dtype.kind == "c" else fill.item()


def _check_ranks(first: int, second: int) -> None:
    if first != second:
        raise ValueError(f"in1 and in2 should have the same dimensionality, got {first} and {second} axes")


def _crop(first: Shape, second: Shape, mode: str, summed: Sequence[int]) -> tuple[list[int], list[int]]:
    """Where the result starts within the full convolution, and its shape."""
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"acceptable mode flags are 'valid', 'same', or 'full', got {mode!r}")
    if 0 in first or 0 in second:
        raise ValueError(f"in1 and in2 must not be empty, got shapes {first} and {second}")
    if mode == "valid" and {first[axis] > second[axis] for axis in summed if first[axis] != second[axis]} == {0, 1}:
        raise ValueError(
            "For 'valid' mode, one must be at least as large as the other in every dimension, "
            f"got shapes {first} and {second}"
        )
    starts, shape = [], []
    for axis, (one, other) in enumerate(zip(first, second, strict=True)):
        full = one + other - 1 if axis in summed else max(one, other)
        size = one if mode == "same" else abs(one - other) + 1 if mode == "valid" and axis in summed else full
        starts.append((full - size) // 2)
        shape.append(size)
    return starts, shape


@functools.lru_cache(maxsize=1024)
def _plan(first: Shape, second: Shape, mode: str, method: str, is_flipped: bool) -> _Plan:
    _check_ranks(len(first), len(second))
    if method not in ("auto", "direct", "fft"):
        raise ValueError(f"acceptable method flags are 'auto', 'direct', or 'fft', got {method!r}")
    axes = tuple(range(len(first)))
    starts, shape = _crop(first, second, mode, axes)
    is_swapped = math.prod(second) > math.prod(first)
    before = tuple(taps - 1 - start for taps, start in zip(first if is_swapped else second, starts, strict=True))
    window = Window(
        axes, before, is_flipped=is_flipped, skips_border=True, method=DIRECT if method == "direct" else FASTEST
    )
    return _Plan(tuple(shape), window, is_swapped)


@functools.lru_cache(maxsize=1024)
def _plan_2d(first: Shape, second: Shape, mode: str, boundary: str, is_flipped: bool, has_zero_fill: bool) -> _Plan:
    if not len(first) == len(second) == 2:
        raise ValueError(f"in1 and in2 must both be 2-D arrays, got shapes {first} and {second}")
    if boundary not in _BOUNDARIES:
        raise ValueError(f"acceptable boundary flags are 'fill', 'wrap' and 'symm', got {boundary!r}")
    starts, shape = _crop(first, second, mode, (0, 1))
    if mode == "same" and not is_flipped:
        starts = [taps // 2 for taps in second]
    border = _BOUNDARIES[boundary]
    commutes = mode == "valid" or (border == CONSTANT and has_zero_fill)
    is_swapped = commutes and math.prod(second) > math.prod(first)
    before = tuple(taps - 1 - start for taps, start in zip(first if is_swapped else second, starts, strict=True))
    return _Plan(tuple(shape), Window((0, 1), before, border, is_flipped, False, is_swapped, DIRECT), is_swapped)


def _summed_axes(first: Shape, second: Shape, axes: Any) -> tuple[int, ...]:
    """The axes to convolve along. Where either array has one element, that is a broadcast product instead."""
    rank = len(first)
    chosen: Any = range(rank)
    if axes is not None:
        numbers = np.atleast_1d(axes)
        if not numbers.size:
            raise ValueError("when provided, axes cannot be empty")
        if numbers.ndim > 1 or numbers.dtype.kind not in "iu":
            raise ValueError(f"axes must be a scalar or iterable of integers, got {axes!r}")
        if not all(-rank <= axis < rank for axis in numbers.tolist()):
            raise ValueError(f"axes exceeds dimensionality of input: got {axes!r} for {rank} axes")
        chosen = sorted({axis % rank for axis in numbers.tolist()})
        if len(chosen) < len(numbers):
            raise ValueError(f"all axes must be unique, got {axes!r}")
    return tuple(axis for axis in chosen if first[axis] > 1 and second[axis] > 1)


@functools.lru_cache(maxsize=1024)
def _broadcast_plan(first: Shape, second: Shape, mode: str, summed: tuple[int, ...]) -> _Plan:
    others = [axis for axis in range(len(first)) if axis not in summed]
    if any(first[axis] != second[axis] and 1 not in (first[axis], second[axis]) for axis in others):
        raise ValueError(f"incompatible shapes for in1 and in2: {first} and {second}")
    starts, shape = _crop(first, second, mode, summed)
    is_swapped = math.prod(second[axis] for axis in summed) > math.prod(first[axis] for axis in summed)
    kernel = first if is_swapped else second
    before = tuple(kernel[axis] - 1 - starts[axis] for axis in summed)
    return _Plan(tuple(shape), Window(summed, before, is_flipped=True, skips_border=True), is_swapped)
