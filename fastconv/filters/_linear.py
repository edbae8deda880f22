"""Filters that keep an array's shape, and `apply`, the one way in which they are run."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64, as_array, is_dask_array
from fastconv._core.borders import CONSTANT, WRAP
from fastconv._core.replay import note, note_sole_data, note_views, temporary
from fastconv._core.shared import ADD, DIRECT, DIVIDE, KEEP, NAN_AS_ZERO, PLAIN, PRESENCE, SATURATE, SCIPY
from fastconv._core.slabs import Box
from fastconv.filters import _engine
from fastconv.filters._direct import run_dense, run_passes
from fastconv.filters._factors import LONGEST_FUSED_PASS
from fastconv.filters._numbers import (
    EXACT_IN_FLOAT32,
    EXACT_IN_FLOAT64,
    DoesNotFitError,
    integer_bound,
    is_common,
    is_writable,
    measure,
    roomy_dtype,
    stencil,
    store,
    value_range,
)
from fastconv.filters._window import AxisFilter, Rules, Window, blocks

_LARGE_BLOCKS = 8  # times the usual size, where the work on a block is compiled and its halo is what costs
_MOST_UNCUT_ELEMENTS = 1 << 16  # such a call can be replayed

# One subtraction rounds in float32 as it does through float64, and the float32 stencil widens these sums of three.
_FLOAT32_LINES = {(-1, 0, 1), (1, 0, -1), (1, 1, 1), (1, 2, 1), (1, -2, 1)}

Bounds = tuple[float, float]


class Filter:
    """A local operation on an array."""

    __slots__ = ()

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        """Yield the axis, the elements before, the taps and the border of every kernel axis."""
        raise NotImplementedError

    def bounds(self, input: Bounds, fill: float) -> Bounds:
        """The least and the greatest output, for such inputs."""
        raise NotImplementedError

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        """Filter into `out`, which is not empty and does not overlap `input`."""
        raise NotImplementedError

    def gain(self) -> float:
        """The most by which an output can exceed the largest input."""
        return self.bounds((-1, 1), 0)[1]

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
        from fastconv._core.blocks import filter_blocks

        return filter_blocks(function, input, self.halo(input.ndim), *self.wrapped_axes(), output)

    def blocks(
        self, input: np.ndarray, out: np.ndarray, times: int = 1
    ) -> Iterator[tuple[np.ndarray, Box, np.ndarray]]:
        """Yield blocks with their halos, the part of each that counts, and where that goes. They bound temporaries."""
        note(None)
        halos = self.halo(out.ndim)
        wrapped, uncut = self.wrapped_axes()
        overlaps = [out.shape[axis] if axis in uncut else 2 * halo for axis, halo in enumerate(halos)]
        for box in blocks(out.shape, overlaps, times):
            bounds, kept = [], []
            for axis, (part, halo, size) in enumerate(zip(box, halos, out.shape, strict=True)):
                start, stop = part.start - halo, part.stop + halo
                if axis not in wrapped or part.stop - part.start == size:
                    start, stop = max(start, 0), min(stop, size)
                kept.append(slice(part.start - start, part.stop - start))
                bounds.append((start, stop))
            yield _wrapped_block(input, bounds), tuple(kept), out[box]


def _weighted_bounds(weights: np.ndarray, input: Bounds, fill: float) -> Bounds:
    weights = np.abs(weights) if weights.dtype.kind == "c" else weights.astype(np.float64)
    negative, positive = float(weights.sum(where=weights < 0)), float(weights.sum(where=~(weights < 0)))
    low, high = min(fill, input[0]), max(fill, input[1])
    return positive * low + negative * high, positive * high + negative * low


def _is_all_float32(input: np.ndarray, out: np.ndarray, rules: Rules) -> bool:
    if not input.dtype.char == out.dtype.char == "f" or rules.divisor != 1:
        return False
    return abs(rules.fill) < EXACT_IN_FLOAT32 and float(np.float32(rules.fill)) == rules.fill


class Dense(Filter):
    """A correlation with a kernel of any number of axes."""

    __slots__ = ("weights", "window")

    def __init__(self, weights: np.ndarray, window: Window) -> None:
        self.weights = weights
        self.window = window

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        for axis, before, taps in zip(self.window.axes, self.window.before, self.weights.shape, strict=True):
            yield axis, before, taps, self.window.border

    def bounds(self, input: Bounds, fill: float) -> Bounds:
        return _weighted_bounds(self.weights, input, fill)

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        _engine.correlate(input, self.weights, out, self.window, rules)


class Separable(Filter):
    """One pass after another, each with its own border. As in SciPy, each is rounded to the output's dtype."""

    __slots__ = ("fits_float32_lanes", "is_fusable", "method", "passes", "whole_gain")

    def __init__(self, passes: Sequence[AxisFilter], method: int = SCIPY) -> None:
        self.passes, self.method = tuple(passes), method
        self.is_fusable = all(len(step.weights) <= LONGEST_FUSED_PASS for step in passes)
        self.fits_float32_lanes = method == SCIPY and all(
            len(step.weights) == 3 and tuple(step.weights) in _FLOAT32_LINES and step.divisor == 1 for step in passes
        )
        wholes = [measure(step.weights) if step.divisor == 1 else None for step in passes]
        self.whole_gain = math.prod(max(whole.total, 1) for whole in wholes if whole) if all(wholes) else None

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return ((step.axis, step.before, len(step.weights), step.border) for step in self.passes)

    def bounds(self, input: Bounds, fill: float) -> Bounds:
        for step in self.passes:
            input = _weighted_bounds(step.weights / step.divisor, input, fill)
        return input

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        if input.dtype.kind == "c":
            note_views(input.imag, out.imag)
            self.write(input.real, out.real, rules._replace(fill=rules.fill.real))
            return self.write(input.imag, out.imag, rules._replace(fill=rules.fill.imag))
        bound = integer_bound(input, self.whole_gain, rules.fill)
        module = _engine.exact_stencil(stencil(FLOAT64), bound, rules)
        if self.fits_float32_lanes and _is_all_float32(input, out, rules):
            module = stencil(FLOAT32)
        truncates = rules.rounding != KEEP and bound is None
        may_fuse = module and (self.is_fusable or len(self.passes) == 1)
        if may_fuse and run_passes(module, input, self.passes, out, rules, self.method, truncates):
            return None
        if module and self.passes and out.size <= _MOST_UNCUT_ELEMENTS:
            return self._write_block(module, input, tuple(slice(0, size) for size in out.shape), out, rules, truncates)
        for block, kept, target in self.blocks(input, out, _LARGE_BLOCKS if module else 1):
            if module and self.passes:
                self._write_block(module, block, kept, target, rules, truncates)
                continue
            for step in self.passes:
                source, block = block.astype(object), np.empty(block.shape, object)
                window = Window((step.axis,), (step.before,), step.border)
                _engine.correlate(source, step.weights.astype(np.int64), block, window, Rules(int(rules.fill)))
            store(block[kept], target, rules)
        return None

    def _write_block(
        self, module: Any, block: np.ndarray, kept: Box, target: np.ndarray, rules: Rules, truncates: bool
    ) -> None:
        """Run the passes two at a time where the stencil can. Each drops the halo along its axis."""
        passes = [step._replace(before=step.before - kept[step.axis].start) for step in self.passes]
        dtype = np.float32 if target.dtype.char == "f" or module is not stencil(FLOAT64) else np.float64
        inner = Rules(rules.fill, rules.rounding if truncates else KEEP, rules.reading)
        while passes:
            for count in (2, 1) if self.is_fusable and len(passes) > 1 else (1,):
                axes = [step.axis for step in passes[:count]]
                shape = [(target if axis in axes else block).shape[axis] for axis in range(block.ndim)]
                is_last = count == len(passes) and is_writable(target)
                result = target if is_last else temporary(np.empty(shape, dtype))
                own = rules._replace(fill=inner.fill, reading=inner.reading) if is_last else inner
                if run_passes(module, block, passes[:count], result, own, self.method, truncates):
                    break
            else:
                raise AssertionError("the stencil declined one pass")
            block, passes, inner = result, passes[count:], inner._replace(fill=_as_read(inner), reading=PLAIN)
        if block is not target:
            store(block, target, rules)


def _as_read(rules: Rules) -> float:
    """What the fill value counts as."""
    if rules.reading == PLAIN:
        return rules.fill
    return 0.0 if math.isnan(rules.fill) else 1.0 if rules.reading == PRESENCE else rules.fill


class Combined(Filter):
    """The sum of several filters, or the root of the sum of their squares."""

    __slots__ = ("is_magnitude", "terms")

    def __init__(self, terms: Sequence[Separable], is_magnitude: bool) -> None:
        self.terms = terms
        self.is_magnitude = is_magnitude

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return (extent for term in self.terms for extent in term.extents())

    def bounds(self, input: Bounds, fill: float) -> Bounds:
        lows, highs = zip(*(term.bounds(input, fill) for term in self.terms), strict=True)
        return (0, sum(map(abs, lows + highs))) if self.is_magnitude else (sum(lows), sum(highs))

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        if rules.rounding == KEEP and not self.is_magnitude:
            for index, term in enumerate(self.terms):
                term.write(input, out, Rules(rules.fill, writing=ADD) if index else rules)
            return
        dtype = np.dtype(out.dtype.name) if out.dtype.char in "fdFD" else np.result_type(input, FLOAT64)
        bounds = [integer_bound(input, term.whole_gain, rules.fill) or 0 for term in self.terms]
        if sum(bounds) >= EXACT_IN_FLOAT64 and not self.is_magnitude:
            dtype = np.dtype(object)
        for block, kept, target in self.blocks(input, out):
            total, part = -np.zeros((2, *block.shape), dtype)  # the sign of a zero chooses a complex root
            with np.errstate(all="ignore"):
                for term in self.terms:
                    term.write(block, part, rules)
                    total += np.square(part, out=part) if self.is_magnitude else part
                store((np.sqrt(total, out=total) if self.is_magnitude else total)[kept], target, rules)


class Laplacian(Combined):
    """Second differences with one border, which a `cross` of weights adds in one pass."""

    __slots__ = ("cross", "window")

    def __init__(self, terms: Sequence[Separable], cross: np.ndarray, window: Window) -> None:
        super().__init__(terms, False)
        self.cross, self.window = cross, window

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        module = stencil(FLOAT32 if _is_all_float32(input, out, rules) else FLOAT64)
        if not (out.dtype.kind == "f" and run_dense(module, input, self.cross, out, self.window, rules)):
            super().write(input, out, rules)


def apply(filter: Filter, input: np.ndarray, out: np.ndarray, rules: Rules, omits: bool, is_fresh: bool) -> None:
    """Filter into `out`. Unless it `is_fresh`, it may overlap the input, and an overflow leaves it untouched."""
    if not out.size:
        return
    if not out.ndim:
        input, out = input[None], out[None]
    if rules.fill and all(border != CONSTANT for *_, border in filter.extents()):
        rules = rules._replace(fill=0.0)  # or a value that is never read could rule out exact sums
    if omits:
        filter = _Omitting(filter)
    try:
        if not is_fresh:
            if np.may_share_memory(input, out):
                input = input.copy()
            if out.dtype.kind in "iu" and _may_overflow(filter, input.dtype, out.dtype, rules.fill):
                trial = np.ndarray(out.shape, out.dtype.name, np.empty(1, np.int64), strides=(0,) * out.ndim)
                filter.write(input, trial, rules)
        filter.write(input, out, rules)
    except DoesNotFitError:
        if rules.rounding == SATURATE:
            raise OverflowError(f"the result holds NaN, which {out.dtype} cannot; ask for dtype=np.float64") from None
        roomy = roomy_dtype(np.asarray(input), filter.gain(), rules.fill, out.dtype)
        raise OverflowError(f"the result does not fit {out.dtype}; ask for output=np.{roomy}") from None


def _may_overflow(filter: Filter, source: np.dtype, target: np.dtype, fill: float) -> bool:
    (low, high), (least, greatest) = filter.bounds(value_range(source), fill), value_range(target)
    margin = 1e-9 * max(-low, high)
    return not (least - 0.5 < low - margin and high + margin < greatest + 0.5)


def omits_nan(nan_policy: str) -> bool:
    if nan_policy not in ("propagate", "omit"):
        raise ValueError(f"nan_policy must be 'propagate' or 'omit', got {nan_policy!r}")
    return nan_policy == "omit"


def as_input(value: Any, name: str, omits: bool) -> np.ndarray:
    """An array to filter. It keeps its mask if masked elements are to be left out. A Dask array stays lazy."""
    if type(value) is np.ndarray or is_dask_array(value):
        return value
    if hasattr(value, "__dask_graph__") and is_dask_array(getattr(value, "data", None)):
        return value.data
    if hasattr(value, "mask") and np.ma.is_masked(value):
        if omits:
            return np.ma.MaskedArray(np.asarray(value), np.asarray(value.mask))
        raise TypeError(
            f"{name} has masked elements, and the mask would be lost; "
            "fill them with .filled(value), or pass nan_policy='omit' where it is offered"
        )
    return as_array(value, name)


class _Omitting(Filter):
    """Leaves out NaN and masked elements, and scales each output as if the remaining weights were all there are."""

    __slots__ = ("inner", "total")

    def __init__(self, inner: Filter) -> None:
        if isinstance(inner, Dense):
            self.total = inner.weights.sum(dtype=np.promote_types(inner.weights.dtype, FLOAT64)).item()
        else:
            assert isinstance(inner, Separable)
            self.total = math.prod(float(step.weights.sum()) / step.divisor for step in inner.passes)
        if not abs(self.total) > 1e-7 * inner.gain():
            raise ValueError(f"nan_policy='omit' rescales by the sum of the weights, but that is {self.total:.3g}")
        self.inner = inner

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return self.inner.extents()

    def bounds(self, input: Bounds, fill: float) -> Bounds:
        return -math.inf, math.inf

    def _is_compiled(self, input: np.ndarray, out: np.ndarray) -> bool:
        """Whether the stencil itself can leave out NaN, and divide."""
        weights = self.inner.weights if isinstance(self.inner, Dense) else np.ones(1)
        has_weights = weights.ndim <= 3 and is_common(weights.dtype) and any(self.extents())
        has_arrays = type(input) is np.ndarray and input.dtype.char in "fd" and out.dtype.kind == "f"
        return has_weights and has_arrays and is_writable(out)

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        if isinstance(self.inner, Dense):
            note_sole_data(input)  # `total` follows from the weights
        if self._is_compiled(input, out):
            self.inner.write(input, out, Rules(rules.fill, reading=NAN_AS_ZERO))
            return self.inner.write(input, out, Rules(rules.fill, KEEP, PRESENCE, DIVIDE, self.total))
        is_single = out.dtype.char in "fF" and input.real.itemsize <= 4
        real = np.result_type(np.float32 if is_single else np.float64, input.real)
        dtype = np.result_type(real, np.complex64) if out.dtype.kind == "c" else real
        inner, has_fill = self.inner, rules.fill == rules.fill
        if isinstance(inner, Dense):
            inner = Dense(inner.weights, inner.window._replace(method=min(inner.window.method, DIRECT)))
        for block, kept, target in self.blocks(input, out):
            with np.errstate(all="ignore"):
                values = np.ma.getdata(block).astype(dtype if block.dtype.kind == "c" else real)
                missing = np.isnan(values) | np.ma.getmask(block)
                np.copyto(values, 0, where=missing)
                sums = np.empty(block.shape, dtype)
                present = np.empty(block.shape, dtype if isinstance(self.total, complex) else real)
                inner.write(values, sums, Rules(rules.fill if has_fill else 0.0))
                inner.write(~missing, present, Rules(float(has_fill)))
                np.copyto(present, np.nan, where=present == 0)
                store((sums / present * self.total)[kept], target, rules)
        return None


def _wrapped_block(array: np.ndarray, bounds: Sequence[tuple[int, int]], axis: int = 0) -> np.ndarray:
    """The elements within these bounds, of an array that repeats endlessly."""
    if axis == array.ndim:
        return array
    (start, stop), size = bounds[axis], array.shape[axis]
    cuts = [slice(max(start - shift, 0), stop - shift) for shift in range(start // size * size, stop, size)]
    parts = [_wrapped_block(array[(*[slice(None)] * axis, cut)], bounds, axis + 1) for cut in cuts]
    join: Any = np.ma.concatenate if hasattr(array, "mask") else np.concatenate
    return parts[0] if len(parts) == 1 else join(parts, axis)
