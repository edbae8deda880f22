"""The reductions that the compiled kernel leaves to NumPy: those of integers, and those without any terms."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT64


def total(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    """`out` keeps the summed axes, with length one."""
    if array.dtype.kind in "iu":
        _reduce_integers(np.add, "sum", array, axes, out)
    else:
        np.add.reduce(array, axes, out=out, keepdims=True)


def _reduce_integers(ufunc: np.ufunc, name: str, array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    ufunc.reduce(array, axes, out.dtype, out, keepdims=True)
    refuse_wrapped(name, out, ufunc.reduce(array, axes, FLOAT64, keepdims=True))


def refuse_wrapped(name: str, integers: np.ndarray, estimate: np.ndarray) -> None:
    """Wrapping on the way does no harm. A result that has wrapped is far from its estimate in floats."""
    wrapped = np.abs(estimate - integers) >= 2.0 ** (8 * integers.itemsize - 1)
    if wrapped.any():
        raise ValueError(f"a {name} of {estimate[wrapped][0]:.4g} does not fit {integers.dtype}; cast to a wider type")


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
    if array.dtype.kind in "iu":
        _reduce_integers(np.multiply, "product", array, axes, out)
    else:
        np.multiply.reduce(array, axes, array.dtype, out, keepdims=True)


def maximum(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    np.maximum.reduce(array, axes, out=out, keepdims=True, initial=extremes(array.dtype)[0])


def minimum(array: np.ndarray, axes: tuple[int, ...], out: np.ndarray) -> None:
    np.minimum.reduce(array, axes, out=out, keepdims=True, initial=extremes(array.dtype)[1])


def extremes(dtype: np.dtype) -> tuple[Any, Any]:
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
