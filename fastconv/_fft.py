"""Correlation by overlap-save on `numpy.fft`, in bounded tiles, guarded so that it stays local.

Arrays are ``(batch, channels, *size)`` and weights ``(out_channels, in_channels / groups, *kernel)``. Output cell ``i``
sums the input cells from ``i - before`` on. The weights' dtype, float32 or float64, is the working precision.
"""

# NumPy's stubs cannot type a subscript that unpacks a sequence.
# mypy: disable-error-code="index, arg-type"

import collections
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastconv._runtime import get_num_threads

Shape = tuple[int, ...]
Box = tuple[slice, ...]

_OUTLIER_RATIO = 1000
_MOST_LEVELS = 4
_PIECE_BYTES = 1 << 19
_CACHED_TILE_BYTES = 1 << 18
_SIDE_BY_SIDE = 4  # NumPy vectorises across transforms, so a 1-D piece needs several

# Core cycles, by the size of a number where that matters.
_CYCLES_PER_CELL_AND_LEVEL = {4: 0.5, 8: 0.8}
_CYCLES_PER_PRODUCT = {4: 0.8, 8: 1.6}
_CYCLES_PER_COPY = 2.0
_CYCLES_PER_CALL = 400_000
_CYCLES_PER_THREAD = 1_000_000


class Padding(NamedTuple):
    """Cells before each axis (negative crops), `np.pad`'s name for what they hold, and the constant."""

    before: Sequence[int]
    mode: str = "constant"
    fill: float = 0.0


class _Piece(NamedTuple):
    """One task: a row of tiles along the last axis, for some samples and groups."""

    samples: slice
    groups: slice
    box: Box


def cycles(batch: int, weight_shape: Shape, groups: int, out_size: Shape, itemsize: int) -> float:
    """Estimate what `correlate` or `weight_gradient` costs one core."""
    return _best_tile(batch, weight_shape, groups, out_size, itemsize)[0]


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
    tiling = _Tiling(len(out), weight, groups, out.shape[2:])
    weight, units = _in_even_units(_by_group(weight, 0, groups))
    gain = float(np.abs(weight).sum(dtype=np.float64))
    # Sums of larger cells could overflow inside a transform.
    ceiling = float(np.finfo(weight.dtype).max) / (4 * math.prod(tiling.tile) * max(gain, 1))
    if not (ceiling > 1 and math.isfinite(gain)):
        for sample in range(len(out)):
            redo(sample, tuple(slice(0, size) for size in out.shape[2:]))
        return
    spectrum = tiling.kernel_spectrum(weight)
    support = weight.any(axis=(0, 1, 2))
    input, out = _by_group(input, 1, groups), _by_group(out, 1, groups)

    @functools.cache
    def window_spectrum(with_zero_weights: bool) -> np.ndarray:
        window = support | with_zero_weights
        return tiling.kernel_spectrum(window[None, None, None].astype(np.float64))

    def run(piece: _Piece) -> tuple[_Piece, np.ndarray | None]:
        region = tiling.read(input, piece, padding)
        if units is not None:
            region *= units[piece.groups]
        kept = (..., *(slice(0, part.stop - part.start) for part in piece.box))
        target = out[piece.samples, piece.groups, :, *piece.box]

        def transform(cells: np.ndarray) -> np.ndarray:
            return tiling.correlate(cells, spectrum[piece.groups])[kept]

        def windows_holding(marks: np.ndarray, with_zero_weights: bool) -> np.ndarray:
            ones = np.asarray(marks.any(axis=2, keepdims=True), np.float64)
            return tiling.correlate(ones, window_spectrum(with_zero_weights))[kept] > 0.5

        data = list(tiling.data_box(input.shape[3:], piece, padding))
        # A window with holes may miss the very cell that makes its block look large enough.
        if _is_even(region, data, piece.box, tiling.kernel, ceiling) and (support.all() or not _has_outlier(region)):
            target[...] = transform(region)
            return piece, None
        return piece, _correlate_by_level(region, target, ceiling, transform, windows_holding)

    # Groups share their boxes, so that each is redone once.
    unfinished: dict[Shape, list[np.ndarray]] = {}
    for piece, left in _in_order(run, tiling.pieces(), tiling.threads):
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
    tiling = _Tiling(len(input), out, groups, grad_output.shape[2:])
    input, grad_output = _by_group(input, 1, groups), _by_group(grad_output, 1, groups)

    def run(piece: _Piece) -> tuple[_Piece, np.ndarray | None]:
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
        for piece, sums in _in_order(run, tiling.pieces(), tiling.threads):
            if sums is None:
                return False
            total[piece.groups] += sums
        result = (tiling.inverse(total, tiling.kernel) * math.sqrt(math.prod(tiling.tile))).astype(out.dtype)
    if not np.isfinite(result).all():
        return False
    grouped[...] = result
    return True


def border_indices(positions: np.ndarray, size: int, mode: str) -> np.ndarray:
    """The cell that `np.pad` would copy to each position of an axis."""
    if mode == "edge" or size == 1:
        return positions.clip(0, size - 1)
    if mode == "wrap":
        return positions % size
    period = 2 * size if mode == "symmetric" else 2 * size - 2
    folded = positions % period
    return np.where(folded < size, folded, period - folded - (mode == "symmetric"))


def read_padded(source: np.ndarray, starts: Sequence[int], target: np.ndarray, mode: str, fill: Any) -> None:
    """Fill `target` with the part of the endlessly padded `source` that begins at `starts` on the last axes."""
    rank = len(starts)
    sizes, counts = source.shape[-rank:], target.shape[-rank:]
    inside = [
        slice(min(max(-start, 0), count), min(max(size - start, 0), count))
        for start, size, count in zip(starts, sizes, counts, strict=True)
    ]
    moved = [slice(part.start + start, part.stop + start) for part, start in zip(inside, starts, strict=True)]
    target[..., *inside] = source[..., *moved]
    for axis, part in enumerate(inside):
        for margin in (slice(0, part.start), slice(part.stop, counts[axis])):
            if margin.start == margin.stop:
                continue
            slab = (*inside[:axis], margin, *(slice(0, count) for count in counts[axis + 1 :]))
            if mode == "constant":
                target[..., *slab] = fill
            else:
                indices = [
                    border_indices(np.arange(side.start + start, side.stop + start), size, mode)
                    for side, start, size in zip(slab, starts, sizes, strict=True)
                ]
                target[..., *slab] = source[..., *np.ix_(*indices)]


class _Tiling:
    """How one problem is cut into tiles and pieces. Regions are ``(samples, groups, channels, *size)``."""

    def __init__(self, batch: int, weight: np.ndarray, groups: int, out_size: Shape) -> None:
        cost, self.tile = _best_tile(batch, weight.shape, groups, out_size, weight.itemsize)
        self.batch, self.groups, self.out_size, self.dtype = batch, groups, out_size, weight.dtype
        self.kernel = weight.shape[2:]
        self.step = tuple(tile - kernel + 1 for tile, kernel in zip(self.tile, self.kernel, strict=True))
        self.channels = max(weight.shape[1], len(weight) // groups)
        self.threads = max(1, min(get_num_threads(), int(cost / _CYCLES_PER_THREAD)))

    def pieces(self) -> Iterator[_Piece]:
        room = _PIECE_BYTES // (math.prod(self.tile) * self.channels * self.dtype.itemsize)
        room = max(room, _SIDE_BY_SIDE // self.channels if len(self.tile) == 1 else 1, 1)
        tiles = min(room, -(-self.out_size[-1] // self.step[-1]))
        groups = min(room // tiles, self.groups)
        spans = (room // tiles // groups, groups, *self.step[:-1], tiles * self.step[-1])
        cuts = [
            [slice(start, min(start + span, size)) for start in range(0, size, span)]
            for span, size in zip(spans, (self.batch, self.groups, *self.out_size), strict=True)
        ]
        return (_Piece(parts[0], parts[1], parts[2:]) for parts in itertools.product(*cuts))

    def read(self, input: np.ndarray, piece: _Piece, padding: Padding) -> np.ndarray:
        """Copy the cells that a piece's windows hold, with zeros after them up to whole tiles."""
        source = input[piece.samples, piece.groups]
        needed = [part.stop - part.start + kernel - 1 for part, kernel in zip(piece.box, self.kernel, strict=True)]
        whole = [*self.tile[:-1], needed[-1] + (self.tile[-1] - needed[-1]) % self.step[-1]]
        region = (np.empty if needed == whole else np.zeros)((*source.shape[:3], *whole), self.dtype)
        starts = [part.start - before for part, before in zip(piece.box, padding.before, strict=True)]
        read_padded(source, starts, region[..., *map(slice, needed)], padding.mode, padding.fill)
        return region

    def data_box(self, size: Shape, piece: _Piece, padding: Padding) -> Iterator[slice]:
        """The part of a region that the guard judges: zero padding counts only if it can fill a window."""
        for part, kernel, before, length in zip(piece.box, self.kernel, padding.before, size, strict=True):
            needed = part.stop - part.start + kernel - 1
            first, last = max(before - part.start, 0), min(before - part.start + length, needed)
            if padding.mode == "constant" and padding.fill == 0 and max(first, needed - last) < kernel and first < last:
                yield slice(first, last)
            else:
                yield slice(0, needed)

    def tiles(self, region: np.ndarray) -> np.ndarray:
        count = (region.shape[-1] - self.tile[-1]) // self.step[-1] + 1
        strides = (*region.strides[:3], region.strides[-1] * self.step[-1], *region.strides[3:])
        return as_strided(region, (*region.shape[:3], count, *self.tile), strides, writeable=False)

    def forward(self, tiles: np.ndarray) -> np.ndarray:
        # With the default norm, NumPy would transform float32 in float64.
        spectra = np.fft.rfft(tiles, norm="ortho")
        for axis in range(-len(self.tile), -1):
            np.fft.fft(spectra, axis=axis, norm="ortho", out=spectra)
        return spectra

    def inverse(self, spectra: np.ndarray, size: Shape) -> np.ndarray:
        """Give the first `size` cells of each tile, and spoil `spectra`."""
        for axis in range(-len(self.tile), -1):
            np.fft.ifft(spectra, axis=axis, norm="ortho", out=spectra)
            spectra = spectra[..., : size[axis], *[slice(None)] * (-1 - axis)]
        return np.fft.irfft(spectra, self.tile[-1], norm="ortho")[..., : size[-1]]

    def kernel_spectrum(self, weight: np.ndarray) -> np.ndarray:
        padded = np.zeros((*weight.shape[:3], *self.tile), weight.dtype)
        padded[..., *map(slice, self.kernel)] = weight * math.sqrt(math.prod(self.tile))
        spectrum = self.forward(padded)
        return np.conjugate(spectrum, out=spectrum)

    def correlate(self, region: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
        """Correlate a region with the kernels of a ``(groups, outputs, channels, *tile)`` spectrum."""
        spectra = self.forward(self.tiles(region))
        is_single = spectrum.shape[1:3] == (1, 1)
        sums = np.multiply(spectra[:, :, :1], spectrum[:, :, :1], out=spectra if is_single else None)
        for channel in range(1, spectrum.shape[2]):
            sums += spectra[:, :, channel, None] * spectrum[:, :, channel, None]
        cells = np.moveaxis(self.inverse(sums, self.step), 3, -2)
        return cells.reshape(*cells.shape[:-2], -1)


@functools.lru_cache(maxsize=256)
def _best_tile(batch: int, weight_shape: Shape, groups: int, out_size: Shape, itemsize: int) -> tuple[float, Shape]:
    out_channels, group_channels, *kernel = weight_shape
    pairs, channels = out_channels * group_channels, out_channels + groups * group_channels

    def choices(taps: int, size: int) -> Iterator[tuple[int, int]]:
        lengths = sorted(factor << power for factor in (1, 3, 5) for power in range(taps.bit_length() + 7))
        for length in lengths:
            is_whole = length >= size + taps - 1
            if is_whole or length >= 1.25 * taps:
                yield length, -(-size // (length - taps + 1))
            if is_whole or length >= max(16 * taps, 64) >> (len(kernel) > 2):
                return

    def cost(choice: tuple[tuple[int, int], ...]) -> tuple[float, Shape]:
        tile, counts = zip(*choice, strict=True)
        cells = math.prod(tile)
        spill = 1 + 0.2 * math.log2(max(1, cells * itemsize / _CACHED_TILE_BYTES))
        transform = _CYCLES_PER_CELL_AND_LEVEL[itemsize] * max(math.log2(cells), 8) + _CYCLES_PER_COPY
        per_tile = channels * transform + pairs * _CYCLES_PER_PRODUCT[itemsize]
        return _CYCLES_PER_CALL + cells * spill * (batch * math.prod(counts) * per_tile + 2 * pairs * transform), tile

    def cost_with_memory(candidate: tuple[float, Shape]) -> float:
        held = math.prod(candidate[1]) * itemsize * (channels // groups - 2)
        return candidate[0] * max(1, held / _PIECE_BYTES)

    return min(map(cost, itertools.product(*map(choices, kernel, out_size))), key=cost_with_memory)


def _by_group(array: np.ndarray, axis: int, groups: int) -> np.ndarray:
    """Splitting an axis never copies."""
    return array.reshape(*array.shape[:axis], groups, array.shape[axis] // groups, *array.shape[axis + 1 :])


def _in_even_units(weight: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Scale up the weights of input channels that count for little, and give what scales down their cells.

    The guard compares cells across channels, so one channel in large units would hide another's outliers.
    """
    peaks = np.abs(weight).max(axis=(1, *range(3, weight.ndim)), keepdims=True)
    with np.errstate(all="ignore"):
        shares = np.fmax(peaks / peaks.max(axis=2, keepdims=True), 2.0**-60)
    if weight.shape[2] == 1 or shares.min() > 1 / 8:
        return weight, None
    units = np.ldexp(weight.dtype.type(2), np.frexp(shares)[1] - 2)
    return weight / units, units[:, 0]


def _is_even(region: np.ndarray, data: Sequence[slice], box: Box, kernel: Shape, ceiling: float) -> bool:
    """Whether every window holds a cell near the largest in size, so that no output drowns in rounding errors."""
    peaks = np.abs(region[..., *data])
    peaks = peaks.max(axis=2) if peaks.shape[2] > 1 else peaks[:, :, 0]
    largest = peaks.reshape(*peaks.shape[:2], -1).max(axis=2)
    # Every window holds a whole block of half its size, or else the data that the first or the last window holds.
    for axis, (taps, part, outputs) in enumerate(zip(kernel, data, box, strict=True), start=2):
        along = [slice(None)] * axis
        side = min((taps + 1) // 2, peaks.shape[axis])
        count = peaks.shape[axis] // side
        last_window = max(outputs.stop - outputs.start - 1 - part.start, 0)
        ends = (peaks[*along, : taps - part.start], peaks[*along, last_window:])
        blocks = _by_group(peaks[*along, : count * side], axis, count).max(axis=axis + 1)
        peaks = np.concatenate([blocks, *(end.max(axis=axis, keepdims=True) for end in ends)], axis)
    faintest = peaks.reshape(*peaks.shape[:2], -1).min(axis=2)
    return bool(((largest <= ceiling) & (largest / _OUTLIER_RATIO <= faintest)).all())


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


def _runs(marks: np.ndarray, offset: int) -> list[slice]:
    edges = np.flatnonzero(np.diff(marks, prepend=False, append=False)) + offset
    return [slice(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def _in_order(function: Callable[[Any], Any], items: Iterable[Any], threads: int) -> Iterator[Any]:
    """Like `map`, on threads that end with the call, which makes it safe to fork. Few results wait at a time."""
    quiet = np.errstate(all="ignore")(function)
    if threads == 1:
        yield from map(quiet, items)
        return
    pool = ThreadPoolExecutor(threads)
    running: collections.deque[Future[Any]] = collections.deque()
    try:
        for item in items:
            running.append(pool.submit(quiet, item))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        for future in running:
            yield future.result()
    finally:
        pool.shutdown(cancel_futures=True)
