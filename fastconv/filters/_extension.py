"""What lies beyond the ends of a signal, in the modes of `scipy.signal.upfirdn`."""

from typing import Any, NamedTuple

import numpy as np

from fastconv._core.borders import EDGE, REFLECT, SYMMETRIC, WRAP
from fastconv._core.shared import border_indices

# Each mode starts from copies of the elements that a border picks.
MODES = {
    "constant": EDGE,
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
        length = signals.shape[1]
        if start >= 0 and stop <= length:
            return signals[:, start:stop]
        parts = [
            self._beyond(signals, start, min(stop, 0), dtype),
            signals[:, max(start, 0) : max(stop, 0)],
            self._beyond(signals, max(start, length), stop, dtype),
        ]
        return np.concatenate(parts, axis=1, dtype=dtype)

    def _beyond(self, signals: np.ndarray, start: int, stop: int, dtype: np.dtype) -> np.ndarray:
        """A range that lies wholly before or after the signals."""
        outer, length, inner = signals.shape
        if self.mode == "constant" or stop <= start:
            return np.full((outer, max(stop - start, 0), inner), self.fill, dtype)
        values = signals[:, border_indices(start, stop, length, MODES[self.mode])].astype(dtype, copy=False)
        places = np.arange(start, stop)[:, None]
        if self.mode == "antisymmetric":
            return np.where(places // length % 2, -values, values)
        if length == 1 or self.mode not in ("antireflect", "smooth", "line"):
            return values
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
