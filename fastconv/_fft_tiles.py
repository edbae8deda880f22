"""How overlap-save cuts a problem into tiles, and the transforms of a tile.

Either all axes are transformed, or only the last, and the others are summed directly on its spectra: NumPy transforms
contiguous rows far faster than columns, and the tiles then need not overlap much.
"""

# NumPy's stubs cannot type a subscript that unpacks a sequence.
# mypy: disable-error-code="index, arg-type"

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastconv._arrays import empty
from fastconv._borders import Padding, read_padded
from fastconv._geometry import Shape, divide_up, even_split
from fastconv._parallel import map_on_threads
from fastconv._runtime import get_num_threads, kernels

Box = tuple[slice, ...]

_PIECE_BYTES = 1 << 20  # threads queue for the GIL between NumPy's calls, so those should be long
_CACHED_BYTES = 3 << 19
_SIDE_BY_SIDE = 4  # NumPy vectorises across transforms, so a 1-D piece needs several

# Core cycles for a cell, by the size of a number where that matters.
_CYCLES_PER_LEVEL = {4: 0.48, 8: 0.66}
_COLUMN_FACTOR = 1.6
_CYCLES_PER_COPY = {4: 1.5, 8: 2.4}
_CYCLES_PER_NUMPY_PRODUCT = {4: 3.0, 8: 4.0}
_CYCLES_PER_PIECE = 500_000  # of Python
_CYCLES_PER_CALL = 600_000
_FEWEST_SHARED_CYCLES = 4 * _CYCLES_PER_PIECE


class Problem(NamedTuple):
    batch: int
    weight_shape: Shape
    groups: int
    out_size: Shape
    dtype: np.dtype
    is_gradient: bool = False


class Tile(NamedTuple):
    cycles: float  # for the whole problem, on one core
    size: Shape
    transformed: int  # how many of the last axes


class Piece(NamedTuple):
    """One task: a row of tiles along the last axis, for some samples and groups."""

    samples: slice
    groups: slice
    box: Box


def _lengths(taps: int, size: int, longest: int) -> Iterator[int]:
    for length in sorted(factor << power for factor in (1, 3, 5, 9) for power in range(taps.bit_length() + 7)):
        is_whole = length >= size + taps - 1
        if is_whole or length >= 1.15 * taps:
            yield length
        if is_whole or length >= longest:
            return


def _transform_cycles(size: Shape, itemsize: int) -> float:
    """For a whole tile, beside others."""
    cells = math.prod(size)
    levels = math.log2(max(size[-1], 256)) + _COLUMN_FACTOR * math.log2(cells / size[-1])
    return cells * _CYCLES_PER_LEVEL[itemsize] * levels * (1 + 0.1 * math.log2(max(1, cells * itemsize / 2**16)))


def _cycles(problem: Problem, size: Shape, transformed: int) -> Tile:
    out_channels, group_channels, *kernel = problem.weight_shape
    pairs, channels = out_channels * group_channels, out_channels + problem.groups * group_channels
    itemsize, cells, bins = problem.dtype.itemsize, math.prod(size), math.prod(size[-transformed:])
    step = [length - taps + 1 for length, taps in zip(size, kernel, strict=True)]
    tiles = problem.batch * math.prod(map(divide_up, problem.out_size, step))
    transform, summed = _transform_cycles(size[-transformed:], itemsize), math.prod(kernel[:-transformed])
    product = (1.7 * summed + 5) / kernels(problem.dtype).lanes * math.prod(step[:-transformed]) * bins
    if problem.is_gradient:
        product = _CYCLES_PER_NUMPY_PRODUCT[itemsize] * cells
    # Without others beside it, a transform is not vectorised.
    alone = 2.5 if len(size) == 1 else 1
    for_kernel = 1.5 * pairs * summed * transform * (alone if pairs < _SIDE_BY_SIDE else 1)
    if problem.is_gradient:
        # Its sums are added up and transformed back in float64, on one thread.
        for_kernel = 4 * for_kernel + 8 * pairs * cells
    transform *= cells / bins * (alone if tiles * channels < 4 * _SIDE_BY_SIDE else 1)
    cycles = tiles * (channels * (transform + cells * _CYCLES_PER_COPY[itemsize]) + pairs * product)
    held = cells * itemsize * channels / problem.groups / 2
    cycles *= 1 + 0.1 * math.log2(max(1, held / _CACHED_BYTES))
    # One piece cannot be shared among threads.
    cycles *= 1.5 if tiles * problem.groups == 1 and cycles > 2e6 else 1
    pieces = tiles * problem.groups * min(held / _PIECE_BYTES, 1)
    return Tile(_CYCLES_PER_CALL + for_kernel + cycles + pieces * _CYCLES_PER_PIECE, size, transformed)


@functools.lru_cache(maxsize=256)
def _best_tile(problem: Problem, _lanes: int) -> Tile:
    axes = list(zip(problem.weight_shape[2:], problem.out_size, strict=True))
    whole = [_lengths(taps, size, max(16 * taps, 64) >> (len(axes) > 2)) for taps, size in axes]
    candidates = [_cycles(problem, size, len(axes)) for size in itertools.product(*whole)]
    if len(axes) > 1 and not problem.is_gradient:
        summed = [{even_split(size, taps << power, 4) + taps - 1 for power in range(6)} for taps, size in axes[:-1]]
        last = _lengths(*axes[-1], max(32 * axes[-1][0], 512))
        candidates += [_cycles(problem, size, 1) for size in itertools.product(*summed, last)]
    channels = max(problem.weight_shape[1] + problem.weight_shape[0] // problem.groups - 2, 0.5)
    return min(
        candidates,
        key=lambda tile: tile.cycles * max(1, math.prod(tile.size) * problem.dtype.itemsize * channels / _PIECE_BYTES),
    )


def best_tile(problem: Problem) -> Tile:
    """The cheapest tile that keeps a thread's memory small."""
    return _best_tile(problem, kernels(problem.dtype).lanes)


def rival_cycles(problem: Problem) -> float:
    """The cycles of direct sums that take as long. Those are shared among threads where a small transform is not."""
    cycles = best_tile(problem).cycles
    return cycles + min(cycles, _FEWEST_SHARED_CYCLES**2 / cycles)


class Tiling:
    """One problem's tiles and pieces. Regions are ``(samples, groups, channels, *size)``."""

    def __init__(self, problem: Problem) -> None:
        cycles, self.tile, self.transformed = best_tile(problem)
        self.batch, weight_shape, self.groups, self.out_size, self.dtype, _ = problem
        self.kernel = weight_shape[2:]
        self.step = tuple(tile - kernel + 1 for tile, kernel in zip(self.tile, self.kernel, strict=True))
        self.channels = max(weight_shape[1], weight_shape[0] // self.groups)
        self.threads = get_num_threads() if cycles > _FEWEST_SHARED_CYCLES else 1

    def pieces(self) -> Iterator[Piece]:
        along_row = divide_up(self.out_size[-1], self.step[-1])
        count = self.batch * self.groups * along_row
        room = _PIECE_BYTES // (math.prod(self.tile) * self.channels * self.dtype.itemsize)
        side_by_side = max(_SIDE_BY_SIDE // self.channels, 1) if len(self.tile) == 1 else 1
        # An even number of equal pieces, which does not depend on the threads.
        room = divide_up(count, 2 * divide_up(count, 2 * max(room, 1)))
        room = divide_up(room, side_by_side) * side_by_side
        tiles = min(room, along_row)
        samples = min(room // tiles, self.batch)
        spans = (samples, room // tiles // samples, *self.step[:-1], tiles * self.step[-1])
        cuts = [
            [slice(start, min(start + span, size)) for start in range(0, size, span)]
            for span, size in zip(spans, (self.batch, self.groups, *self.out_size), strict=True)
        ]
        return (Piece(parts[0], parts[1], parts[2:]) for parts in itertools.product(*cuts))

    def read(self, input: np.ndarray, piece: Piece, padding: Padding) -> np.ndarray:
        """Copy the cells that a piece's windows hold, with zeros after them up to whole tiles."""
        source = input[piece.samples, piece.groups]
        needed = [part.stop - part.start + kernel - 1 for part, kernel in zip(piece.box, self.kernel, strict=True)]
        whole = [*self.tile[:-1], needed[-1] + (self.tile[-1] - needed[-1]) % self.step[-1]]
        whole[: -self.transformed] = needed[: -self.transformed]
        region = (np.empty if needed == whole else np.zeros)((*source.shape[:3], *whole), self.dtype)
        starts = [part.start - before for part, before in zip(piece.box, padding.before, strict=True)]
        read_padded(source, starts, region[..., *map(slice, needed)], padding.mode, padding.fill)
        return region

    def tiles(self, region: np.ndarray) -> np.ndarray:
        """A view of a region as ``(samples, groups, channels, tiles, *tile)``."""
        count = (region.shape[-1] - self.tile[-1]) // self.step[-1] + 1
        strides = (*region.strides[:3], region.strides[-1] * self.step[-1], *region.strides[3:])
        return as_strided(region, (*region.shape[:3], count, *region.shape[3:-1], self.tile[-1]), strides)

    def forward(self, tiles: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        # NumPy plans, and vectorises, once for each run of evenly spaced rows.
        if tiles.shape[-2] < 128 and math.prod(tiles.shape[:-2]) > 1:
            tiles = np.ascontiguousarray(tiles)
        # With the default norm, NumPy would transform float32 in float64.
        spectra = np.fft.rfft(tiles, self.tile[-1], norm="ortho", out=out)
        for axis in range(-self.transformed, -1):
            np.fft.fft(spectra, axis=axis, norm="ortho", out=spectra)
        return spectra

    def inverse(self, spectra: np.ndarray, size: Shape) -> np.ndarray:
        """Give the first `size` cells of each tile, and spoil `spectra`."""
        for axis in range(-self.transformed, -1):
            np.fft.ifft(spectra, axis=axis, norm="ortho", out=spectra)
            spectra = spectra[..., : size[axis], *[slice(None)] * (-1 - axis)]
        return np.fft.irfft(spectra, self.tile[-1], norm="ortho")[..., : size[-1]]

    def _spectra(self, outer: Shape, rows: Shape, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
        """Room for spectra: as NumPy's transforms see it, and as rows of an odd number of cache lines."""
        bins, line = self.tile[-1] // 2 + 1, 64 // dtype.itemsize
        memory = empty((*outer, *rows, (divide_up(2 * bins, line) | 1) * line), dtype)
        memory[..., 2 * bins :] = 0
        planes = (1, 1, *rows[: len(self.tile) - self.transformed])[-2:]
        spectra = memory.view(np.result_type(dtype, np.complex64))[..., :bins]
        return spectra, memory.reshape(*outer[:2], math.prod(outer[2:]), *planes, -1)

    def kernel_spectrum(self, weight: np.ndarray, threads: int = 1) -> np.ndarray:
        """The spectra of ``(groups, outputs, channels, *kernel)``, as `correlate` takes them."""
        rows = (*self.kernel[: -self.transformed], *self.tile[-self.transformed : -1])
        spectra, memory = self._spectra(weight.shape[:3], rows, weight.dtype)
        kernels, spectra = weight.reshape(-1, *self.kernel), spectra.reshape(-1, *spectra.shape[3:])
        scale = math.sqrt(math.prod(self.tile[-self.transformed :]))
        most = min(_PIECE_BYTES // spectra[0].nbytes, divide_up(len(kernels), 2) if memory.nbytes > 1 << 17 else 1024)
        count = even_split(len(kernels), most, _SIDE_BY_SIDE if len(self.tile) == 1 else 1)

        def transform(first: int) -> None:
            part, target = kernels[first : first + count], spectra[first : first + count]
            padded = np.zeros((len(part), *rows, self.tile[-1]), weight.dtype)
            np.multiply(part, scale, out=padded[:, *map(slice, self.kernel)])
            np.conjugate(self.forward(padded, target), out=target)

        map_on_threads(transform, list(range(0, len(kernels), count)), threads)
        return memory

    def correlate(self, region: np.ndarray, spectrum: np.ndarray) -> np.ndarray:
        """Correlate a region, giving ``(samples, groups, outputs, *size, tiles, step)``."""
        tiles = self.tiles(region).transpose(1, 2, 0, *range(3, region.ndim + 1))
        rows = tiles.shape[4:-1]
        spectra, memory = self._spectra(tiles.shape[:4], rows, region.dtype)
        self.forward(tiles, spectra)
        if self.transformed == 1:
            rows = tuple(length - taps + 1 for length, taps in zip(rows, self.kernel, strict=False))
        sums, sum_memory = self._spectra((len(tiles), spectrum.shape[1], *tiles.shape[2:4]), rows, region.dtype)
        if self.transformed == len(self.tile):
            # With nothing to sum along the rows, tiles take their place and share each vector of the kernel.
            memory, sum_memory = memory.swapaxes(2, 4), sum_memory.swapaxes(2, 4)
        kernels(region.dtype, "_fft_kernels").multiply(memory, spectrum, sum_memory)
        return self.inverse(sums, self.step).transpose(2, 0, 1, *range(4, region.ndim), 3, -1)


def join_tiles(cells: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Copy as much of what `Tiling.correlate` gave as fits into `target`."""
    cells = cells[*map(slice, target.shape[:-1])]
    whole, rest = divmod(target.shape[-1], cells.shape[-1])
    if whole:
        target[..., : whole * cells.shape[-1]].reshape(*target.shape[:-1], whole, -1)[...] = cells[..., :whole, :]
    if rest:
        target[..., -rest:] = cells[..., whole, :rest]
    return target
