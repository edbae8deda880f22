"""Correlation with any kernel, of any dtype: the choice between the stencil, two passes, the FFT and NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT32, FLOAT64
from fastconv._core.borders import BORDERS, CONSTANT, read_padded
from fastconv._core.replay import note, note_sole_data, note_views
from fastconv._core.runtime import per_instruction_set
from fastconv._core.shared import ADD, DIRECT, FASTEST, PLAIN, REPLACE, SATURATE, SCIPY
from fastconv.filters._direct import direct_cycles, run_dense, run_passes
from fastconv.filters._factors import Factors, factors, may_have_lines
from fastconv.filters._numbers import (
    EXACT_IN_FLOAT32,
    EXACT_IN_FLOAT64,
    integer_bound,
    is_common,
    is_writable,
    measure,
    stencil,
    store,
    working_dtype,
)
from fastconv.filters._transformed import Transformed, correlate_if_faster, may_transform
from fastconv.filters._window import AxisFilter, Rules, Window, blocks

_SMALL_KERNEL = 30  # on floats, nothing beats direct sums up to here
_SMALL_JOB_CYCLES = 200_000  # looking for a better way would cost as much as it saves
_TINY_JOB_CYCLES = 8_000  # and so would splitting a kernel that looks like an outer product
_CYCLES_PER_LOOPED_CALL = 30_000
_UINT16 = np.dtype(np.uint16)

Compute = Callable[[np.ndarray, tuple[int, ...]], np.ndarray]


def correlate(input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules) -> None:
    """Write the correlation into `out`, which overlaps neither argument. No array may be empty."""
    if 1 in weights.shape and weights.size > 1:
        weights, window = _without_idle_axes(input, weights, out, window)
    module = _usual_stencil(input.dtype, weights.dtype, out.dtype, rules.rounding, window.method)
    if module:
        cycles, is_float = direct_cycles(module, out.size, weights.size), input.dtype.kind == "f"
        has_small_kernel = is_float and weights.size <= _SMALL_KERNEL
        is_small = cycles < _SMALL_JOB_CYCLES or has_small_kernel
        if is_small and rules.rounding and not is_float:
            note_sole_data(input)  # the weights choose the precision
            whole = measure(weights)
            module = exact_stencil(module, integer_bound(input, whole and whole.total, rules.fill), rules)
        is_plain = is_small or (is_float and not _may_be_faster(input, weights, out, window, rules, cycles))
        is_tiny = is_small and (cycles < _TINY_JOB_CYCLES or has_small_kernel)
        declines_products = not is_tiny and window.method == FASTEST
        if module and is_plain and run_dense(module, input, weights, out, window, rules, None, declines_products):
            return
    note_sole_data(input)
    if window.is_flipped:
        weights, window = np.flip(weights), window._replace(is_flipped=False)
    with np.errstate(all="ignore"):
        _correlate_any(input, weights, out, window, rules)


def correlate_each(input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window) -> None:
    """For weights of the input's rank, which may change along the axes that are not filtered. Both broadcast there."""
    looped = [axis for axis in range(out.ndim) if axis not in window.axes and weights.shape[axis] > 1]
    taps = [weights.shape[axis] for axis in window.axes]
    if not looped:
        return correlate(input, weights.reshape(taps), out, window, Rules())
    note(None)
    input = np.broadcast_to(input, [(out if axis in looped else input).shape[axis] for axis in range(out.ndim)])
    calls = math.prod(out.shape[axis] for axis in looped)
    cycles = direct_cycles(stencil(out.real.dtype if is_common(out.real.dtype) else FLOAT64), out.size, math.prod(taps))
    kernels = np.flip(weights, window.axes) if window.is_flipped else weights
    kernels = kernels.astype(out.dtype, copy=False) if input.dtype.kind == "c" else kernels
    unflipped = window._replace(is_flipped=False)
    if correlate_if_faster(input, kernels, out, unflipped, Rules(), cycles + calls * _CYCLES_PER_LOOPED_CALL):
        return None
    box = [slice(None)] * out.ndim
    for index in np.ndindex(*(out.shape[axis] for axis in looped)):
        for axis, place in zip(looped, index, strict=True):
            box[axis] = slice(place, place + 1)
        correlate(input[tuple(box)], weights[tuple(box)].reshape(taps), out[tuple(box)], window, Rules())
    return None


def _without_idle_axes(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window
) -> tuple[np.ndarray, Window]:
    """One tap that shifts nothing leaves its axis to be a batch or channels, which is far quicker for a short one."""
    axes, befores, index = [], [], []
    for axis, before, taps in zip(window.axes, window.before, weights.shape, strict=True):
        is_idle = taps == 1 and not before and input.shape[axis] == out.shape[axis]
        index.append(0 if is_idle else slice(None))
        if not is_idle:
            axes.append(axis)
            befores.append(before)
    return weights[tuple(index)], window._replace(axes=tuple(axes), before=tuple(befores))


@per_instruction_set
def _usual_stencil(source: np.dtype, weights: np.dtype, target: np.dtype, rounding: int, method: int) -> Any:
    if is_common(source) and is_common(weights) and is_common(target):
        return stencil(working_dtype(source, target, rounding, method))
    return None


def exact_stencil(usual: Any, bound: float | None, rules: Rules) -> Any:
    """The narrowest stencil whose sums of whole numbers are exact. None if an integer output needs more digits."""
    if bound is None or rules.writing != REPLACE:
        return usual
    if bound < EXACT_IN_FLOAT32:
        return stencil(FLOAT32)
    return usual if not rules.rounding else stencil(FLOAT64) if bound < EXACT_IN_FLOAT64 else None


def _with_all_axes(weights: np.ndarray, window: Window, rank: int) -> np.ndarray:
    return weights[tuple(slice(None) if axis in window.axes else None for axis in range(rank))]


def _may_be_faster(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules, cycles: float
) -> bool:
    """Whether the FFT would be, on some values."""
    if not may_transform(out, window, rules, cycles):
        return False
    job = Transformed(input, _with_all_axes(weights, window, out.ndim), out, window, rules.fill)
    return job.cycles(working_dtype(input.dtype, out.dtype, rules.rounding, window.method)) < cycles


def _correlate_any(input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules) -> None:
    """Reduce the rare cases to the usual one, mostly on padded blocks of the input."""
    valid, fill = window._replace(before=(0,) * weights.ndim, skips_border=False), rules.fill
    characters = input.dtype.char + weights.dtype.char + out.dtype.char
    working = working_dtype(input.dtype, out.dtype, rules.rounding, window.method)
    is_plain = any(character in "OgG" for character in characters)
    has_bad_weights = window.skips_border and weights.dtype.kind in "fc" and not np.isfinite(weights).all()
    if has_bad_weights and "e" in characters and not is_plain:
        # Only on whole arrays can the FFT keep such weights local, and it reads and writes no float16.
        sums = np.empty(out.shape, np.promote_types(out.dtype, FLOAT32))
        correlate(_without_float16(input), _without_float16(weights), sums, window, Rules())
        return store(sums, out, rules)
    if not is_plain and "c" in input.dtype.kind + weights.dtype.kind:
        return _correlate_complex(input, weights, out, window, rules)
    is_compiled = not is_plain and weights.ndim <= 3 and is_common(input.dtype) and is_writable(out)
    if is_compiled and _correlate_real(input, weights, out, window, rules, working):
        return None

    whole = measure(weights)
    bound = integer_bound(input, whole and whole.total, fill)
    compute: Compute
    if has_bad_weights:
        return _correlate_bad_weights(input, weights, out, window, rules)
    if bound is not None and bound >= EXACT_IN_FLOAT64 and (rules.rounding or out.dtype.kind == "O"):
        working, fill = np.dtype(np.int64 if bound < 2**62 else object), int(fill)
        compute = functools.partial(_plain_sums, np.vectorize(int, [working])(weights), valid)
    elif is_plain or (weights.ndim > 3 and window.method == SCIPY):
        working = np.result_type(input, weights, FLOAT64, *[out] * (out.dtype.kind == "c"))
        compute = functools.partial(_plain_sums, weights.astype(working), valid)
    elif weights.ndim > 3:
        compute = functools.partial(_sum_of_slices, weights, valid)
    else:
        compute = functools.partial(_compiled_sums, weights, valid, bound)
    return _correlate_blocks(input, weights.shape, out, window, rules._replace(fill=fill), working, compute)


def _without_float16(array: np.ndarray) -> np.ndarray:
    return array.astype(FLOAT32) if array.dtype.char == "e" else array


def _correlate_complex(input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules) -> None:
    """By real parts, in the order of `scipy.ndimage`."""
    real, imaginary = rules._replace(fill=rules.fill.real), rules._replace(fill=rules.fill.imag)
    note_views(out.imag, input.imag if input.dtype.kind == "c" else input)
    if weights.dtype.kind != "c":
        correlate(input.real, weights, out.real, window, real)
        return correlate(input.imag, weights, out.imag, window, imaginary)
    cycles = (2 + 2 * (input.dtype.kind == "c")) * direct_cycles(stencil(out.real.dtype), out.size, weights.size)
    if correlate_if_faster(input, _with_all_axes(weights, window, out.ndim), out, window, rules, cycles):
        return None
    if window.skips_border and not np.isfinite(weights).all():
        return _correlate_bad_weights(input, weights, out, window, rules)
    correlate(input.real, weights.real, out.real, window, real)
    correlate(input.real, weights.imag, out.imag, window, real)
    if input.dtype.kind == "c":
        correlate(input.imag, -weights.imag, out.real, window, imaginary._replace(writing=ADD))
        correlate(input.imag, weights.real, out.imag, window, imaginary._replace(writing=ADD))
    return None


def _correlate_real(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules, working: np.dtype
) -> bool:
    """Take the cheapest way that the method allows. Returns False if compiled code has none."""
    if not is_common(weights.dtype) or not weights.dtype.isnative or not weights.flags.aligned:
        weights = weights.astype(weights.dtype.name if is_common(weights.dtype) else np.float64)
    found = Factors(weights, 1.0, None, (), None)
    if (input.dtype.kind != "f" and weights.size < 1 << 18) or (window.method == FASTEST and may_have_lines(weights)):
        found = factors(weights, working, window.method != FASTEST, input.dtype.kind != "f")
    whole = found.whole or (measure(weights) if input.dtype.kind != "f" else None)
    bound = integer_bound(input, whole and whole.total, rules.fill)
    rules, module = rules._replace(divisor=rules.divisor * found.divisor), stencil(working)
    if found.divisor == 1:
        module = exact_stencil(module, bound, rules)
    else:
        weights = found.weights
    division = found.division if bound and input.itemsize == 1 and input.dtype.kind != "i" else None
    if division and out.dtype == np.uint8 and rules == Rules(0.0, SATURATE, divisor=found.divisor):
        module = stencil(_UINT16)

    is_exact = bound is not None and bound < (EXACT_IN_FLOAT64 if module is stencil(FLOAT64) else EXACT_IN_FLOAT32)
    passes = _as_passes(found.lines, window, rules) if module and (is_exact or window.method == FASTEST) else ()

    def is_transformed(taps: float) -> bool:
        cycles = direct_cycles(module or stencil(FLOAT64), out.size, taps)
        return correlate_if_faster(input, _with_all_axes(weights, window, out.ndim), out, window, rules, cycles)

    if passes and (
        is_transformed(sum(map(_effective_taps, found.lines)))
        or run_passes(module, input, passes, out, rules, DIRECT, False, division)
    ):
        return True
    # The stencil declines passes on some layouts, and then the FFT has dense sums to beat.
    if is_transformed(weights.size):
        return True
    return bool(module) and any(
        run_dense(each, input, found.weights, out, window, rules, division) for each in (module, stencil(FLOAT64))
    )


def _effective_taps(line: np.ndarray) -> float:
    return min(len(line), 4 * math.log2(len(line) + 1)) if line[0] == line[len(line) // 2] == line[-1] else len(line)


def _as_passes(lines: tuple[np.ndarray, ...], window: Window, rules: Rules) -> tuple[AxisFilter, ...]:
    if not lines or (rules.reading != PLAIN and window.border == CONSTANT):
        return ()
    gains = (1.0, float(lines[0].sum()) if rules.fill else 1.0)
    return tuple(
        AxisFilter(axis, line, before, window.border, 1.0, gain, window.skips_zeros)
        for axis, line, before, gain in zip(window.axes, lines, window.before, gains, strict=False)
    )


def _correlate_bad_weights(
    input: np.ndarray, weights: np.ndarray, out: np.ndarray, window: Window, rules: Rules
) -> None:
    """Add each NaN or infinite weight only to the outputs where it meets an element of the input."""
    note(None)
    is_finite = np.isfinite(weights)
    correlate(input, np.where(is_finite, weights, 0), out, window, rules)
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
    rules: Rules,
    dtype: np.dtype,
    compute: Compute,
) -> None:
    """Store ``compute(region, shape)`` for each block of the output, where `region` is its padded input."""
    overlaps, befores = [0] * input.ndim, [0] * input.ndim
    for axis, taps, before in zip(window.axes, kernel, window.before, strict=True):
        overlaps[axis], befores[axis] = taps - 1, before
    # A float would turn fractions and long integers into floats.
    fill = 0 if dtype.kind == "O" and rules.fill == 0 else rules.fill
    for box in blocks(out.shape, overlaps):
        target = out[box]
        region = np.empty([size + overlap for size, overlap in zip(target.shape, overlaps, strict=True)], dtype)
        starts = [part.start - before for part, before in zip(box, befores, strict=True)]
        read_padded(input, starts, region, BORDERS[window.border], fill)
        store(compute(region, target.shape), target, rules)


def _plain_sums(weights: np.ndarray, window: Window, region: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    sums = np.zeros(shape, region.dtype)
    box = [slice(None)] * region.ndim
    for tap, weight in np.ndenumerate(weights):
        if weight != 0 or not window.skips_zeros:
            for axis, offset in zip(window.axes, tap, strict=True):
                box[axis] = slice(offset, offset + shape[axis])
            sums += region[tuple(box)] * weight
    return sums


def _compiled_sums(
    weights: np.ndarray, window: Window, bound: float | None, region: np.ndarray, shape: tuple[int, ...]
) -> np.ndarray:
    sums = np.empty(shape, region.dtype)
    correlate(region, weights, sums, window._replace(method=min(window.method, DIRECT)) if bound else window, Rules())
    return sums


def _sum_of_slices(weights: np.ndarray, window: Window, region: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Sum a kernel of four or more axes as kernels without its shortest."""
    sums, term = np.zeros((2, *shape), region.dtype)
    shortest = int(np.argmin(weights.shape))
    axis = window.axes[shortest]
    rest = window._replace(axes=window.axes[:shortest] + window.axes[shortest + 1 :], before=window.before[1:])
    for offset, part in enumerate(np.moveaxis(weights, shortest, 0)):
        correlate(region[(*[slice(None)] * axis, slice(offset, offset + shape[axis]))], part, term, rest, Rules())
        sums += term
    return sums
