"""What lies beyond the ends of a signal, in the modes of `scipy.signal.upfirdn`."""

from typing import Any, NamedTuple

import numpy as np

from fastconv._core.arrays import FLOAT64, empty
from fastconv._core.borders import CONSTANT, EDGE, REFLECT, SYMMETRIC, WRAP
from fastconv._core.replay import note, note_views, temporary
from fastconv._core.shared import ADD, DIRECT, REPLACE
from fastconv.filters import _engine
from fastconv.filters._window import Rules, Window

# Each mode starts from copies of the elements that a border picks.
MODES = {
    "constant": CONSTANT,
    "edge": EDGE,
    "wrap": WRAP,
    "symmetric": SYMMETRIC,
    "reflect": REFLECT,
    "antisymmetric": SYMMETRIC,
    "antireflect": REFLECT,
    "smooth": EDGE,
    "line": EDGE,
}


class Extension(NamedTuple):
    """Continues signals of shape ``(outer, length, inner)`` endlessly along their middle axis."""

    mode: str = "constant"
    fill: Any = 0

    def read(self, signals: np.ndarray, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        """The elements from `start` to `stop`, as a view if all lie inside."""
        is_inside = start >= 0 and stop <= signals.shape[1]
        return signals[:, start:stop] if is_inside else self.copy(signals, start, stop, dtype)

    def copy(self, signals: np.ndarray, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        """The elements from `start` to `stop`, in a new array of this `dtype`."""
        length = signals.shape[1]
        out = temporary(empty((len(signals), stop - start, signals.shape[2]), dtype))
        self._write(signals, start, out, MODES[self.mode])
        if self.mode == "antisymmetric" or (length > 1 and self.mode in ("antireflect", "smooth", "line")):
            for first, last in ((start, min(stop, 0)), (max(start, length), stop)):
                if first < last:
                    self._adjust(signals, first, out[:, first - start : last - start])
        return out

    def _write(
        self, signals: np.ndarray, start: int, out: np.ndarray, border: int, gain: float = 1, writing: int = REPLACE
    ) -> None:
        """By a filter of one tap, which can be replayed."""
        window, parts = Window((1,), (-start,), border, method=DIRECT), [(signals.real, out.real, self.fill.real)]
        if out.dtype.kind == "c":
            imaginary = signals.imag if signals.dtype.kind == "c" else np.broadcast_to(0.0, signals.shape)
            parts.append((imaginary, out.imag, self.fill.imag))
        for source, target, fill in parts:
            note_views(source, target)
            _engine.correlate(source, np.array([gain], FLOAT64), target, window, Rules(fill, writing=writing))

    def _adjust(self, signals: np.ndarray, start: int, out: np.ndarray) -> None:
        """Flip or tilt the copies in a range that lies wholly before or after the signals."""
        length, stop = signals.shape[1], start + out.shape[1]
        if self.mode == "antireflect" and -length < start and stop < 2 * length:
            self._write(signals, start, out, EDGE, 2)
            self._write(signals, start, out, REFLECT, -1, ADD)
        else:
            note(None)
            out[...] = self._adjusted(signals, np.arange(start, stop)[:, None], out)

    def _adjusted(self, signals: np.ndarray, places: np.ndarray, values: np.ndarray) -> np.ndarray:
        length, start, dtype = signals.shape[1], places[0, 0], values.dtype
        if self.mode == "antisymmetric":
            return np.where(places // length % 2, -values, values)
        near, neighbour, far = (
            signals[:, index, None].astype(dtype) for index in ((0, 1, -1) if start < 0 else (-1, -2, 0))
        )
        distances = -places if start < 0 else places - (length - 1)
        with np.errstate(all="ignore"):
            if self.mode == "smooth":
                return near + distances * (near - neighbour)
            if self.mode == "line":
                return near + distances * ((near - far) / (length - 1))
            # Each copy is the one before, turned about its end. The first must not see a NaN at the far end.
            turns = (distances - 1) // (length - 1)
            rise = np.where(turns, (turns + turns % 2) * (near - far), 0)
            return np.where(turns % 2, values, near + (near - values)) + rise
