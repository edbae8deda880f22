"""The precision that sums are made in, and how they become elements of the output's dtype."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.replay import note
from fastconv._core.shared import ADD, DIRECT, DONE, KEEP, REPLACE, SATURATE, TRUNCATE
from fastconv.filters._window import Rules, Window

if TYPE_CHECKING:
    from fastconv.filters._filter_kernels import Module

EXACT_IN_FLOAT32 = 2**24
EXACT_IN_FLOAT64 = 2**53
_ONE = np.ones(())


class DoesNotFitError(Exception):
    """A sum lies outside the output's dtype. The public functions turn this into advice."""


class Whole(NamedTuple):
    """The size of an array of whole numbers."""

    largest: float
    total: float  # of the magnitudes
    squares: float
    smallest: float  # magnitude above zero


@runtime.per_instruction_set
def stencil(dtype: np.dtype) -> "Module":
    return runtime.kernels(dtype, "_filter_kernels")


def is_common(dtype: np.dtype) -> bool:
    """Whether compiled code reads this type of number, in either byte order."""
    return dtype.kind in "biu" or dtype.char in "fd"


def is_writable(array: np.ndarray) -> bool:
    """Whether compiled code can write the array."""
    return is_common(array.dtype) and array.dtype.byteorder in "=|" and array.flags.aligned


def working_dtype(source: np.dtype, target: np.dtype, rounding: int, method: int) -> np.dtype:
    """float32 where the method allows it, the input has no more digits, and the output cannot tell."""
    is_narrow = source.itemsize <= 2 or source.char == "f"
    widest_target = 4 if rounding == KEEP else 2 if rounding == SATURATE else 0
    return FLOAT32 if method >= DIRECT and is_narrow and target.itemsize <= widest_target else FLOAT64


def measure(array: np.ndarray, is_rough: bool = False) -> Whole | None:
    """None unless all elements are whole numbers, which is soon found for other data. If rough, the sums may round."""
    if array.dtype.kind not in "biuf":
        return None
    if not is_common(array.dtype):
        array = array.astype(np.float64)
    found = stencil(FLOAT32 if is_rough and array.itemsize <= 2 else FLOAT64).measure(
        array.ravel("K") if array.flags.forc else array
    )
    return Whole(*found) if found else None


def value_range(dtype: np.dtype) -> tuple[float, float]:
    if dtype.kind not in "iu":
        return (0, 1) if dtype.kind == "b" else (-math.inf, math.inf)
    count = 256**dtype.itemsize
    return (0, count - 1) if dtype.kind == "u" else (-count // 2, count // 2 - 1)


def is_whole_fill(fill: Any) -> bool:
    return not isinstance(fill, complex) and fill % 1 == 0


def integer_bound(input: np.ndarray, gain: float | None, fill: Any) -> float | None:
    """A bound on every partial sum of an integer input with whole weights of this `gain`, and otherwise None."""
    if gain is None or input.dtype.kind not in "biu" or not is_whole_fill(fill):
        return None
    gain, largest = max(gain, 1), float(max(map(abs, value_range(input.dtype))))
    if gain * largest >= EXACT_IN_FLOAT64:
        note(None)
        largest = stencil(FLOAT64).measure(input)[0]  # type: ignore[index]
    return gain * max(largest, abs(fill), 1)


def store(values: np.ndarray, out: np.ndarray, rules: Rules) -> None:
    """Write sums into `out`, or raise `DoesNotFitError`."""
    note(None)
    if rules.writing != REPLACE:
        values = out + values if rules.writing == ADD else out / np.where(values, values / rules.divisor, np.nan)
    if values.dtype.kind in "biuO" and out.dtype.kind in "iu":
        limits = np.iinfo(out.dtype)
        if int(values.min()) < limits.min or int(values.max()) > limits.max:
            if rules.rounding != SATURATE:
                raise DoesNotFitError
            values = values.astype(object).clip(limits.min, limits.max)
        out[...] = values
    elif rules.rounding == KEEP or values.dtype.kind != "f":
        out[...] = values
    else:
        values = values if is_common(values.dtype) else values.astype(np.float64)
        target = out if is_writable(out) else np.empty(out.shape, out.dtype.name)
        step = stencil(FLOAT64).bind(values, _ONE, target, Window((), ()), Rules(0.0, rules.rounding), 1)
        if step() != DONE:  # type: ignore[misc]
            raise DoesNotFitError
        if target is not out:
            out[...] = target


def rounding_for(dtype: np.dtype) -> int:
    return TRUNCATE if dtype.kind in "biu" else KEEP


def roomy_dtype(input: np.ndarray, gain: float, fill: float, dtype: np.dtype) -> str:
    """The narrowest dtype that is sure to hold a result which did not fit `dtype`."""
    if input.dtype.kind in "biu" and math.isfinite(gain + fill):
        bound = gain * max(stencil(FLOAT64).measure(input)[0], abs(fill))  # type: ignore[index]
        for name in ("int16", "int32", "int64"):
            if bound < np.iinfo(name).max and name != dtype.name:
                return name
    return "float64"
