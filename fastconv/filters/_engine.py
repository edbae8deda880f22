"""Correlation with any kernel, of any dtype: the choice between the stencil, separable passes, the FFT and NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv import _fft
from fastconv._arrays import FLOAT32, FLOAT64
from fastconv._borders import Padding, read_padded
from fastconv._fft_tiles import Problem, rival_cycles
from fastconv._replay import Step
from fastconv._runtime import per_instruction_set, threads_for
from fastconv.filters._numbers import (
    EXACT_IN_FLOAT32,
    EXACT_IN_FLOAT64,
    DoesNotFitError,
    integer_bound,
    is_common,
    is_native,
    stencil,
    store,
    whole_gain,
    working_dtype,
)
from fastconv.filters._repeats import note
from fastconv.filters._window import BORDERS, DECLINED, DONE, KEEP, OVERFLOWED, Pass, Window, blocks

LONGEST_FUSED_PASS = 400  # keeps the rows that a task holds to a few MB
_MOST_KEPT_TAPS = 4096  # in a call that may be repeated
_SMALL_KERNEL = 30  # nothing beats direct sums up to here
_SMALL_JOB_CYCLES = 200_000  # looking for a better way would cost as much as it saves
_SMALL_VOLUME = 1 << 17
_EXACT_BY_FFT = 2**44
_TAPS_PER_CELL_MOVED = 12  # reading and writing a cell costs as much as this many taps

Compute = Callable[[np.ndarray, tuple[int, ...]], np.ndarray]


def correlate(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, fill: Any = 0.0, rounding: int = KEEP
) -> None:
    """Write the correlation into `out`, which overlaps neither argument. No array may be empty."""
    module = _usual_stencil(input.dtype, weights.dtype, out.dtype, rounding)
    if module and rounding and input.dtype.kind != "f":
        module = _exact_stencil(module, integer_bound(input, whole_gain(weights), fill))
    if module:
        cycles = _direct_cycles(module, out.size, weights.size)
        is_small = cycles < _SMALL_JOB_CYCLES or weights.size <= _SMALL_KERNEL
        if is_small or not _fft_is_faster(weights, out, window, cycles, working_dtype(input.dtype, out.dtype, KEEP)):
            step = module.bind(input, weights, out, window, fill, rounding, threads_for(cycles), not is_small)
            if _is_done(step):
                # Integers' precision is chosen by their values.
                return note(None if rounding else step, cycles, weights)
    note(None)
    if window.is_flipped:
        weights, window = np.flip(weights), window._replace(is_flipped=False)
    with np.errstate(all="ignore"):
        _correlate_any(input, weights, out, window, fill, rounding)


def fused_passes(
    input: np.ndarray,
    passes: tuple[Pass, ...],
    out: np.ndarray,
    fill: float,
    rounding: int,
    bound: float | None,
    rounds_each_pass: bool,
) -> bool:
    """Run up to three passes through the cache, in the order of their axes. Returns False if the stencil cannot."""
    module = _exact_stencil(_usual_stencil(input.dtype, FLOAT64, out.dtype, rounding), bound if rounding else None)
    if not module:
        return False
    if len(passes) == 3 and rounding == KEEP and out.size <= _SMALL_VOLUME and out.shape == input.shape:
        # Fused, the pass across planes would also run on the rows of padding, which here outnumber the others.
        middle = np.empty(out.shape, working_dtype(input.dtype, out.dtype, rounding))
        return fused_passes(input, passes[:1], middle, fill, KEEP, None, False) and fused_passes(
            middle, passes[1:], out, fill, KEEP, None, False
        )
    taps = 0
    for step in passes:
        taps += 2 * len(step.weights)
    cycles = _direct_cycles(module, out.size, taps)
    arguments = input, passes, out, fill, rounding, rounds_each_pass, threads_for(cycles)
    bound_step = module.bind_passes(*arguments) or stencil(FLOAT64).bind_passes(*arguments)
    note(None if rounding or taps > _MOST_KEPT_TAPS else bound_step, cycles)
    return _is_done(bound_step)


def _is_done(step: Step | None) -> bool:
    """Run a step, if there is one."""
    outcome = step() if step else DECLINED
    if outcome == OVERFLOWED:
        raise DoesNotFitError
    return outcome == DONE


@per_instruction_set
def _usual_stencil(source: np.dtype, weights: np.dtype, target: np.dtype, rounding: int) -> Any:
    if is_common(source) and is_common(weights) and is_common(target):
        return stencil(working_dtype(source, target, rounding))
    return None


def _exact_stencil(usual: Any, bound: float | None) -> Any:
    if bound is None or not usual:
        return usual
    return stencil(FLOAT32) if bound < EXACT_IN_FLOAT32 else stencil(FLOAT64) if bound < EXACT_IN_FLOAT64 else None


def _direct_cycles(module: Any, cells: int, taps: int) -> float:
    return cells * (taps + _TAPS_PER_CELL_MOVED) * 0.65 / module.lanes


def _fft_is_faster(weights: np.ndarray, out: np.ndarray, window: Window, cycles: float, dtype: np.dtype) -> bool:
    if not (window.allows_fft and weights.size > _SMALL_KERNEL and weights.ndim <= 3):
        return False
    size = tuple(out.shape[axis] for axis in window.axes)
    return cycles > rival_cycles(Problem(out.size // math.prod(size), (1, 1, *weights.shape), 1, size, dtype))


def _correlate_any(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, fill: Any, rounding: int
) -> None:
    """Reduce the rare cases to the usual one, mostly on padded blocks of the input."""
    valid = window._replace(before=(0,) * weights.ndim, skips_border=False)
    characters = input.dtype.char + weights.dtype.char + out.dtype.char
    bound = integer_bound(input, whole_gain(weights), fill)
    working = working_dtype(input.dtype, out.dtype, rounding)
    is_finite = weights.dtype.kind not in "fc" or np.isfinite(weights).all()
    compute: Compute

    if window.skips_border and not is_finite:
        return _correlate_bad_weights(input, weights, out, window)
    if bound is not None and bound >= EXACT_IN_FLOAT64 and (rounding or out.dtype.kind == "O"):
        working, fill = np.dtype(np.int64 if bound < 2**62 else object), int(fill)
        compute = functools.partial(_plain_sums, np.vectorize(int, [working])(weights), valid)
    elif not is_finite or any(character in "OgG" for character in characters):
        working = np.result_type(input, weights, FLOAT64, *[out] * (out.dtype.kind == "c"))
        compute = functools.partial(_plain_sums, weights.astype(working), valid)
    elif input.dtype.kind == weights.dtype.kind == "c":
        working = np.result_type(input.dtype, out.dtype)
        compute = functools.partial(_complex_sums, weights, valid)
    elif input.dtype.kind == "c":
        correlate(input.real, weights, out.real, window, fill.real)
        return correlate(input.imag, weights, out.imag, window, fill.imag)
    elif weights.dtype.kind == "c":
        correlate(input, weights.real, out.real, window, fill)
        return correlate(input, weights.imag, out.imag, window, fill)
    elif weights.ndim > 3:
        compute = functools.partial(_sum_of_slices, weights, valid)
    else:
        weights = weights.astype(np.float64)
        magnitude = float(np.abs(weights).max())
        if not 1e-29 < magnitude < 1e29 or 1e38 < abs(fill) < math.inf:
            working = FLOAT64
        if is_native(input) and is_native(out):
            return _correlate_real(input, weights, out, window, fill, rounding, bound, working)
        compute = functools.partial(_real_sums, weights, valid, bound)
    _correlate_blocks(input, weights.shape, out, window, fill, rounding, working, compute)


def _correlate_real(
    input: np.ndarray,
    weights: np.ndarray,
    out: np.ndarray,
    window: Window,
    fill: float,
    rounding: int,
    bound: float | None,
    working: np.dtype,
) -> None:
    """Take the cheapest way for arrays that the stencil can read."""
    module = stencil(working)
    if bound is not None and rounding and weights.any():
        module = _exact_stencil(module, bound)
    passes = _as_passes(weights, window, working)
    if passes and fused_passes(input, passes, out, fill, rounding, bound, False):
        return
    cycles = _direct_cycles(module, out.size, weights.size)
    working_by_fft = working if bound is None else FLOAT64
    if (bound is None or bound < _EXACT_BY_FFT) and _fft_is_faster(weights, out, window, cycles, working_by_fft):
        if bound is None and rounding == KEEP:
            return _correlate_by_fft(input, weights.astype(working), out, window, fill)
        compute = functools.partial(_real_sums, weights, window._replace(before=(0,) * weights.ndim), bound)
        return _correlate_blocks(input, weights.shape, out, window, fill, rounding, working_by_fft, compute)
    is_done = _is_done(module.bind(input, weights, out, window, fill, rounding, threads_for(cycles)))
    assert is_done, "the stencil declined arrays that were prepared for it"


def _as_passes(weights: np.ndarray, window: Window, working: np.dtype) -> tuple[Pass, ...]:
    """Split a kernel that is an outer product, or a moving sum, into passes. Whole weights give whole factors."""
    peak = np.unravel_index(np.abs(weights).argmax(), weights.shape)
    if weights.size <= _SMALL_KERNEL or weights[peak] == 0:
        return ()
    if weights.ndim == 1:
        factors = [weights] * bool((weights == weights[0]).all())
    elif max(weights.shape) > LONGEST_FUSED_PASS:
        return ()
    else:
        is_whole = (whole_gain(weights) or math.inf) < EXACT_IN_FLOAT64
        lines = [weights[(*peak[:axis], slice(None), *peak[axis + 1 :])] for axis in range(weights.ndim)]
        factors = [line / (np.gcd.reduce(line.astype(np.int64)) if is_whole else weights[peak]) for line in lines]
        factors[0] *= weights[peak] / math.prod(factor[index] for factor, index in zip(factors, peak, strict=True))
        error = np.abs(functools.reduce(np.multiply.outer, factors) - weights)
        if not (error <= (0 if is_whole else 4 * np.finfo(working).eps * np.abs(weights))).all():
            return ()
    fill_gains = np.cumprod([1.0, *(factor.sum() for factor in factors)])
    return tuple(
        Pass(axis, factor, before, window.border, 1.0, fill_gain, window.skips_zeros)
        for axis, factor, before, fill_gain in zip(window.axes, factors, window.before, fill_gains, strict=False)
    )


def _correlate_by_fft(input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, fill: float) -> None:
    others = sorted(set(range(input.ndim)) - set(window.axes), key=input.shape.__getitem__)
    sources, targets = (array.transpose(*others, *window.axes) for array in (input, out))
    if not others:
        sources, targets = sources[None], targets[None]
    padding = Padding(window.before, BORDERS[window.border], fill)

    def redo(source: np.ndarray, target: np.ndarray, sample: int, box: tuple[slice, ...]) -> None:
        before = tuple(cells - part.start for cells, part in zip(window.before, box, strict=True))
        direct = window._replace(axes=tuple(range(weights.ndim)), before=before, allows_fft=False)
        correlate(source[sample], weights, target[sample][box], direct, fill)

    for index in np.ndindex(sources.shape[: -weights.ndim - 1]):
        source, target = sources[index], targets[index]
        _fft.correlate(
            source[:, None], weights[None, None], target[:, None], padding, functools.partial(redo, source, target)
        )


def _correlate_bad_weights(input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window) -> None:
    """Add each NaN or infinite weight only to the outputs where it meets a cell of the input."""
    is_finite = np.isfinite(weights)
    correlate(input, np.where(is_finite, weights, 0), out, window, 0)
    for tap in np.argwhere(~is_finite).tolist():
        sources, targets = [slice(None)] * input.ndim, [slice(None)] * input.ndim
        for axis, before, offset in zip(window.axes, window.before, tap, strict=True):
            shift = offset - before
            start = max(0, -shift)
            stop = max(start, min(out.shape[axis], input.shape[axis] - shift))
            sources[axis], targets[axis] = slice(start + shift, stop + shift), slice(start, stop)
        out[tuple(targets)] += weights[tuple(tap)] * input[tuple(sources)]


def _correlate_blocks(
    input: np.ndarray,
    kernel: tuple[int, ...],
    out: np.ndarray,
    window: Window,
    fill: Any,
    rounding: int,
    dtype: np.dtype,
    compute: Compute,
) -> None:
    """Store ``compute(region, shape)`` for each block of the output, where `region` is its padded input."""
    overlaps, befores = [0] * input.ndim, [0] * input.ndim
    for axis, taps, before in zip(window.axes, kernel, window.before, strict=True):
        overlaps[axis], befores[axis] = taps - 1, before
    if dtype.kind == "O" and fill == 0:
        fill = 0  # a float would turn fractions and long integers into floats
    for box in blocks(out.shape, overlaps):
        target = out[box]
        region = np.empty([size + overlap for size, overlap in zip(target.shape, overlaps, strict=True)], dtype)
        starts = [part.start - before for part, before in zip(box, befores, strict=True)]
        read_padded(input, starts, region, BORDERS[window.border], fill)
        store(compute(region, target.shape), target, rounding)


def _plain_sums(weights: np.ndarray, window: Window, region: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    sums = np.zeros(shape, region.dtype)
    box = [slice(None)] * region.ndim
    for tap, weight in np.ndenumerate(weights):
        if weight != 0 or not window.skips_zeros:
            for axis, offset in zip(window.axes, tap, strict=True):
                box[axis] = slice(offset, offset + shape[axis])
            sums += region[tuple(box)] * weight
    return sums


def _real_sums(
    weights: np.ndarray, window: Window, bound: float | None, region: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    sums = np.empty(shape, region.dtype)
    if bound is not None and (bound >= _EXACT_BY_FFT or region.dtype != FLOAT64):
        window = window._replace(allows_fft=False)
    correlate(region, weights, sums, window)
    return sums if bound is None else np.rint(sums, out=sums)


def _complex_sums(weights: np.ndarray, window: Window, region: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    sums, turned = np.empty((2, *shape), region.dtype)
    correlate(region, weights.real, sums, window)
    correlate(region, weights.imag, turned, window)
    sums.real -= turned.imag
    sums.imag += turned.real
    return sums


def _sum_of_slices(weights: np.ndarray, window: Window, region: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sum a kernel of four or more axes as kernels of one axis less."""
    sums, term = np.zeros((2, *shape), region.dtype)
    axis, rest = window.axes[0], window._replace(axes=window.axes[1:], before=window.before[1:], allows_fft=False)
    for offset, part in enumerate(weights):
        correlate(region[(*[slice(None)] * axis, slice(offset, offset + shape[axis]))], part, term, rest)
        sums += term
    return sums
