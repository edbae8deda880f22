"""The weight gradient by FFT: a correlation whose kernel is the gradient of the output, summed over the samples."""

# NumPy's stubs cannot type a subscript that unpacks a sequence.
# mypy: disable-error-code="index, arg-type"

import itertools
import math

import numpy as np

from fastconv._core.borders import Margins, read_padded
from fastconv._core.geometry import Shape, divide_up, even_split
from fastconv._core.parallel import map_on_threads
from fastconv._core.runtime import get_num_threads
from fastconv._core.shared import NO_GUARD
from fastconv._core.slabs import Box
from fastconv._fft.overlap_save import Spectra, by_group
from fastconv._fft.tiling import best_tile, problem_for

_OUTLIER_RATIO = 250
_PIECE_ELEMENTS = 1 << 17  # threads queue for the GIL between NumPy's calls, so those should be long
_CYCLES_PER_PIECE = 600_000  # of Python
_CYCLES_PER_GUARDED_ELEMENT = 10
_CYCLES_PER_WEIGHT = 40  # to add up the pieces, and to check and store the result


def _piece(batch: int, weight_shape: Shape, out_size: Shape) -> Shape:
    """The samples, groups and positions of one task. They do not depend on the threads."""
    groups, out_channels, channels, *taps = weight_shape
    room, sides = _PIECE_ELEMENTS // max(channels, out_channels), list(out_size)
    while math.prod(sides) > room:
        slack, axis = max(
            (side / (3 * width), axis) for axis, (side, width) in enumerate(zip(sides, taps, strict=True))
        )
        if slack <= 1:
            break
        sides[axis] = divide_up(sides[axis], 2)
    room //= math.prod(side + width - 1 for side, width in zip(sides, taps, strict=True))
    samples = even_split(batch, room)
    return samples, even_split(groups, room // samples), *sides


def gradient_cycles(batch: int, weight_shape: Shape, out_size: Shape, dtype: np.dtype) -> float:
    """For weights of ``(groups, outputs, channels, *taps)``."""
    samples, groups, *sides = piece = _piece(batch, weight_shape, out_size)
    _, out_channels, channels, *taps = weight_shape
    region = (channels, groups, samples, *(side + width - 1 for side, width in zip(sides, taps, strict=True)))
    problem = problem_for(region, (groups, out_channels, samples, *sides), tuple(taps), Margins([0] * len(taps)), dtype)
    guard = _CYCLES_PER_GUARDED_ELEMENT * math.prod(region) * (1 + out_channels / channels)
    count = math.prod(map(divide_up, (batch, weight_shape[0], *out_size), piece))
    each = best_tile(problem).cycles + guard + _CYCLES_PER_PIECE
    return count * each + _CYCLES_PER_WEIGHT * math.prod(weight_shape)


def weight_gradient(
    input: np.ndarray, grad_output: np.ndarray, out: np.ndarray, padding: Margins, groups: int = 1
) -> bool:
    """Write the gradient of a correlation's weights into `out`, in whose precision it is computed.

    Returns False, with `out` untouched, if the data holds a NaN, an infinity or an outlier: use direct sums then.
    """
    if grad_output.size == 0 or out.size == 0:
        out[...] = 0
        return True
    input, grad_output, grouped = by_group(input, 1, groups), by_group(grad_output, 1, groups), by_group(out, 0, groups)
    taps, out_size, valid = out.shape[2:], grad_output.shape[3:], Margins([0] * (out.ndim - 2))
    cuts = [
        [slice(start, min(start + span, size)) for start in range(0, size, span)]
        for span, size in zip(_piece(len(input), grouped.shape, out_size), (len(input), groups, *out_size), strict=True)
    ]
    pieces, threads = itertools.product(*cuts), get_num_threads()
    threads_within = 1 if math.prod(map(len, cuts)) > 1 else 0

    @np.errstate(all="ignore")
    def run(piece: Box) -> np.ndarray | None:
        source, gradient = input[piece[:2]], grad_output[*piece[:2], :, *piece[2:]]
        spans = [size + width - 1 for size, width in zip(gradient.shape[3:], taps, strict=True)]
        region = np.empty((*source.shape[:3], *spans), out.dtype)
        starts = [part.start - before for part, before in zip(piece[2:], padding.before, strict=True)]
        read_padded(source, starts, region, padding.mode, padding.fill)
        if _has_outlier(region) or _has_outlier(gradient) or _masks_large_elements(gradient, region, taps):
            return None
        # The samples take the place of the channels, which a correlation sums.
        region, gradient = region.swapaxes(0, 2), np.moveaxis(gradient, 0, 2)
        sums = np.empty((*gradient.shape[:2], len(region), *taps), out.dtype)
        problem = problem_for(region.shape, gradient.shape, taps, valid, out.dtype)
        Spectra(problem, gradient, NO_GUARD, threads_within).correlate(region, np.moveaxis(sums, 2, 0), valid)
        return sums

    total = np.zeros(grouped.shape)
    with np.errstate(all="ignore"):
        # So many at a time, which bounds the results that wait.
        while batch := list(itertools.islice(pieces, 2 * threads)):
            for piece, sums in zip(batch, map_on_threads(run, batch, threads), strict=True):
                if sums is None:
                    return False
                total[piece[1]] += sums
        result = total.astype(out.dtype)
    if not np.isfinite(result).all() or _has_drowned_taps(result, out_size):
        return False
    grouped[...] = result
    return True


def _has_outlier(elements: np.ndarray) -> bool:
    magnitudes = np.abs(elements).ravel()
    largest = magnitudes.max()
    if not np.isfinite(largest):
        return True
    sample = magnitudes[:: len(magnitudes) // 256 | 1]
    sample = sample[sample > 0] if np.count_nonzero(sample) > 16 else magnitudes[magnitudes > 0]
    return bool(largest and largest / _OUTLIER_RATIO > np.sort(sample)[(len(sample) - 1) // 2])


def _masks_large_elements(gradient: np.ndarray, region: np.ndarray, kernel: Shape) -> bool:
    """Whether the values that count are far below the largest, as when a loss is masked where a fill value lies."""
    elements, shares = (np.abs(array).max(axis=2).astype(np.float64) for array in (region, gradient))
    for corner in ([0] * len(kernel), [taps - 1 for taps in kernel]):
        met = elements[..., *(slice(tap, tap + size) for tap, size in zip(corner, shares.shape[2:], strict=True))]
        if elements.max() * shares.sum(where=met > 0) > _OUTLIER_RATIO * (met * shares).sum():
            return True
    return False


def _has_drowned_taps(gradient: np.ndarray, out_size: Shape) -> bool:
    """Whether some taps are mere rounding errors of others, as when huge values fill most of a short input.

    An element reaches a run of taps, so one that misses any misses the first or the last, unless the runs are short.
    """
    magnitudes, axes = np.abs(gradient), tuple(range(3, gradient.ndim))
    noise = 10 * np.finfo(gradient.dtype).eps * magnitudes.max(axis=axes, keepdims=True)
    for axis, outputs in zip(axes, out_size, strict=True):
        faces = magnitudes if outputs < gradient.shape[axis] else magnitudes.take([0, -1], axis)
        if (faces.max(axis=tuple(set(axes) - {axis}), keepdims=True) < noise).any():
            return True
    return False
