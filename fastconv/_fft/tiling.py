"""How overlap-save cuts a problem into tiles, and what that costs."""

import bisect
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from fastconv._core.borders import Margins
from fastconv._core.geometry import Shape, divide_up
from fastconv._core.runtime import kernels, per_instruction_set
from fastconv._fft.tables import ODD_RADICES

if TYPE_CHECKING:
    from fastconv._fft._fft_kernels import Module

_SIZES = sorted(factor << power for factor in ODD_RADICES for power in range(7, 40))
_TILE_BYTES = 2 << 20  # of all channels; a kernel that is large for these gets more
_MOST_KERNELS_PER_TILE = 32
_CACHED_BYTES = 256 << 10

# Cycles of one core.
_PER_VECTOR_AND_LEVEL = 0.9
_PER_VECTOR_MOVED = 7.0
_PER_VECTOR_OF_PRODUCTS = 5.0
_PER_ROW = 50
_PER_TILE = 1000
CYCLES_PER_CALL = 450_000  # of Python, during which other threads wait too
_PER_DOUBLING_PAST_CACHE = 0.08  # as a share


@per_instruction_set
def fft_kernels(dtype: np.dtype) -> "Module":
    return kernels(dtype, "_fft_kernels")


class FftProblem(NamedTuple):
    """Sizes have three axes."""

    batch: int
    groups: int
    out_channels: int  # of a group
    channels: int
    taps: Shape
    out_size: Shape
    margins: Shape  # zeros that a tile over the whole axis holds only once, for both of its ends
    dtype: np.dtype


class Tile(NamedTuple):
    cycles: float  # for the whole problem, on one core
    size: int  # of a transform, in reals
    extent: Shape
    outputs: Shape
    tiles: int  # for one sample and group


def three_axes(sizes: Sequence[int], filler: int = 1) -> Shape:
    return (*[filler] * (3 - len(sizes)), *sizes)


def problem_for(
    input_shape: Shape, weight_shape: Shape, out_size: Shape, padding: Margins, dtype: np.dtype
) -> FftProblem:
    """For an input of ``(batch, groups, channels, *size)`` and weights of ``(groups, outputs, channels, *taps)``."""
    margins = []
    for size, taps, outputs, before in zip(input_shape[3:], weight_shape[3:], out_size, padding.before, strict=True):
        ends = before, outputs + taps - 1 - before - size
        is_shared = padding.mode == "constant" and padding.fill == 0 and max(ends) < taps
        margins.append(max(min(*ends, outputs - 1), 0) * is_shared)
    sizes = three_axes(weight_shape[3:]), three_axes(out_size), three_axes(margins, 0)
    return FftProblem(input_shape[0], weight_shape[0], weight_shape[1], weight_shape[2], *sizes, dtype)


def _cut(problem: FftProblem, size: int) -> tuple[list[int], list[int]] | None:
    """A tile's extent and outputs, about in proportion to the kernel, if `size` elements can hold one."""
    taps, out_size = problem.taps, problem.out_size
    whole = [length + width - 1 - margin for length, width, margin in zip(out_size, taps, problem.margins, strict=True)]
    axes = sorted((axis for axis in range(3) if taps[axis] > 1 or axis == 2), key=lambda axis: whole[axis] / taps[axis])
    extent, outputs, volume = [1, 1, 1], [1, 1, 1], math.prod(taps)
    for done, axis in enumerate(axes):
        remaining = len(axes) - done
        ideal = taps[axis] * (size / volume) ** (1 / remaining) if remaining > 1 else size
        if size < volume or ideal < taps[axis]:
            return None
        count = 1 if ideal >= whole[axis] else out_size[axis] / (ideal - taps[axis] + 1)
        outputs[axis] = divide_up(out_size[axis], max(round(count), 1) if remaining > 1 else math.ceil(count))
        extent[axis] = whole[axis] if outputs[axis] == out_size[axis] else outputs[axis] + taps[axis] - 1
        size, volume = size // extent[axis], volume // taps[axis]
    return (extent, outputs) if size else None


def _tile(problem: FftProblem, size: int, lanes: int) -> Tile | None:
    cut = _cut(problem, size)
    if not cut:
        return None
    extent, outputs = cut
    count = math.prod(map(divide_up, problem.out_size, outputs))
    channels, pairs = problem.channels + problem.out_channels, problem.channels * problem.out_channels
    levels = math.log2(size) + (size & (size - 1) > 0)
    transform = size / lanes * (_PER_VECTOR_AND_LEVEL * levels + _PER_VECTOR_MOVED) + _PER_ROW * extent[0] * extent[1]
    each = channels * transform + pairs * size / lanes * _PER_VECTOR_OF_PRODUCTS + _PER_TILE
    held = size * problem.dtype.itemsize * (channels + pairs) / 3
    crowding = 1 + _PER_DOUBLING_PAST_CACHE * math.log2(max(1, held / _CACHED_BYTES))
    cycles = problem.groups * (problem.batch * count * each + 1.3 * pairs * transform) * crowding
    return Tile(CYCLES_PER_CALL + cycles, size, tuple(extent), tuple(outputs), count)


@per_instruction_set
def best_tile(problem: FftProblem) -> Tile:
    """The cheapest tile whose memory is a few MB, or a multiple of the kernel's."""
    lanes, volume = fft_kernels(problem.dtype).lanes, math.prod(problem.taps)
    room = _TILE_BYTES // (problem.dtype.itemsize * (problem.channels + problem.out_channels))
    largest = max(room, _MOST_KERNELS_PER_TILE * volume // max(problem.channels, problem.out_channels), 4 * volume)
    best = None
    for size in _SIZES[bisect.bisect_left(_SIZES, volume) :]:
        if best and (size > largest or best.outputs == problem.out_size):
            break
        tile = _tile(problem, size, lanes)
        if tile and (not best or tile.cycles < best.cycles):
            best = tile
        elif tile and best and size > 4 * best.size:
            break
    # No memory would hold a kernel that is larger than every size, as one with a huge dilation is.
    return best or Tile(math.inf, volume, problem.taps, (1, 1, 1), 1)


def rounding_error(problem: FftProblem) -> float:
    """No output errs by more than this times the 2-norms of a tile and of the kernel.

    Each level of the three transforms adds a rounded root, a complex product and a sum (Percival, 2003).
    """
    return 8 * math.log2(best_tile(problem).size) * float(np.finfo(problem.dtype).eps)
