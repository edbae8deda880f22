"""Correlation by overlap-save on `numpy.fft`, in bounded tiles, guarded so that it stays local.

Arrays are ``(batch, channels, *size)`` and weights ``(out_channels, in_channels / groups, *kernel)``. Output cell ``i``
sums the input cells from ``i - before`` on. The weights' dtype, float32 or float64, is the working precision.
"""

# NumPy's stubs cannot type a subscript that unpacks a sequence.
# mypy: disable-error-code="index, arg-type"

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from fastconv._borders import Padding
from fastconv._fft_tiles import Box, Piece, Problem, Tiling, join_tiles
from fastconv._geometry import Shape
from fastconv._parallel import map_on_threads
from fastconv._runtime import kernels

_OUTLIER_RATIO = 250
_MOST_LEVELS = 4


def correlate(
    input: np.ndarray,
    weight: np.ndarray,
    out: np.ndarray,
    padding: Padding,
    redo: Callable[[int, Box], None],
    groups: int = 1,
) -> None:
    """Write the correlation into `out`, which must not overlap `input`. Both may have any strides and real dtype.

    ``redo(sample, box)`` must write ``out[sample, :, *box]`` by direct sums. It is called last, on the calling thread,
    for the outputs that a transform cannot give, such as those whose window holds a NaN.
    """
    if out.size == 0:
        return
    tiling = Tiling(Problem(len(out), weight.shape, groups, out.shape[2:], weight.dtype))
    weight, units = _in_even_units(_by_group(weight, 0, groups))
    gain = max(float(weight.max()), -float(weight.min())) * weight[0, 0].size
    # Sums of larger cells could overflow inside a transform.
    ceiling = float(np.finfo(weight.dtype).max) / (4 * math.prod(tiling.tile) * max(gain, 1))
    if not (ceiling > 1 and math.isfinite(gain)):
        for sample in range(len(out)):
            redo(sample, tuple(slice(0, size) for size in out.shape[2:]))
        return
    spectrum = tiling.kernel_spectrum(weight, tiling.threads)
    support = weight.any(axis=(0, 1, 2))
    has_no_holes = support.all()
    input, out = _by_group(input, 1, groups), _by_group(out, 1, groups)

    @functools.cache
    def window_spectrum(with_zero_weights: bool) -> np.ndarray:
        window = support | with_zero_weights
        return tiling.kernel_spectrum(window[None, None, None].astype(np.float64))

    def run(piece: Piece) -> tuple[Piece, np.ndarray | None]:
        region = tiling.read(input, piece, padding)
        if units is not None:
            region *= units[piece.groups]
        target = out[piece.samples, piece.groups, :, *piece.box]

        def transform(cells: np.ndarray) -> np.ndarray:
            return join_tiles(tiling.correlate(cells, spectrum[piece.groups]), np.empty(target.shape, cells.dtype))

        def windows_holding(marks: np.ndarray, with_zero_weights: bool) -> np.ndarray:
            ones = np.asarray(marks.any(axis=2, keepdims=True), np.float64)
            counts = tiling.correlate(ones, np.repeat(window_spectrum(with_zero_weights), ones.shape[1], axis=0))
            return join_tiles(counts, np.empty((*ones.shape[:3], *target.shape[3:]))) > 0.5

        is_even = _is_even(region, input.shape[3:], piece, tiling.kernel, padding, ceiling)
        # A window with holes may miss the very cell that makes its block look large enough.
        if is_even and (has_no_holes or not (_has_outlier(region) or 2 * np.count_nonzero(region) < region.size)):
            join_tiles(tiling.correlate(region, spectrum[piece.groups]), target)
            return piece, None
        return piece, _correlate_by_level(region, target, ceiling, transform, windows_holding)

    # Groups share their boxes, so that each is redone once.
    unfinished: dict[Shape, list[np.ndarray]] = {}
    for piece, left in _in_order(run, tiling, 16):
        if left is not None:
            for sample in np.flatnonzero(left.reshape(len(left), -1).any(axis=1)).tolist():
                cells = left[sample].any(axis=(0, 1))
                shadows = [
                    np.moveaxis(cells, axis, 0).reshape(size, -1).any(1) for axis, size in enumerate(cells.shape)
                ]
                key = (piece.samples.start + sample, *(part.start for part in piece.box))
                unfinished[key] = list(map(np.logical_or, shadows, unfinished.get(key, shadows)))
    for (sample, *corner), shadows in unfinished.items():
        for box in itertools.product(*map(_runs, shadows, corner)):
            redo(sample, box)


def weight_gradient(
    input: np.ndarray, grad_output: np.ndarray, out: np.ndarray, padding: Padding, groups: int = 1
) -> bool:
    """Write the gradient of `correlate`'s weights into `out`.

    Returns False, with `out` untouched, if the data holds a NaN, an infinity or an outlier: use direct sums then.
    """
    if grad_output.size == 0 or out.size == 0:
        out[...] = 0
        return True
    tiling = Tiling(Problem(len(input), out.shape, groups, grad_output.shape[2:], out.dtype, True))
    input, grad_output = _by_group(input, 1, groups), _by_group(grad_output, 1, groups)

    def run(piece: Piece) -> tuple[Piece, np.ndarray | None]:
        region = tiling.read(input, piece, padding)
        gradient = grad_output[piece.samples, piece.groups, :, *piece.box]
        if _has_outlier(region) or _has_outlier(gradient) or _masks_large_cells(gradient, region, tiling.kernel):
            return piece, None
        spectra = tiling.forward(tiling.tiles(region))
        steps = np.zeros((*gradient.shape[:3], *spectra.shape[3:4], *tiling.tile), out.dtype)
        for index, start in enumerate(range(0, gradient.shape[-1], tiling.step[-1])):
            part = gradient[..., start : start + tiling.step[-1]]
            steps[:, :, :, index, *map(slice, part.shape[3:])] = part
        conjugates = tiling.forward(steps).conj()
        sums = np.zeros((*gradient.shape[1:3], region.shape[2], *spectra.shape[4:]), spectra.dtype)
        for sample, index in np.ndindex(len(spectra), spectra.shape[3]):
            sums += spectra[sample, :, None, :, index] * conjugates[sample, :, :, None, index]
        return piece, sums

    grouped = _by_group(out, 0, groups)
    total = np.zeros((*grouped.shape[:3], *tiling.tile[:-1], tiling.tile[-1] // 2 + 1), np.complex128)
    with np.errstate(all="ignore"):
        for piece, sums in _in_order(run, tiling, 2):
            if sums is None:
                return False
            total[piece.groups] += sums
        result = (tiling.inverse(total, tiling.kernel) * math.sqrt(math.prod(tiling.tile))).astype(out.dtype)
    if not np.isfinite(result).all() or _has_drowned_taps(result, tiling.out_size):
        return False
    grouped[...] = result
    return True


def _by_group(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    """Splitting an axis never copies."""
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _in_even_units(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Scale up the weights of input channels that count for little, and give what scales down their cells.

    The guard compares cells across channels, so one channel in large units would hide another's outliers.
    """
    if weight.shape[2] == 1:
        return weight, None
    peaks = np.abs(weight).max(axis=(1, *range(3, weight.ndim)), keepdims=True)
    with np.errstate(all="ignore"):
        shares = np.fmax(peaks / peaks.max(axis=2, keepdims=True), 2.0**-60)
    if shares.min() > 1 / 8:
        return weight, None
    units = np.ldexp(weight.dtype.type(2), np.frexp(shares)[1] - 2)
    return weight / units, units[:, 0]


def _is_even(region: np.ndarray, size: Shape, piece: Piece, kernel: Shape, padding: Padding, ceiling: float) -> bool:
    """Whether every window holds a cell near the largest in size, so that no output drowns in rounding errors."""
    data, blocks = [], [(1, 1, 0)] * (3 - len(kernel))
    for part, taps, before, length in zip(piece.box, kernel, padding.before, size, strict=True):
        needed = part.stop - part.start + taps - 1
        first, last = max(before - part.start, 0), min(before - part.start + length, needed)
        # Zero padding counts only if it can fill a window.
        if not (padding.mode == "constant" and padding.fill == 0 and max(first, needed - last) < taps and first < last):
            first, last = 0, needed
        data.append(slice(first, last))
        # Every window holds a whole block of half its size, or else the data that the first or the last window holds.
        blocks.append(((taps + 1) // 2, taps - first, max(needed - taps - first, 0)))
    cells = region[:, :, :, *[None] * (3 - len(kernel)), *data]
    is_even = kernels(region.dtype, "_fft_kernels").is_even
    return all(is_even(group, blocks, _OUTLIER_RATIO, ceiling) for sample in cells for group in sample)


def _correlate_by_level(
    region: np.ndarray,
    target: np.ndarray,
    ceiling: float,
    transform: Callable[[np.ndarray], np.ndarray],
    windows_holding: Callable[[np.ndarray, bool], np.ndarray],
) -> np.ndarray:
    """Give each output a transform from which all cells far larger than its own window's are left out.

    Returns a mask of the outputs that are left for direct sums.
    """
    magnitudes = np.abs(region)
    dropped = ~(magnitudes <= ceiling)
    left = np.zeros((*target.shape[:2], 1, *target.shape[3:]), bool)
    if dropped.any():
        left = windows_holding(dropped, True)
    waiting = ~left
    for _ in range(_MOST_LEVELS):
        if not waiting.any():
            break
        np.copyto(region, 0, where=dropped)
        np.copyto(magnitudes, 0, where=dropped)
        largest = magnitudes.max(axis=tuple(range(2, region.ndim)), keepdims=True)
        if not largest.any():
            np.copyto(target, 0, where=waiting)
            return left
        np.copyto(target, transform(region), where=waiting, casting="unsafe")
        dropped = magnitudes > largest / _OUTLIER_RATIO
        waiting &= ~windows_holding(dropped, False)
    return left | waiting


def _has_outlier(cells: np.ndarray) -> bool:
    magnitudes = np.abs(cells).ravel()
    largest = magnitudes.max()
    if not np.isfinite(largest):
        return True
    sample = magnitudes[:: len(magnitudes) // 256 | 1]
    sample = sample[sample > 0] if np.count_nonzero(sample) > 16 else magnitudes[magnitudes > 0]
    return bool(largest and largest / _OUTLIER_RATIO > np.sort(sample)[(len(sample) - 1) // 2])


def _masks_large_cells(gradient: np.ndarray, region: np.ndarray, kernel: Shape) -> bool:
    """Whether the cells that count are far below the largest, as when a loss is masked where a fill value lies."""
    cells, shares = (np.abs(array).max(axis=2).astype(np.float64) for array in (region, gradient))
    for corner in ([0] * len(kernel), [taps - 1 for taps in kernel]):
        met = cells[..., *(slice(tap, tap + size) for tap, size in zip(corner, shares.shape[2:], strict=True))]
        if cells.max() * shares.sum(where=met > 0) > _OUTLIER_RATIO * (met * shares).sum():
            return True
    return False


def _has_drowned_taps(gradient: np.ndarray, out_size: Shape) -> bool:
    """Whether some taps are mere rounding errors of others, as when huge cells fill most of a short input.

    A cell reaches a run of taps, so one that misses any misses the first or the last, unless the runs are short.
    """
    magnitudes, axes = np.abs(gradient), tuple(range(3, gradient.ndim))
    noise = 10 * np.finfo(gradient.dtype).eps * magnitudes.max(axis=axes, keepdims=True)
    for axis, outputs in zip(axes, out_size, strict=True):
        faces = magnitudes if outputs < gradient.shape[axis] else magnitudes.take([0, -1], axis)
        if (faces.max(axis=tuple(set(axes) - {axis}), keepdims=True) < noise).any():
            return True
    return False


def _runs(marks: np.ndarray, offset: int) -> list[slice]:
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)) + offset
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _in_order(function: Callable[[Piece], Any], tiling: Tiling, per_thread: int) -> Iterator[Any]:
    """Map a function over the pieces, so many to a thread at a time, which bounds the results that wait."""
    pieces, quiet = tiling.pieces(), np.errstate(all="ignore")(function)
    while batch := list(itertools.islice(pieces, per_thread * tiling.threads)):
        yield from map_on_threads(quiet, batch, tiling.threads)
