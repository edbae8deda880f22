"""An FIR filter between upsampling and downsampling, as strided convolutions on the signal itself.

Outputs that lie `up` apart form a *phase*: they use the same taps, on windows that lie `down` apart. Neighbouring
phases read almost the same elements, so a *bank* of them runs as the output channels of one convolution. Zeros fill up
each phase's taps to the bank's window. A *period* holds one output of each phase.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from fastconv._conv.forward import convolve
from fastconv._conv.spec import ConvSpec
from fastconv._core.arrays import empty
from fastconv._core.geometry import divide_up
from fastconv._core.replay import note, note_views, temporary
from fastconv._core.shared import ADD, DIRECT
from fastconv.filters import _engine
from fastconv.filters._extension import Extension
from fastconv.filters._numbers import stencil
from fastconv.filters._window import Rules, Window

_FEWEST_TRANSFORMED_TAPS = 256  # from which the FFT may beat the stencil
_MOST_EXTENDED_WHOLE = 1 << 15  # elements, whose copy costs less than separate calls for the ends
_WIDE = 16  # so many phases, or elements of the inner axis, fill vectors
_MOST_MIXED_TERMS = 256  # in a window of all interleaved signals; past it, the zeros cost more than scattered stores
_MOST_GROUPS = 16  # evenly spaced windows drift from the banks' own, and must be wider for each one more
_VECTOR_BYTES = 64  # on every CPU, so that the banks do not depend on it
_CYCLES_PER_CALL = 300_000
_CYCLES_PER_WINDOW = 20
_CYCLES_PER_WEIGHT = 20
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
    left = (len(fir.taps) - fir.up - fir.shift - 1) // fir.down + 1
    right = divide_up(signals.shape[1] * fir.up - fir.shift, fir.down)
    for start, stop in _parts(left, right, count, input.size):
        first, last = fir.reach(start, stop)
        _write(fir.moved(start, first), extension.read(signals, first, last, dtype), target[:, start:stop])
    return out


def _parts(left: int, right: int, count: int, size: int) -> Iterator[tuple[int, int]]:
    """Ranges of windows. Those from `left` to `right` lie inside the signals, so they need no extended copy."""
    left, right = max(left, 0), min(right, count)
    is_cut = left < right and size > _MOST_EXTENDED_WHOLE
    return itertools.pairwise(sorted({0, left, right, count}) if is_cut else (0, count))


def _write(fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    """Filter signals that have zeros beyond their ends."""
    if signals.dtype.kind == "c":
        signals = signals.astype(out.dtype, copy=False)
    is_packed = signals.dtype == out.dtype and signals.strides[1] == out.strides[1] == out.itemsize
    if out.dtype.kind == "c" and not (fir.up >= _WIDE and out.shape[2] == 1 and is_packed):
        _by_parts(_write, fir, signals, out)
    elif fir.up == fir.down == 1 and len(fir.taps) < _FEWEST_TRANSFORMED_TAPS:
        window = Window((1,), (len(fir.taps) - 1 - fir.shift,), is_flipped=True, skips_border=True, method=DIRECT)
        note_views(signals, out)
        _engine.correlate(signals, np.ascontiguousarray(fir.taps, out.dtype), out, window, Rules())
    else:
        (outer, count, inner), whole = out.shape, out.shape[1] // fir.up * fir.up
        # The convolution would convert an element for each of many windows, and in a way that cannot be replayed.
        if signals.dtype != out.dtype and (fir.up >= _WIDE or signals.size <= _MOST_EXTENDED_WHOLE):
            signals = ZEROS.copy(signals, 0, signals.shape[1], out.dtype)
        if whole:
            _write_phases(fir, signals, out[:, :whole].reshape(outer, -1, fir.up, inner))
        if whole < count:
            _write_phases(fir.moved(whole, 0), signals, out[:, None, whole:])


def _by_parts(write: Callable[..., None], fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    """Call `write`, which takes only real numbers, once for each product of a real or imaginary part."""
    if out.dtype.kind != "c":
        return write(fir, signals, out)
    real, is_complex = fir._replace(taps=fir.taps.real), signals.dtype.kind == "c"
    write(real, signals.real, out.real)
    if is_complex:
        write(real, signals.imag, out.imag)
    if fir.taps.dtype.kind != "c":
        if not is_complex:
            note(None)
            out.imag = 0
        return None
    imaginary = fir._replace(taps=fir.taps.imag)
    if not is_complex:
        return write(imaginary, signals, out.imag)
    term = temporary(empty(out.shape, out.real.dtype))
    for source, target, sign in ((signals.real, out.imag, 1), (signals.imag, out.real, -1)):
        write(imaginary, source, term)
        note_views(target)
        _engine.correlate(term, np.array(sign, term.dtype), target, Window((), (), method=DIRECT), Rules(writing=ADD))
    return None


@functools.lru_cache(maxsize=256)
def _bank_size(phases: int, taps: int, up: int, down: int, windows: int, itemsize: int) -> int:
    """Larger banks share more loads and need fewer calls, but their common window is wider than each phase's own."""

    def cycles(size: int) -> float:
        width = (taps + (size - 1) * down) / up + 1
        loads = 1 + divide_up(size * itemsize, _VECTOR_BYTES) / 2
        bank = windows * (width * loads + _CYCLES_PER_WINDOW) + width * size * _CYCLES_PER_WEIGHT
        return divide_up(phases, size) * (bank + _CYCLES_PER_CALL / (_MOST_GROUPS if phases >= _WIDE else 1))

    return min((min(1 << power, phases) for power in range(phases.bit_length() + 1)), key=cycles)


def _write_phases(fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    """Write the first phases into ``(outer, periods, phases, inner)``."""
    phases, start = out.shape[2], 0
    if phases == 1:
        _by_parts(_write_bank, fir, signals, out)
        return
    size = _bank_size(phases, len(fir.taps), fir.up, fir.down, out.size // phases, out.itemsize)
    while start < phases:
        size = min(size, phases - start)
        banks = min((phases - start) // size, _MOST_GROUPS) if phases >= _WIDE else 1
        target = out[:, :, start : start + banks * size]
        if phases >= _WIDE:
            _write_banks(fir.moved(start, 0), signals, target, banks)
        else:
            _by_parts(_write_bank, fir.moved(start, 0), signals, target)
        _confine_nan(fir.moved(start, 0), signals, target, size)
        start += banks * size


def _confine_nan(fir: Fir, signals: np.ndarray, out: np.ndarray, size: int) -> None:
    """A NaN or an infinity in a bank's window spoils all its phases, through their zeros. Redo those one by one."""
    firsts = out[:, :, ::size]
    parts = [firsts.real, firsts.imag] if out.dtype.kind == "c" else [firsts]
    checks = [stencil(part.dtype).FiniteCheck(part) for part in parts]
    if not any(check() for check in checks):
        note_views(*parts)
        for check in checks:
            note(check)
        return
    note(None)
    for bank, is_spoilt in enumerate(~np.isfinite(firsts).all(axis=(0, 3)).T):
        periods = np.flatnonzero(is_spoilt).tolist()
        for phase in range(bank * size, (bank + 1) * size) if periods else ():
            alone = out[:, periods[0] : periods[-1] + 1, phase : phase + 1]
            _by_parts(_write_bank, fir.moved(phase + periods[0] * fir.up, 0), signals, alone)


def _weights(fir: Fir, phases: int, starts: int | np.ndarray, width: int, dtype: np.dtype) -> np.ndarray:
    """Each phase's taps, filled up with zeros to a window of `width` elements from its start."""
    index = (np.arange(phases) * fir.down + fir.shift - starts * fir.up)[:, None] - np.arange(width) * fir.up
    return np.where((index >= 0) & (index < len(fir.taps)), fir.taps.take(index, mode="clip"), 0).astype(dtype)


def _write_bank(fir: Fir, signals: np.ndarray, out: np.ndarray) -> None:
    """A few phases, as one strided convolution."""
    (_, periods, phases, inner), length = out.shape, signals.shape[1]
    first, last = fir.reach(0, phases)
    stop = last + (periods - 1) * fir.down
    if first >= min(last, length) or stop <= 0:
        note(None)
        out[...] = 0
        return
    if phases == 1:  # it needs no zeros, and finding their places would take as long as a small job
        weights = fir.taps[None, fir.shift - first * fir.up :: -fir.up][:, : last - first].astype(out.dtype)
    else:
        weights = _weights(fir, phases, first, last - first, out.dtype)
    signals, ends = signals[:, max(first, 0) : stop], (max(-first, 0), max(stop - length, 0))
    if phases > 1 and 1 < inner < _WIDE and inner * (last - first) <= _MOST_MIXED_TERMS:
        # Interleaved signals, such as stereo, are stored in order if they are channels with zeros between them.
        mixed = np.where(np.eye(inner, dtype=bool)[..., None], weights[:, None, None], 0)
        spec = ConvSpec(1, (fir.down,), (ends,), data_format="channels_last", algorithm="direct")
        _convolve(spec, signals, mixed.reshape(phases * inner, inner, -1), out.reshape(len(out), periods, -1))
        return
    arrays = [signals[:, None], weights[:, None, :, None], out.swapaxes(1, 2)]
    stride, padding = (fir.down, 1), (ends, (0, 0))
    if inner < _WIDE:  # the kernels' vectors lie along the last axis
        arrays, stride, padding = [array.swapaxes(2, 3) for array in arrays], stride[::-1], padding[::-1]
    algorithm = "auto" if fir.up == fir.down == 1 else "direct"
    _convolve(ConvSpec(2, stride, padding, algorithm=algorithm), *arrays)


def _write_banks(fir: Fir, signals: np.ndarray, out: np.ndarray, banks: int) -> None:
    """Many phases, as the groups of one convolution, so that all of them pass through the memory together.

    Its input is a view in which each bank's window of each period is a row. For that, the windows lie evenly apart.
    A complex signal without an inner axis counts as a real one of twice the length, with twice the phases.
    """
    outer, periods, phases, inner = out.shape
    size = phases // banks
    step = round(size * fir.down / fir.up)
    reaches = np.array([fir.reach(bank * size, (bank + 1) * size) for bank in range(banks)])
    reaches -= step * np.arange(banks)[:, None]
    first = int(reaches.min())
    width = max(int(reaches.max()) - first, 1)
    last = first + (banks - 1) * step + width
    weights = _weights(fir, phases, first + np.arange(phases) // size * step, width, out.dtype)
    weights = (_as_real_matrix(weights) if out.dtype.kind == "c" else weights)[:, None, None, :, None]
    # The vectors lie along a wide inner axis, and otherwise along the phases.
    order, data_format = ((0, 1, 2, 3, 4), "channels_first") if inner >= _WIDE else ((0, 4, 2, 3, 1), "channels_last")
    weights = weights if inner >= _WIDE else weights.swapaxes(3, 4)
    left, right = divide_up(-first, fir.down), (signals.shape[1] - last) // fir.down + 1
    for start, stop in _parts(left, right, periods, signals.size):
        part = ZEROS.read(signals, first + start * fir.down, last + (stop - 1) * fir.down, out.dtype)
        outer_step, element, inner_step = part.strides
        strides = outer_step, step * element, fir.down * element, element, inner_step
        rows, target = as_strided(part, (outer, banks, stop - start, width, inner), strides), out[:, start:stop]
        if out.dtype.kind == "c":
            rows, target = (array[..., 0].view(weights.dtype)[..., None] for array in (rows, target))
        spec = ConvSpec(3, groups=banks, data_format=data_format, algorithm="direct")
        _convolve(spec, rows.transpose(order), weights, target[:, :, :, None].swapaxes(1, 2).transpose(order))


def _as_real_matrix(matrix: np.ndarray) -> np.ndarray:
    """The same linear map, on numbers whose real and imaginary parts alternate."""
    pairs = np.stack([matrix.conj(), matrix.conj()], 1)
    pairs[:, 1].real, pairs[:, 1].imag = matrix.imag, matrix.real
    return pairs.view(matrix.real.dtype).reshape(2 * len(matrix), -1)


def _convolve(spec: ConvSpec, input: np.ndarray, weights: np.ndarray, out: np.ndarray) -> None:
    note_views(input, out)
    convolve(spec, input, weights, None, out)
