"""Sums, means and products along any axes of an array, whose error does not grow with their length."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT64
from fastconv._core.geometry import divide_up
from fastconv.graph.tensors import memory_order

_MOST_TERMS = 64  # that are added one after another
_PAIRWISE_TERMS = 8192  # that NumPy adds pairwise, if they are adjacent in memory


def total(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    """`out` keeps the summed axes, with length one."""
    if array.dtype.kind in "iu":
        _reduce_integers(np.add, "sum", array, axes, out)
        return
    is_adjacent = array.flags.c_contiguous and min(axes, default=0) == array.ndim - len(axes)
    most = _PAIRWISE_TERMS if is_adjacent else _MOST_TERMS
    if array.dtype.kind != "f" or not array.size or _count(array, axes) <= most:
        np.add.reduce(array, axes, out=out, keepdims=True)
        return
    order = memory_order(array)
    array, out = array.transpose(order), out.transpose(order)
    shape: list[int] = []
    summed: list[int] = []
    outer_stride = None  # of the last axis in `shape`, if it is summed
    for axis, length, stride in zip(order, array.shape, array.strides, strict=True):
        if length == 1:
            continue
        if axis in axes and outer_stride == length * stride:
            shape[-1] *= length
        else:
            summed += [len(shape)] * (axis in axes)
            shape.append(length)
        outer_stride = stride if axis in axes else None
    array = array.reshape(shape)
    while (shorter := _partial_sums(array, summed)) is not None:
        array = shorter
    out = out.reshape([1 if axis in summed else length for axis, length in enumerate(shape)])
    np.add.reduce(array, tuple(summed), out=out, keepdims=True)


def _reduce_integers(ufunc: np.ufunc, name: str, array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    ufunc.reduce(array, axes, out.dtype, out, keepdims=True)
    refuse_wrapped(name, out, ufunc.reduce(array, axes, FLOAT64, keepdims=True))


def refuse_wrapped(name: str, integers: np.ndarray, estimate: np.ndarray) -> None:
    """Wrapping on the way does no harm. A result that has wrapped is far from its estimate in floats."""
    wrapped = np.abs(estimate - integers) >= 2.0 ** (8 * integers.itemsize - 1)
    if wrapped.any():
        raise ValueError(f"a {name} of {estimate[wrapped][0]:.4g} does not fit {integers.dtype}; cast to a wider type")


def _partial_sums(array: np.ndarray, axes: Sequence[int]) -> np.ndarray | None:
    """Add up the outermost few terms of each sum, or return None if it has only a few. The axes are in memory order."""
    terms = 1
    for index, axis in enumerate(axes):
        length = array.shape[axis]
        is_pairwise = axis == array.ndim - 1 and 0 not in array.strides
        parts = _MOST_TERMS // terms
        terms *= divide_up(length, _PAIRWISE_TERMS) if is_pairwise else length
        if terms <= _MOST_TERMS:
            continue
        # Whole stretches of the axis are added to each other, which gives NumPy long rows to work on.
        outer, before, stretch = tuple(axes[: index + 1]), (slice(None),) * axis, length // parts
        whole, rest = array[*before, : parts * stretch], array[*before, parts * stretch :]
        whole = whole.reshape(*array.shape[:axis], parts, stretch, *array.shape[axis + 1 :])
        sums = np.add.reduce(whole, outer, keepdims=True).squeeze(axis)
        if rest.size:
            sums[*before, :1] += np.add.reduce(rest, outer, keepdims=True)
        return sums
    return None


def mean(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    """The mean of integers is exact, and rounded toward zero."""
    count = _count(array, axes)
    if array.dtype.kind == "f":
        total(array, axes, out)
        out /= count
        return
    count = max(count, 1)
    if array.itemsize < 8:
        quotient, remainder = np.divmod(np.add.reduce(array, axes, np.int64, keepdims=True), count)
    else:
        # Long division of the sums of the upper and the lower halves, which both fit.
        upper, carried = np.divmod(np.add.reduce(array >> 32, axes, keepdims=True), count)
        lower = np.add.reduce(array & 0xFFFFFFFF, axes, np.uint64, keepdims=True)
        lower, remainder = np.divmod((carried.astype(np.uint64) << 32) + lower, count)
        quotient = (upper << 32) + lower.astype(array.dtype)
    out[...] = quotient + ((quotient < 0) & (remainder != 0))


def product(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    """Every factor adds a rounding error, in whatever order, so many are multiplied in float64."""
    if array.dtype.kind in "iu":
        _reduce_integers(np.multiply, "product", array, axes, out)
        return
    is_long = array.dtype.kind == "f" and _count(array, axes) > _MOST_TERMS
    out[...] = np.multiply.reduce(array, axes, FLOAT64 if is_long else array.dtype, keepdims=True)


def maximum(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    np.maximum.reduce(array, axes, out=out, keepdims=True, initial=_extremes(array.dtype)[0])


def minimum(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    np.minimum.reduce(array, axes, out=out, keepdims=True, initial=_extremes(array.dtype)[1])


def _extremes(dtype: np.dtype) -> tuple[Any, Any]:
    if dtype.kind in "iu":
        return np.iinfo(dtype).min, np.iinfo(dtype).max
    return (False, True) if dtype.kind == "b" else (-np.inf, np.inf)


def _count(array: np.ndarray, axes: Sequence[int]) -> int:
    return math.prod([array.shape[axis] for axis in axes])


REDUCTIONS: dict[str, Callable[..., None]] = {
    "sum": total,
    "mean": mean,
    "prod": product,
    "max": maximum,
    "min": minimum,
}
