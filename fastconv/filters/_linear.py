"""Filters that keep an array's shape, and `apply`, the one way in which they are run."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastconv._arrays import as_array, is_dask_array
from fastconv.filters import _engine
from fastconv.filters._numbers import (
    EXACT_IN_FLOAT64,
    DoesNotFitError,
    integer_bound,
    roomy_dtype,
    store,
    whole_gain,
    working_dtype,
)
from fastconv.filters._window import CONSTANT, KEEP, SATURATE, WRAP, Pass, Window, blocks

_LONGEST_BOX_ACROSS_PLANES = 32  # that pass is not summed in constant time


class Filter:
    """A local operation on an array."""

    __slots__ = ()

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield the axis, the cells before, the taps and the border of every kernel axis."""
        raise NotImplementedError

    def gain(self) -> float:
        """The most by which an output can exceed the largest input."""
        raise NotImplementedError

    def write(self, input: np.ndarray, out: np.ndarray, fill: Any, rounding: int) -> None:
        """Filter into `out`, which is not empty and does not overlap `input`."""
        raise NotImplementedError

    def halo(self, rank: int) -> list[int]:
        """How far, along each axis, an output looks to either side."""
        halo = [0] * rank
        for axis, before, taps, _ in self.extents():
            halo[axis] = max(halo[axis], before, taps - 1 - before)
        return halo

    def wrapped_axes(self) -> tuple[set[int], set[int]]:
        """The axes whose halo comes from the far end, and those of them that also have another border.

        A block with its halo filters like the whole array, provided that the second kind of axis is not cut.
        """
        wrapped = {axis for axis, _, _, border in self.extents() if border == WRAP}
        return wrapped, wrapped & {axis for axis, _, _, border in self.extents() if border != WRAP}

    def map_chunks(self, function: Callable[[np.ndarray], np.ndarray], input: Any, output: Any = None) -> Any:
        """Filter a Dask array lazily, given a `function` that does it in memory."""
        from fastconv import _chunked

        return _chunked.filter_blocks(function, input, self.halo(input.ndim), *self.wrapped_axes(), output)

    def write_blocks(
        self, input: np.ndarray, out: np.ndarray, rounding: int, compute: Callable[[np.ndarray], np.ndarray]
    ) -> None:
        """Store what `compute` makes of each block with its halo, so that its temporaries stay small."""
        halos = self.halo(out.ndim)
        wrapped, uncut = self.wrapped_axes()
        overlaps = [out.shape[axis] if axis in uncut else 2 * halo for axis, halo in enumerate(halos)]
        for box in blocks(out.shape, overlaps):
            bounds, kept = [], []
            for axis, (part, halo, size) in enumerate(zip(box, halos, out.shape, strict=True)):
                start, stop = part.start - halo, part.stop + halo
                if axis not in wrapped or part.stop - part.start == size:
                    start, stop = max(start, 0), min(stop, size)
                kept.append(slice(part.start - start, part.stop - start))
                bounds.append((start, stop))
            block = _wrapped_block(input, bounds)
            with np.errstate(all="ignore"):
                store(compute(block)[tuple(kept)], out[box], rounding)


class Dense(Filter):
    """A correlation with a kernel of any number of axes."""

    __slots__ = ("weights", "window")

    def __init__(self, weights: np.ndarray, window: Window) -> None:
        self.weights = weights
        self.window = window

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        for axis, before, taps in zip(self.window.axes, self.window.before, self.weights.shape, strict=True):
            yield axis, before, taps, self.window.border

    def gain(self) -> float:
        return float(np.abs(self.weights * 1.0).sum())

    def write(self, input: np.ndarray, out: np.ndarray, fill: Any, rounding: int) -> None:
        _engine.correlate(input, self.weights, out, self.window, fill, rounding)


class Separable(Filter):
    """One pass after another, each with its own border, and each truncated where the output is."""

    __slots__ = ("has_constant", "is_ascending", "is_fusable", "passes", "whole_gain")

    def __init__(self, passes: Sequence[Pass]) -> None:
        self.passes = tuple(passes)
        ordered = sorted(passes, key=lambda step: step.axis)
        self.is_ascending = [step.axis for step in passes] == [step.axis for step in ordered]
        self.has_constant = any(step.border == CONSTANT for step in passes)
        self.is_fusable = all(len(step.weights) <= _engine.LONGEST_FUSED_PASS for step in passes)
        if len(passes) == 1 and passes[0].divisor != 1:
            self.is_fusable = True
        if len(passes) == 3 and ordered[0].divisor != 1 and len(ordered[0].weights) > _LONGEST_BOX_ACROSS_PLANES:
            self.is_fusable = False
        gains = [whole_gain(step.weights) if step.divisor == 1 else None for step in passes]
        self.whole_gain = None if None in gains else math.prod(gain for gain in gains if gain)

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return ((step.axis, step.before, len(step.weights), step.border) for step in self.passes)

    def gain(self) -> float:
        return math.prod(float(np.abs(step.weights).sum()) / step.divisor for step in self.passes)

    def write(self, input: np.ndarray, out: np.ndarray, fill: Any, rounding: int) -> None:
        if input.dtype.kind == "c":
            self.write(input.real, out.real, fill.real, KEEP)
            return self.write(input.imag, out.imag, fill.imag, KEEP)
        bound = integer_bound(input, self.whole_gain, fill) if rounding else None
        truncates = rounding != KEEP and bound is None
        ignores_order = self.is_ascending or not (truncates or (self.has_constant and fill != 0))
        may_fuse = self.is_fusable and ignores_order
        if may_fuse and _engine.fused_passes(input, self.passes, out, fill, rounding, bound, truncates):
            return None
        is_huge = bound is not None and bound >= EXACT_IN_FLOAT64
        dtype = np.dtype(object) if is_huge else working_dtype(input.dtype, out.dtype, rounding)
        fill = int(fill) if is_huge else fill

        def compute(block: np.ndarray) -> np.ndarray:
            block = block.astype(dtype)
            for step in self.passes:
                source, block = block, np.empty(block.shape, dtype)
                if step.divisor == 1:
                    window = Window((step.axis,), (step.before,), step.border)
                    _engine.correlate(source, step.weights, block, window, fill, rounding)
                else:
                    _engine.fused_passes(source, (step,), block, fill, rounding, None, False)
            return block

        return self.write_blocks(input, out, rounding, compute if self.passes else np.asarray)


class Combined(Filter):
    """The sum of several filters, or the root of the sum of their squares."""

    __slots__ = ("is_magnitude", "terms")

    def __init__(self, terms: Sequence[Separable], is_magnitude: bool) -> None:
        self.terms = terms
        self.is_magnitude = is_magnitude

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return (extent for term in self.terms for extent in term.extents())

    def gain(self) -> float:
        return sum(term.gain() for term in self.terms)

    def write(self, input: np.ndarray, out: np.ndarray, fill: Any, rounding: int) -> None:
        dtype = _sum_dtype(input, out, rounding)
        bounds = [integer_bound(input, term.whole_gain, fill) or 0 for term in self.terms]
        if rounding and sum(bounds) >= EXACT_IN_FLOAT64 and not self.is_magnitude:
            dtype = np.dtype(object)

        def compute(block: np.ndarray) -> np.ndarray:
            total, part = np.zeros((2, *block.shape), dtype)
            for term in self.terms:
                term.write(block, part, fill, rounding)
                total += np.square(part, out=part) if self.is_magnitude else part
            return np.sqrt(total, out=total) if self.is_magnitude else total

        self.write_blocks(input, out, rounding, compute)


def apply(
    filter: Filter, input: np.ndarray, out: np.ndarray, fill: Any, rounding: int, omits: bool, is_fresh: bool
) -> None:
    """Filter into `out`. Unless it `is_fresh`, it may overlap the input, and an overflow leaves it untouched."""
    if not out.size:
        return
    if not out.ndim:
        input, out = input[None], out[None]
    if omits:
        filter = _Omitting(filter)
    try:
        if not is_fresh:
            if np.may_share_memory(input, out):
                input = input.copy()
            if out.dtype.kind in "iu":
                trial = np.ndarray(out.shape, out.dtype.name, np.empty(1, np.int64), strides=(0,) * out.ndim)
                filter.write(input, trial, fill, rounding)
        filter.write(input, out, fill, rounding)
    except DoesNotFitError:
        if rounding == SATURATE:
            raise OverflowError(f"the result holds NaN, which {out.dtype} cannot; ask for dtype=np.float64") from None
        roomy = roomy_dtype(np.asarray(input), filter.gain(), fill, out.dtype)
        raise OverflowError(f"the result does not fit {out.dtype}; ask for output=np.{roomy}") from None


def omits_nan(nan_policy: str) -> bool:
    if nan_policy not in ("propagate", "omit"):
        raise ValueError(f"nan_policy must be 'propagate' or 'omit', got {nan_policy!r}")
    return nan_policy == "omit"


def as_input(value: Any, name: str, omits: bool) -> np.ndarray:
    """An array to filter. It keeps its mask if masked cells are to be left out. A Dask array stays lazy."""
    if type(value) is np.ndarray or is_dask_array(value):
        return value
    if hasattr(value, "mask") and np.ma.is_masked(value):
        if omits:
            return value
        raise TypeError(
            f"{name} has masked cells, and the mask would be lost; "
            "fill them with .filled(value), or pass nan_policy='omit' where it is offered"
        )
    return as_array(value, name)


class _Omitting(Filter):
    """Leaves out NaN and masked cells, and scales each output as if the remaining weights were all there are."""

    __slots__ = ("inner", "total")

    def __init__(self, inner: Filter) -> None:
        if isinstance(inner, Dense):
            # Dividing by the faint tail of a kernel would magnify a transform's rounding errors.
            inner = Dense(inner.weights, inner.window._replace(allows_fft=False))
            self.total = (inner.weights * 1.0).sum().item()
        else:
            assert isinstance(inner, Separable)
            self.total = math.prod(float(step.weights.sum()) / step.divisor for step in inner.passes)
        if not abs(self.total) > 1e-7 * inner.gain():
            raise ValueError(f"nan_policy='omit' rescales by the sum of the weights, but that is {self.total:.3g}")
        self.inner = inner

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return self.inner.extents()

    def gain(self) -> float:
        return math.inf

    def write(self, input: np.ndarray, out: np.ndarray, fill: Any, rounding: int) -> None:
        dtype = _sum_dtype(input, out, rounding)
        has_fill = fill == fill

        def compute(block: np.ndarray) -> np.ndarray:
            cells = np.ma.getdata(block).astype(dtype if block.dtype.kind == "c" else np.finfo(dtype).dtype)
            missing = np.isnan(cells) | np.ma.getmask(block)
            np.copyto(cells, 0, where=missing)
            sums = np.empty(block.shape, dtype)
            present = np.empty(block.shape, dtype if isinstance(self.total, complex) else np.finfo(dtype).dtype)
            self.inner.write(cells, sums, fill if has_fill else 0.0, KEEP)
            self.inner.write(~missing, present, float(has_fill), KEEP)
            np.copyto(present, np.nan, where=present == 0)
            sums /= present
            sums *= self.total
            return sums

        self.write_blocks(input, out, rounding, compute)


def _wrapped_block(array: np.ndarray, bounds: Sequence[tuple[int, int]], axis: int = 0) -> np.ndarray:
    """The cells within these bounds, of an array that repeats endlessly."""
    if axis == array.ndim:
        return array
    (start, stop), size = bounds[axis], array.shape[axis]
    cuts = [slice(max(start - shift, 0), stop - shift) for shift in range(start // size * size, stop, size)]
    parts = [_wrapped_block(array[(*[slice(None)] * axis, cut)], bounds, axis + 1) for cut in cuts]
    join: Any = np.ma.concatenate if hasattr(array, "mask") else np.concatenate
    return parts[0] if len(parts) == 1 else join(parts, axis)


def _sum_dtype(input: np.ndarray, out: np.ndarray, rounding: int) -> np.dtype:
    if out.dtype.kind == "c":
        return np.result_type(input.dtype, out.dtype)
    return working_dtype(input.dtype, out.dtype, rounding)
