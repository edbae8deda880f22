"""The precision that sums are made in, and how they become cells of the output's dtype."""

import math
from typing import Any

import numpy as np

from fastconv import _runtime
from fastconv._arrays import FLOAT32, FLOAT64
from fastconv.filters._window import DONE, KEEP, SATURATE, TRUNCATE, Window

EXACT_IN_FLOAT32 = 2**24
EXACT_IN_FLOAT64 = 2**53
_MEASURED_NATIVELY = 4096
_ONE = np.ones(())


class DoesNotFitError(Exception):
    """A sum lies outside the output's dtype. The public functions turn this into advice."""


def stencil(dtype: np.dtype) -> Any:
    return _runtime.kernels(dtype, "_filter_kernels")


def is_common(dtype: np.dtype) -> bool:
    """Whether the stencil reads and writes this type of number."""
    return dtype.kind in "biu" or dtype.char in "fd"


def is_native(array: np.ndarray) -> bool:
    return is_common(array.dtype) and array.dtype.byteorder in "=|" and array.flags.aligned


def working_dtype(source: np.dtype, target: np.dtype, rounding: int) -> np.dtype:
    """float32 where the input has no more digits, and the output cannot tell."""
    is_narrow = source.itemsize <= 2 or source.char == "f"
    widest_target = 4 if rounding == KEEP else 2 if rounding == SATURATE else 0
    return FLOAT32 if is_narrow and target.itemsize <= widest_target else FLOAT64


def largest_magnitude(array: np.ndarray) -> float:
    measured = stencil(FLOAT64).measure(array) if array.size <= _MEASURED_NATIVELY else None
    return measured[0] if measured else max(abs(float(array.min())), abs(float(array.max())))


def whole_gain(weights: np.ndarray) -> float | None:
    """The sum of the weights' magnitudes, if all are whole numbers."""
    if weights.dtype.kind not in "biuf":
        return None
    _, total, is_whole = stencil(FLOAT64).measure(weights) or stencil(FLOAT64).measure(weights.astype(np.float64))
    return total if is_whole else None


def integer_bound(input: np.ndarray, gain: float | None, fill: Any) -> float | None:
    """A bound on every partial sum if all the terms are integers, and otherwise None."""
    if gain is None or input.dtype.kind not in "biu" or isinstance(fill, complex) or fill % 1 != 0:
        return None
    largest = 256.0**input.itemsize
    if gain * largest >= EXACT_IN_FLOAT64 / 1024:
        largest = largest_magnitude(input)
    return max(gain, 1) * max(largest, abs(fill), 1)


def store(values: np.ndarray, out: np.ndarray, rounding: int) -> None:
    """Write sums into `out`, or raise `DoesNotFitError`."""
    if values.dtype.kind in "biuO" and out.dtype.kind in "iu":
        limits = np.iinfo(out.dtype)
        if int(values.min()) < limits.min or int(values.max()) > limits.max:
            if rounding != SATURATE:
                raise DoesNotFitError
            values = values.astype(object).clip(limits.min, limits.max)
        out[...] = values
    elif rounding == KEEP or values.dtype.kind != "f":
        out[...] = values
    else:
        values = values if is_native(values) else values.astype(np.float64)
        target = out if is_native(out) else np.empty(out.shape, out.dtype.name)
        if stencil(FLOAT64).bind(values, _ONE, target, Window((), ()), 0.0, rounding, 1)() != DONE:
            raise DoesNotFitError
        if target is not out:
            out[...] = target


def rounding_for(dtype: np.dtype) -> int:
    return TRUNCATE if dtype.kind in "biu" else KEEP


def roomy_dtype(input: np.ndarray, gain: float, fill: float, dtype: np.dtype) -> str:
    """The narrowest dtype that is sure to hold a result which did not fit `dtype`."""
    bound = gain * max(largest_magnitude(input), abs(fill))
    if input.dtype.kind in "biu" and math.isfinite(bound + fill):
        for name in ("int16", "int32", "int64"):
            if bound < np.iinfo(name).max and name != dtype.name:
                return name
    return "float64"
