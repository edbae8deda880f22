"""What morphology builds on extremes: structures that are not flat, chains, differences, and repeated binary steps."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64, empty, is_native, magnitude
from fastconv._core.borders import CONSTANT
from fastconv._core.replay import note, temporary
from fastconv.filters._linear import Filter
from fastconv.filters._numbers import DoesNotFitError, value_range
from fastconv.filters._ranks import COPY, Neighbourhood, Rank, convert, rank_kernels, subtract, without_mask
from fastconv.filters._window import Rules

_MOST_WHOLE_STEPS = 32  # for more, it pays to follow only the elements that change
_BOOL, _INT64 = np.dtype(bool), np.dtype(np.int64)


class Structured(Filter):
    """The extreme of the elements plus `heights`, one for each element of the footprint in C order.

    As in SciPy, the first height is added in float64, and the others are converted to the input's dtype.
    """

    __slots__ = ("heights", "is_highest", "neighbourhood", "omits")

    def __init__(self, neighbourhood: Neighbourhood, heights: np.ndarray, is_highest: bool, omits: bool) -> None:
        self.neighbourhood, self.heights, self.is_highest, self.omits = neighbourhood, heights, is_highest, omits

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return self.neighbourhood.extents()

    def _sum_dtype(self, input: np.ndarray, fill: float) -> np.dtype:
        if input.dtype.kind == "f":
            return np.result_type(input.dtype.name, FLOAT32)
        largest = magnitude(input) if input.itemsize == 8 else value_range(input.dtype)[1] + 1
        bound = abs(fill) + largest + np.abs(self.heights).max()
        if not math.isfinite(bound):
            return FLOAT64
        return np.dtype(
            np.int16 if bound < 2**15 else np.int32 if bound < 2**31 else _INT64 if bound < 2**62 else object
        )

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        input, fill = without_mask(input), rules.fill if any(each[3] == CONSTANT for each in self.extents()) else 0
        dtype = self._sum_dtype(input, fill)
        pick: Any = ((np.minimum, np.maximum), (np.fmin, np.fmax))[self.omits and dtype.kind == "f"][self.is_highest]
        taps = np.argwhere(self.neighbourhood.on_all_axes(input.ndim)[0]).tolist()
        heights = (self.heights if input.dtype.kind == "f" else np.trunc(self.heights)).tolist()
        if dtype.kind != "f":
            heights, fill = list(map(int, heights)), int(fill)
        result = np.empty_like(out) if out.dtype.kind in "iu" else out  # an error must leave `out` untouched
        with np.errstate(all="ignore"):
            first = heights[0] if heights[0] == self.heights[0] and dtype != FLOAT32 else self.heights[:1]
            for region, target in self.neighbourhood.padded_blocks(input, result, dtype, fill):
                seen = [region[tuple(map(slice, tap, np.add(tap, target.shape)))] for tap in taps]
                found, term = seen[-1] + heights[-1], np.empty(target.shape, dtype)
                for elements, height in zip(seen[1:-1], heights[1:-1], strict=True):
                    pick(found, np.add(elements, height, out=term), out=found)
                convert(pick(found, seen[0] + first) if len(taps) > 1 else seen[0] + first, target)
        if result is not out:
            out[...] = result


class Chain(Filter):
    """One filter on the result of another."""

    __slots__ = ("first", "second")

    def __init__(self, first: Filter, second: Filter) -> None:
        self.first, self.second = first, second

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        yield from self.first.extents()
        yield from self.second.extents()

    def halo(self, rank: int) -> list[int]:
        return [sum(pair) for pair in zip(self.first.halo(rank), self.second.halo(rank), strict=True)]

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        self.second.write(_intermediate(self.first, input, rules), out, rules)


class Difference(Filter):
    """One filter's result less another's. None stands for the input. An overflow may leave `out` written."""

    __slots__ = ("terms",)

    def __init__(self, minuend: Filter | None, subtrahend: Filter | None) -> None:
        self.terms = minuend, subtrahend

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return (extent for term in self.terms if term for extent in term.extents())

    def halo(self, rank: int) -> list[int]:
        return [max(halos) for halos in zip(*(term.halo(rank) for term in self.terms if term), strict=True)]

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        input = without_mask(input)
        left, right = (_intermediate(term, input, rules) if term else input for term in self.terms)
        dtype = np.result_type(left, right)
        if left.dtype.kind == right.dtype.kind and dtype == out.dtype.newbyteorder("=") and dtype.char != "e":
            is_direct = out.flags.c_contiguous and is_native(out, dtype)
            result = out if is_direct else temporary(empty(out.shape, dtype))
            if subtract(_in_c_order(left, dtype), _in_c_order(right, dtype), result):
                return None if is_direct else COPY.write(result, out, Rules())
        note(None)
        with np.errstate(all="ignore"):
            if out.dtype.kind == "f":
                np.subtract(left, right, out=out, dtype=np.result_type(dtype, out))
                return None
            is_float = "f" in (left.dtype.kind, right.dtype.kind)
            wide = dtype if is_float else _INT64 if max(magnitude(left), magnitude(right)) < 2**62 else object
            return convert(left.astype(wide) - right.astype(wide), out)


def _in_c_order(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.flags.c_contiguous and is_native(array, dtype):
        return array
    COPY.write(array, result := temporary(empty(array.shape, dtype)), Rules())
    return result


def _intermediate(filter: Filter, input: np.ndarray, rules: Rules) -> np.ndarray:
    """A filter's result in the input's dtype, as in SciPy, or in a wider one if it does not fit."""
    input = without_mask(input)
    for dtype in (input.dtype.newbyteorder("="), _INT64):
        with contextlib.suppress(DoesNotFitError):
            filter.write(input, result := temporary(empty(input.shape, dtype)), rules)
            return result
    filter.write(input, result := empty(input.shape, FLOAT64), rules)
    return result


class Repeated(Filter):
    """A binary erosion or dilation, so many times, or for 0 until nothing changes. It changes only within `mask`."""

    __slots__ = ("is_highest", "iterations", "mask", "neighbourhood", "step")

    def __init__(
        self, neighbourhood: Neighbourhood, is_highest: bool, iterations: int, mask: np.ndarray | None = None
    ) -> None:
        self.neighbourhood, self.is_highest, self.iterations, self.mask = neighbourhood, is_highest, iterations, mask
        self.step = Rank(neighbourhood, -is_highest)

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return self.neighbourhood.extents()

    def halo(self, rank: int) -> list[int]:
        return [reach * self.iterations for reach in super().halo(rank)]

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        is_few = 0 < self.iterations <= _MOST_WHOLE_STEPS
        if input.itemsize > 1 or out.dtype != bool or not is_few or self.mask is not None:
            note(None)
        input = input.view(bool) if input.itemsize == 1 else input != 0
        result = out if out.dtype == bool else empty(out.shape, _BOOL)
        if self.neighbourhood.holds_centre and not is_few:
            self._step(input, result, rules)
            self._spread(input, result)
        elif is_few:
            arrays = result, temporary(empty(out.shape, _BOOL)) if self.iterations > 1 else result
            for remaining in reversed(range(self.iterations)):
                self._step(input, arrays[remaining % 2], rules)
                input = arrays[remaining % 2]
        else:
            result[...] = self._settled(input, rules)
        if result is not out:
            out[...] = result

    def _step(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        if self.neighbourhood.size:
            self.step.write(input, out, rules)
        else:
            note(None)
            out[...] = not self.is_highest
        if self.mask is not None:
            np.logical_xor(np.logical_and(np.logical_xor(out, input, out=out), self.mask, out=out), input, out=out)

    def _settled(self, state: np.ndarray, rules: Rules) -> np.ndarray:
        """Without its centre, a structure may go round in a cycle. Brent's method finds it."""
        done, saved, saved_at, stop = 0, state, 0, self.iterations or math.inf
        while done < stop:
            previous, state, done = state, empty(state.shape, _BOOL), done + 1
            self._step(previous, state, rules)
            if not np.logical_xor(state, previous).any():
                break
            if not np.logical_xor(state, saved).any():
                if not self.iterations:
                    raise ValueError(f"the result never settles: it repeats every {done - saved_at} iterations")
                stop = done + (stop - done) % (done - saved_at)
            elif done >= 2 * saved_at:
                saved, saved_at = state, done
        return state

    def _spread(self, input: np.ndarray, result: np.ndarray) -> None:
        """Take the steps after the first. An element can change only once, and only beside one that just has."""
        footprint, befores = self.neighbourhood.on_all_axes(input.ndim)
        margins = [(length - 1 - before, before) for length, before in zip(footprint.shape, befores, strict=True)]
        inside = tuple(slice(start, start + size) for (start, _), size in zip(margins, input.shape, strict=True))
        may_change = result != self.is_highest
        if self.mask is not None:
            np.logical_and(may_change, self.mask, out=may_change)
        is_open = np.ascontiguousarray(np.pad(may_change, margins))
        changed = np.flatnonzero(np.pad(np.logical_xor(input, result), margins))
        queue = np.empty(len(changed) + np.count_nonzero(may_change), np.int64)
        queue[: len(changed)] = changed
        steps = [math.prod(is_open.shape[axis + 1 :]) for axis in range(input.ndim)]
        offsets = ((befores - np.argwhere(footprint)) @ steps).astype(np.int64)
        remaining = min(self.iterations - 1, input.size)
        rank_kernels(1).spread(is_open.reshape(-1).view(np.uint8), offsets, queue, len(changed), remaining)
        result ^= may_change ^ is_open[inside]
