"""Correlation by overlap-save, in bounded tiles.

Arrays are ``(batch, groups, channels, *size)`` and weights ``(groups, outputs, channels, *taps)``, of any strides and
common dtype. Output ``i`` sums the input from ``i - before`` on.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64, empty
from fastconv._core.borders import BORDERS, Margins
from fastconv._core.geometry import Shape, divide_up
from fastconv._core.runtime import threads_for
from fastconv._core.shared import STRICT
from fastconv._core.slabs import Box
from fastconv._fft.tables import tables
from fastconv._fft.tiling import CYCLES_PER_CALL, FftProblem, best_tile, fft_kernels, three_axes

_SAFE_OCTAVES = 30  # from 1, within which no product of spectra overflows or underflows
_MOST_COUNTED_IN_FLOAT32 = 1 << 19


class Output(NamedTuple):
    """What becomes of the sums, in this order."""

    is_whole: bool = False  # they are rounded
    scale: float = 1.0
    adds: bool = False  # to what `out` holds
    rounding: int = 0  # for an integer `out`, a `Rounding` of _core/shared.pxd


class Outcome(NamedTuple):
    fits: bool  # the dtype of `out`
    undone: list[tuple[int, Box]]  # samples and boxes


def by_group(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    """Splitting an axis never copies."""
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _six_axes(array: np.ndarray) -> np.ndarray:
    return array[(slice(None),) * 3 + (None,) * (6 - array.ndim)]


def _every_tap(marks: np.ndarray | None, taps: Shape) -> np.ndarray:
    return np.broadcast_to(True if marks is None else marks, (1, 1, 1, *taps))


def _in_even_units(weight: np.ndarray, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray | None]:
    """Scale up the weights of input channels that count for little, and give what scales down their elements.

    The guard compares elements across channels, so one channel in large units would hide another's outliers.
    """
    peaks = np.abs(weight).max(axis=(1, 3, 4, 5), keepdims=True)
    with np.errstate(all="ignore"):
        shares = np.fmax(peaks / peaks.max(axis=2, keepdims=True), 2.0**-60)
    if shares.min() > 1 / 8:
        return weight, None
    units = np.ldexp(dtype.type(2), np.frexp(shares)[1] - 2)
    return weight / units, units.ravel()


class Spectra:
    """The transformed weights of a problem. They can correlate only if `is_finite`, and read the input times `unit`."""

    def __init__(self, problem: FftProblem, weight: np.ndarray, guard: int, threads: int = 0, unit: float = 1) -> None:
        self.problem, self.tile, self.guard, self.scale = problem, best_tile(problem), guard, 1.0
        self.module, self.threads = (
            fft_kernels(problem.dtype),
            threads or threads_for((self.tile.cycles - CYCLES_PER_CALL) / 4),
        )
        roots = tables(self.tile.size, problem.dtype, self.module.lanes)
        self.tiles = self.module.Tiles(roots, self.tile.extent, problem.taps, self.tile.outputs)
        self.given = self.weight = _six_axes(weight)
        self.units = None if unit == 1 else np.full(problem.groups * problem.channels, unit, problem.dtype)
        if guard == STRICT and problem.channels > 1:
            self.weight, self.units = _in_even_units(self.weight, problem.dtype)
        self.values, (self.largest, self.is_finite, self.near_largest) = self._transformed(self.weight)
        octave = math.frexp(self.largest)[1] - 1
        if abs(octave) > _SAFE_OCTAVES:
            self.weight, self.scale = np.ldexp(self.weight, -octave), math.ldexp(1, octave)
            self.values, _ = self._transformed(self.weight)

    def _transformed(self, weight: np.ndarray) -> tuple[np.ndarray, tuple[float, bool, float]]:
        spectra = empty((math.prod(weight.shape[:3]), self.tiles.step), self.problem.dtype)
        return spectra, self.tiles.transform(weight, spectra, self.threads)

    def correlate(
        self,
        input: np.ndarray,
        out: np.ndarray,
        padding: Margins,
        support: np.ndarray | None = None,
        window: np.ndarray | None = None,
        output: Output = Output(),  # noqa: B008
    ) -> Outcome:
        """Write into `out`, which must not overlap `input`.

        An outlier reaches the outputs through the taps that `support` marks, and a NaN through those of `window`.
        None stands for all taps.
        """
        problem, module, rank = self.problem, self.module, len(padding.before)
        has_holes = support is not None and not support.all()
        status = np.full(problem.groups * problem.batch * self.tile.tiles, module.Status.WAITING, np.uint8)
        arguments = (
            _six_axes(input),
            self.weight,
            _six_axes(out),
            (three_axes(padding.before, 0), BORDERS.index(padding.mode), padding.fill),
            output._replace(scale=output.scale * self.scale),
            self.guard,
            has_holes,
            self.units,
            self.values,
        )
        fits = self.tiles.correlate(*arguments, None, None, None, status, self.threads)
        if not np.count_nonzero(status):
            return Outcome(fits, [])
        # Further transforms find the windows that hold certain elements, by counting them.
        if problem.dtype == FLOAT32 and problem.channels * math.prod(problem.taps) > _MOST_COUNTED_IN_FLOAT32:
            wider = Spectra(problem._replace(dtype=FLOAT64), self.given, self.guard)
            return wider.correlate(input, out, padding, support, window, output)
        nonzero = reached = self._transformed(_every_tap(support, problem.taps))[0]
        if has_holes and window is not support:
            reached = self._transformed(_every_tap(window, problem.taps))[0]
        signs = self._transformed(np.sign(self.weight * 1.0))[0] if module.Status.NEEDS_SIGNS in status else None
        fits &= self.tiles.correlate(*arguments, nonzero, reached, signs, status, self.threads)
        undone = status.reshape(problem.groups, -1).any(axis=0)
        return Outcome(fits, [(sample, box[-rank:]) for sample, box in self._boxes(np.flatnonzero(undone))])

    def _boxes(self, numbers: np.ndarray) -> Iterator[tuple[int, Box]]:
        sizes, steps = self.problem.out_size, self.tile.outputs
        places = np.unravel_index(numbers, (self.problem.batch, *map(divide_up, sizes, steps)))
        for sample, *place in np.transpose(places).tolist():
            axes = zip(place, steps, sizes, strict=True)
            yield sample, tuple(slice(index * step, min((index + 1) * step, size)) for index, step, size in axes)
