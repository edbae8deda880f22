"""Extremes and ranks of sliding windows: the choice between a program of minima and maxima, ordinals and histograms."""

import functools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.arrays import FLOAT32, FLOAT64, empty, is_native
from fastconv._core.borders import BORDERS, CONSTANT, read_padded
from fastconv._core.replay import note, temporary
from fastconv.filters._direct import SHORT_JOB_FACTOR
from fastconv.filters._linear import Filter
from fastconv.filters._numbers import rounding_for, store, value_range
from fastconv.filters._programs import program
from fastconv.filters._window import Rules, blocks
from fastconv.filters.operations import BOOLEAN, NAN_HIGHEST, NAN_LOWEST, SIGNED, UNSIGNED

if TYPE_CHECKING:
    from fastconv.filters._rank_kernels import Module, RankKernel

_BUILDS: dict[int, np.dtype] = {1: np.dtype(np.uint8), 2: np.dtype(np.uint16), 4: FLOAT32, 8: FLOAT64}
_ENCODINGS = {"u": UNSIGNED, "b": BOOLEAN, "i": SIGNED}
_MOST_PLAIN_BOX_ROWS = 8  # above which folding them is quicker
_MOST_BOX_PLANES = 5  # above which they get a pass of their own
_LONGEST_SHORT_AXIS = 12
_LARGEST_NETWORK = 512  # in elements of the footprint
_FAILED_NETWORK_CYCLES = 300_000  # of Python: a call that meets a NaN in a network cannot be replayed
_PLANNING_CYCLES = 3000  # of an exchange: a tenth of the real cost, since a plan is kept


class Span(NamedTuple):
    """One axis of a window: output ``i`` sees `length` elements from ``i - before`` on."""

    axis: int
    length: int
    before: int
    border: int


class Neighbourhood(NamedTuple):
    """A footprint on ascending axes. It is None for a whole box, whose axes may have different borders."""

    spans: tuple[Span, ...]
    footprint: np.ndarray | None = None

    @property
    def size(self) -> int:
        if self.footprint is None:
            return math.prod(span.length for span in self.spans)
        return int(np.count_nonzero(self.footprint))

    @property
    def holds_centre(self) -> bool:
        return self.footprint is None or bool(self.footprint[tuple(span.before for span in self.spans)])

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return ((span.axis, span.before, span.length, span.border) for span in self.spans)

    def on_all_axes(self, rank: int) -> tuple[np.ndarray, list[int]]:
        """The footprint and the elements before, with the unfiltered axes too."""
        shape, befores = [1] * rank, [0] * rank
        for span in self.spans:
            shape[span.axis], befores[span.axis] = span.length, span.before
        return np.ones(shape, bool) if self.footprint is None else self.footprint.reshape(shape), befores

    def padded_blocks(
        self, input: np.ndarray, out: np.ndarray, dtype: np.dtype, fill: Any
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield all that each block of the output sees, and the block."""
        note(None)
        footprint, befores = self.on_all_axes(input.ndim)
        overlaps = [length - 1 for length in footprint.shape]
        for box in blocks(out.shape, overlaps):
            region = np.empty(np.add(out[box].shape, overlaps), dtype)
            starts = [part.start - before for part, before in zip(box, befores, strict=True)]
            read_padded(input, starts, region, BORDERS[self.spans[0].border if self.spans else CONSTANT], fill)
            yield region, out[box]


class Rank(Filter):
    """Picks one element of each window. An int counts from the lowest, or the highest; a float is a percentile."""

    __slots__ = ("neighbourhood", "omits", "place", "rank")

    def __init__(self, neighbourhood: Neighbourhood, place: float, omits: bool = False) -> None:
        self.neighbourhood, self.place, self.omits = neighbourhood, place, omits
        count = neighbourhood.size
        rank = int(self._rank_among(count)) if place not in (0, -1) else int(place)
        self.rank = -1 if rank == count - 1 else rank

    def _rank_among(self, count: Any) -> np.ndarray:
        if isinstance(self.place, float):
            return np.minimum(np.asarray(count * self.place / 100).astype(np.int64), count - 1)
        return np.clip(self.place + count * (self.place < 0), 0, count - 1)

    def extents(self) -> Iterator[tuple[int, int, int, int]]:
        return self.neighbourhood.extents()

    def write(self, input: np.ndarray, out: np.ndarray, rules: Rules) -> None:
        input = without_mask(input)
        fill = self._fill(rules.fill, input.dtype.newbyteorder("="), out.dtype)
        if fill.itemsize != input.itemsize or fill.dtype.kind != input.dtype.kind:
            note(None)
            input = input.astype(fill.dtype)
        if is_native(out, fill.dtype):
            return self._pick_along_rows(input, out, fill)
        result = empty(out.shape, fill.dtype)
        self._pick_along_rows(input, result, fill)
        return convert(result, out)

    def _pick_along_rows(self, input: np.ndarray, out: np.ndarray, fill: np.generic) -> None:
        """Vectors lie along the output's rows, so a short last axis that is filtered, as of colours, is put first."""
        spans = self.neighbourhood.spans
        is_last_filtered = out.ndim > 1 and spans and spans[-1].axis == out.ndim - 1 and out.flags.c_contiguous
        if not (is_last_filtered and out.shape[-1] <= _LONGEST_SHORT_AXIS < out.shape[-2] // 4):
            return self._pick(input, out, self.neighbourhood, fill)
        note(None)
        planes = empty((out.shape[-1], *out.shape[:-1]), out.dtype)
        self._pick(input, np.moveaxis(planes, 0, -1), self.neighbourhood, fill)
        for index, plane in enumerate(planes):
            out[..., index] = plane
        return None

    def _fill(self, cval: Any, dtype: np.dtype, out_dtype: np.dtype) -> np.generic:
        """The border's value, in the dtype to work in. As in SciPy, only a box's extreme keeps finer digits of it."""
        neighbourhood = self.neighbourhood
        if all(span.border != CONSTANT for span in neighbourhood.spans):
            return dtype.type(0)
        lowest, highest = value_range(dtype)
        if dtype.kind != "f" and not lowest - 1 < cval < highest + 1:
            never_wins = cval > highest if self.rank == 0 else self.rank < 0 and cval < lowest
            if never_wins and neighbourhood.holds_centre:
                return dtype.type(highest if self.rank == 0 else lowest)
            return np.float64(cval)
        with np.errstate(over="ignore"):
            fill = dtype.type(cval if dtype.kind == "f" else int(cval))
        keeps_digits = self.rank <= 0 and neighbourhood.footprint is None and out_dtype.kind == "f"
        return np.float64(cval) if keeps_digits and out_dtype != dtype and fill.item() != cval else fill

    def _pick(self, input: np.ndarray, out: np.ndarray, neighbourhood: Neighbourhood, fill: np.generic) -> None:
        spans, footprint = neighbourhood
        if footprint is None and self.rank <= 0:
            return self._pick_in_box(input, out, [_within_reach(span, input.shape[span.axis]) for span in spans], fill)
        if len(spans) > 3:
            return self._pick_in_flattened(input, out, fill)
        kernel = self._kernel(input, out, spans, fill)
        footprint = _by_roles(neighbourhood.on_all_axes(input.ndim)[0], spans, kernel.roles)
        depths = np.flatnonzero(footprint.any(axis=(1, 2))).astype(np.int64)
        footprint, lanes = footprint[depths], rank_kernels(input.itemsize).lanes
        if self.rank <= 0:
            return self._run_program(kernel, out.size, depths, footprint, lanes)
        by_network, by_ordinals = _network_cycles(footprint, lanes, out.size), _ordinal_cycles(footprint, out.itemsize)
        by_histograms = _histogram_cycles(footprint, self.rank, lanes) if out.itemsize == 1 else math.inf
        if by_histograms < min(by_network, by_ordinals):
            cycles = out.size * by_histograms
            kernel.use_histograms(depths, np.array([self.rank], np.int64), runtime.threads_for(cycles))
            kernel()
            return note(kernel, cycles)
        expects_nan = self.omits and out.dtype.kind == "f" and out.size * by_ordinals < _FAILED_NETWORK_CYCLES
        if by_network < by_ordinals and not expects_nan:
            try:
                return self._run_program(kernel, out.size, depths, footprint, lanes)
            except _MetNanError:
                note(None)
            if not self.omits:
                is_touched = empty(out.shape, np.dtype(bool))
                Rank(neighbourhood, -1)._pick(np.isnan(input), is_touched, neighbourhood, np.isnan(fill))
                return np.copyto(out, np.nan, where=is_touched)
        return self._run_ordinals(self._kernel(input, out, spans, fill), out, depths, footprint)

    def _kernel(self, input: np.ndarray, out: np.ndarray, spans: Any, fill: np.generic) -> "RankKernel":
        # A NaN is the key that wins, unless it is to be left out. Among ranks it is the highest.
        nan = NAN_LOWEST if self.rank == (-1 if self.omits else 0) else NAN_HIGHEST
        encoding = _ENCODINGS.get(out.dtype.kind, nan)
        return rank_kernels(out.itemsize).RankKernel(input, out, spans, encoding, _infinity(out.dtype), fill.tobytes())

    def _run_program(
        self,
        kernel: "RankKernel",
        size: int,
        depths: np.ndarray,
        footprint: np.ndarray,
        lanes: int,
        folds: bool = False,
    ) -> None:
        if footprint.shape in ((1, 3, 3), (1, 5, 5)) and self.rank == footprint.size // 2 and footprint.all():
            cycles = SHORT_JOB_FACTOR * size * footprint.size / lanes
            kernel.use_median(depths, runtime.threads_for(cycles))
        else:
            plan = program(footprint.reshape(-1, footprint.shape[2]), self.rank, lanes)._replace(folds_rows=folds)
            cycles = SHORT_JOB_FACTOR * size * (4 + 3 * len(plan.instructions)) / lanes
            kernel.use_program(depths, plan, runtime.threads_for(cycles))
        if kernel():
            raise _MetNanError
        note(kernel, cycles)

    def _run_ordinals(self, kernel: "RankKernel", out: np.ndarray, depths: np.ndarray, footprint: np.ndarray) -> None:
        height, width = kernel.tile

        def offsets(elements: np.ndarray) -> np.ndarray:
            depth, row, column = np.nonzero(elements)
            return ((depth * height + row) * width + column).astype(np.int64)

        def edges(axis: int) -> np.ndarray:
            changes = np.moveaxis(np.diff(footprint.view(np.int8), 1, axis, np.int8(0), np.int8(0)), axis, 0)
            return np.concatenate([offsets(np.moveaxis(ends, 0, axis)) for ends in (changes[:-1] > 0, changes[1:] < 0)])

        count = int(np.count_nonzero(footprint))
        ranks = np.full(count + 1 if out.dtype.kind == "f" else 1, count - 1, np.int64)
        ranks[0] = self.rank
        if self.omits and out.dtype.kind == "f":
            ranks[:count] = self._rank_among(np.arange(count, 0, -1))
        cycles = out.size * _ordinal_cycles(footprint, out.itemsize)
        kernel.use_ordinals(depths, offsets(footprint), edges(1), edges(2), ranks, runtime.threads_for(cycles))
        kernel()
        note(kernel, cycles)

    def _pick_in_box(self, input: np.ndarray, out: np.ndarray, spans: list[Span], fill: np.generic) -> None:
        alone = 0
        if len(spans) <= 3:
            kernel = self._kernel(input, out, spans, fill)
            planes, rows, columns = (spans[number].length if number >= 0 else 1 for number in kernel.roles)
            if planes <= _MOST_BOX_PLANES:
                folds = rows > _MOST_PLAIN_BOX_ROWS
                box = np.ones((planes, 2 if folds else rows, columns), bool)
                depths = np.arange(planes, dtype=np.int64)
                return self._run_program(kernel, out.size, depths, box, rank_kernels(out.itemsize).lanes, folds)
            alone = kernel.roles[0]
        middle = temporary(np.empty_like(out))
        self._pick_in_box(input, middle, [spans[alone]], fill)
        return self._pick_in_box(middle, out, spans[:alone] + spans[alone + 1 :], fill)

    def _pick_in_flattened(self, input: np.ndarray, out: np.ndarray, fill: np.generic) -> None:
        """In a padded block, all axes but the last two are one axis of planes, of which the footprint skips many."""
        footprint = self.neighbourhood.on_all_axes(input.ndim)[0]
        for region, target in self.neighbourhood.padded_blocks(input, out, out.dtype, fill):
            spaced = np.zeros((len(footprint), *region.shape[1:-2], *footprint.shape[-2:]), bool)
            spaced[tuple(map(slice, footprint.shape))] = footprint
            last = np.ravel_multi_index([length - 1 for length in footprint.shape[:-2]], region.shape[:-2])
            spaced = spaced.reshape(-1, *footprint.shape[-2:])[: last + 1]
            result = np.empty((*region.shape[:-2], *target.shape[-2:]), out.dtype)
            planes, results = (array.reshape(-1, *array.shape[-2:]) for array in (region, result))
            spans = tuple(Span(axis, length, 0, CONSTANT) for axis, length in enumerate(spaced.shape))
            self._pick(planes, results[: len(results) - last], Neighbourhood(spans, spaced), fill)
            target[...] = result[tuple(map(slice, target.shape))]


#: Copies an array, in a way that can be replayed.
COPY = Rank(Neighbourhood(()), 0)


class _MetNanError(Exception):
    """A network has taken a NaN as the highest of its window."""


@runtime.per_instruction_set
def rank_kernels(itemsize: int) -> "Module":
    return runtime.kernels(_BUILDS[itemsize], "_rank_kernels")


def subtract(left: np.ndarray, right: np.ndarray, out: np.ndarray) -> bool:
    """For arrays of one native dtype in C order. Returns whether all the differences fit."""
    cycles, encoding = out.nbytes / 8, _ENCODINGS.get(out.dtype.kind, NAN_HIGHEST)
    first, second, target = (array.reshape(-1).view(np.uint8) for array in (left, right, out))
    kernel = rank_kernels(out.itemsize).Subtraction(first, second, target, encoding, runtime.threads_for(cycles))
    fits = not kernel()
    note(kernel if fits else None, cycles)
    return fits


@functools.cache
def _infinity(dtype: np.dtype) -> int:
    return int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}")) if dtype.kind == "f" else 0


def _within_reach(span: Span, size: int) -> Span:
    """Beyond twice the array's length, every border only repeats what an extreme has seen."""
    before, after = min(span.before, 2 * size), min(span.length - 1 - span.before, 2 * size)
    return Span(span.axis, before + 1 + after, before, span.border)


def _by_roles(footprint: np.ndarray, spans: tuple[Span, ...], roles: tuple[int, ...]) -> np.ndarray:
    """A footprint on all of the array's axes, as planes, rows and columns."""
    axes = [spans[number].axis for number in roles if number >= 0]
    shape = [spans[number].length if number >= 0 else 1 for number in roles]
    return footprint.transpose(*axes, *(axis for axis in range(footprint.ndim) if axis not in axes)).reshape(shape)


def _network_cycles(footprint: np.ndarray, lanes: int, size: int) -> float:
    """For each output. A large network leaves the first-level cache, and takes long to plan."""
    count = np.count_nonzero(footprint)
    exchanges = count * math.log2(count) ** 2 / (10 if count == footprint.size and footprint.shape[2] > 1 else 5)
    if count > _LARGEST_NETWORK:
        return math.inf
    return exchanges * (3 / lanes if count <= 64 else 4 / lanes + _PLANNING_CYCLES / size)


def _ordinal_cycles(footprint: np.ndarray, itemsize: int) -> float:
    """For each output: sorting its share of a tile and the tile's margin, moving the window, and finding the rank."""
    edge = np.count_nonzero(footprint) / max(footprint.shape[1:])
    return 1.7 * len(footprint) * (8 + 4 * itemsize) + 3 * edge + 30


def _histogram_cycles(footprint: np.ndarray, rank: int, lanes: int) -> float:
    """For each output, of bytes. The counts of a column have 8 bits, and those of a window 16."""
    planes, rows, _ = footprint.shape
    fits = planes * rows < 2**8 and max(rank, footprint.size - rank) < 2**15 and footprint.all()
    return (500 * planes + 1000) / lanes if fits else math.inf


def without_mask(array: np.ndarray) -> np.ndarray:
    """Masked elements become NaN."""
    if type(array) is np.ndarray:
        return array
    note(None)
    return np.ma.filled(array.astype(np.result_type(array, FLOAT32)), np.nan)


def convert(values: np.ndarray, out: np.ndarray) -> None:
    """Copy into another dtype. Fractions are truncated for an integer, and one that does not fit is an error."""
    rounding = rounding_for(out.dtype)
    if rounding and values.dtype.kind == "f":
        # Floats are checked as they are written, and an error must leave `out` untouched.
        floats, values = np.trunc(values), np.empty(out.shape, out.dtype.name)
        store(floats, values, Rules(rounding=rounding))
    with np.errstate(over="ignore"):
        store(values, out, Rules(rounding=rounding))
