"""An FIR filter between upsampling and downsampling, as strided convolutions on the signal itself.

Outputs that lie `up` apart form a *phase*: they use the same taps, on windows that lie `down` apart. Neighbouring
phases read almost the same elements, so a *bank* of them runs as the output channels of one convolution.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastconv._conv.functions import conv2d
from fastconv._core.arrays import empty
from fastconv._core.geometry import divide_up
from fastconv._core.shared import DIRECT
from fastconv.filters import _engine
from fastconv.filters._extension import Extension
from fastconv.filters._window import Rules, Window

_FEWEST_TRANSFORMED_TAPS = 256  # from which the FFT may beat the stencil
_MOST_EXTENDED_WHOLE = 1 << 15  # elements, whose copy costs less than separate calls for the ends
_VECTOR_BYTES = 64  # on every CPU, so that the banks do not depend on it
_CYCLES_PER_BANK = 200_000
_CYCLES_PER_WEIGHT = 4
ZEROS = Extension()


class Fir(NamedTuple):
    """Output ``i`` is the sum over ``k`` of ``taps[i * down + shift - k * up] * signal[k]``."""

    taps: np.ndarray
    up: int = 1
    down: int = 1
    shift: int = 0

    def reach(self, start: int, stop: int) -> tuple[int, int]:
        """The range of elements that a range of outputs reads."""
        first = (start * self.down + self.shift - len(self.taps)) // self.up + 1
        return first, ((stop - 1) * self.down + self.shift) // self.up + 1

    def moved(self, outputs: int, elements: int) -> "Fir":
        """The same filter, without so many of the first outputs and elements."""
        return Fir(self.taps, self.up, self.down, self.shift + outputs * self.down - elements * self.up)


def as_signals(array: np.ndarray, axis: int) -> np.ndarray:
    """With the shape ``(outer, length, inner)``. For an array in C order this is a view."""
    return array.reshape(math.prod(array.shape[:axis]), array.shape[axis], math.prod(array.shape[axis + 1 :]))


def filtered(
    fir: Fir, input: np.ndarray, axis: int, count: int, dtype: np.dtype, extension: Extension = ZEROS
) -> np.ndarray:
    """The first `count` outputs along `axis`, which is not negative. `dtype` holds the input and the taps."""
    out = empty((*input.shape[:axis], count, *input.shape[axis + 1 :]), dtype)
    if not out.size:
        return out
    signals, target = as_signals(input, axis), as_signals(out, axis)
    if extension == ZEROS:
        _write(fir, signals, target)
        return out
    # The outputs between these two read nothing beyond the ends.
    left = max((len(fir.taps) - fir.up - fir.shift - 1) // fir.down + 1, 0)
    right = min(divide_up(signals.shape[1] * fir.up - fir.shift, fir.down), count)
    cuts = (0, left, right, count) if left < right and input.size > _MOST_EXTENDED_WHOLE else (0, count)
    for start, stop in itertools.pairwise(cuts):
        if start < stop:
            first, last = fir.reach(start, stop)
            _write(fir.moved(start, first), extension.read(signals, first, last, dtype), target[:, start:stop])
    return out


def _write(fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    """Filter signals that have zeros beyond their ends."""
    if out.dtype.kind == "c":
        _write_complex(fir, signals.astype(out.dtype, copy=False) if signals.dtype.kind == "c" else signals, out)
    elif fir.up == fir.down == 1 and len(fir.taps) < _FEWEST_TRANSFORMED_TAPS:
        window = Window((1,), (len(fir.taps) - 1 - fir.shift,), is_flipped=True, skips_border=True, method=DIRECT)
        _engine.correlate(signals, fir.taps.astype(out.dtype, copy=False), out, window, Rules())
    else:
        _write_banks(fir, signals, out)


def _write_complex(fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    real = fir._replace(taps=fir.taps.real)
    if signals.dtype.kind == "c":
        _write(real, signals.real, out.real)
        _write(real, signals.imag, out.imag)
    else:
        _write(real, signals, out.real)
        out.imag = 0
    if fir.taps.dtype.kind == "c":
        imaginary, term = fir._replace(taps=fir.taps.imag), empty(out.shape, out.real.dtype)
        with np.errstate(all="ignore"):
            _write(imaginary, signals.real, term)
            out.imag += term
            if signals.dtype.kind == "c":
                _write(imaginary, signals.imag, term)
                out.real -= term


@functools.lru_cache(maxsize=256)
def _bank_size(phases: int, taps: int, up: int, down: int, windows: int, itemsize: int) -> int:
    """Larger banks share more loads and need fewer calls, but their common window is wider than each phase's own."""

    def cycles(size: int) -> float:
        width = (taps + (size - 1) * down) / up + 1
        per_element = windows * (1 + divide_up(size * itemsize, _VECTOR_BYTES) / 2) + size * _CYCLES_PER_WEIGHT
        return divide_up(phases, size) * (_CYCLES_PER_BANK + width * per_element)

    return min((min(1 << power, phases) for power in range(phases.bit_length() + 1)), key=cycles)


def _write_banks(fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    outer, count, inner = out.shape
    up, phases = fir.up, min(fir.up, count)
    size = _bank_size(phases, len(fir.taps), up, fir.down, outer * divide_up(count, up) * inner, out.itemsize)
    margin = (size - 1) * fir.down
    padded = np.zeros(len(fir.taps) + 2 * margin, out.dtype)
    padded[margin : margin + len(fir.taps)] = fir.taps
    if phases > size:
        signals = signals.astype(out.dtype, copy=False)  # or each bank would convert them
    # The phases before ``count % up`` have one output more than the others.
    for start, stop in itertools.pairwise(sorted({*range(0, phases, size), count % up, phases})):
        periods, (outer_step, step, inner_step) = divide_up(count - start, up), out.strides
        shape, strides = (outer, stop - start, periods, inner), (outer_step, step, up * step, inner_step)
        target = as_strided(out[:, start:], shape, strides)
        _write_bank(fir.moved(start, 0), padded, signals, target)
        # Zeros fill up each phase's taps to the bank's window. A NaN or an infinity in there spoils all its phases.
        if stop - start > 1 and not (is_finite := np.isfinite(target[:, 0])).all():
            spoilt = np.flatnonzero(~is_finite.all(axis=(0, 2)))
            first, last = int(spoilt[0]), int(spoilt[-1]) + 1
            for phase in range(stop - start):
                alone = target[:, phase : phase + 1, first:last]
                _write_bank(fir.moved(start + phase + first * up, 0), padded, signals, alone)


def _write_bank(fir: Fir, padded: np.ndarray, signals: np.ndarray, out: np.ndarray) -> None:
    """Write the first phases into ``(outer, phases, periods, inner)``. `padded` has the taps between enough zeros."""
    (_, phases, periods, inner), length = out.shape, signals.shape[1]
    first, last = fir.reach(0, phases)
    stop = last + (periods - 1) * fir.down
    if first >= last or first >= length or stop <= 0:
        out[...] = 0
        return
    corner = (len(padded) - len(fir.taps)) // 2 + fir.shift - first * fir.up
    steps = (fir.down * out.itemsize, 0, -fir.up * out.itemsize, 0)
    weights = np.ndarray((phases, 1, last - first, 1), out.dtype, padded, corner * out.itemsize, steps)
    input = signals[:, None, max(first, 0) : stop]
    stride, padding = [fir.down, 1], [(max(-first, 0), max(stop - length, 0)), (0, 0)]
    if inner == 1:  # the kernels' vectors lie along the last axis
        input, weights, out = (array.swapaxes(2, 3) for array in (input, weights, out))
        stride, padding = stride[::-1], padding[::-1]
    data_format = "channels_first"
    if phases > inner:
        input, out, data_format = input.transpose(0, 2, 3, 1), out.transpose(0, 2, 3, 1), "channels_last"
    algorithm = "auto" if fir.up == fir.down == 1 else "direct"
    conv2d(input, weights, None, tuple(stride), tuple(padding), data_format=data_format, algorithm=algorithm, out=out)
