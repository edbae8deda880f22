"""Reading past an array's edges in NumPy, with `np.pad`'s names for what lies there."""

# NumPy's stubs cannot type a subscript that unpacks a sequence.
# mypy: disable-error-code="index, arg-type"

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

BORDERS = ("constant", "reflect", "symmetric", "edge", "wrap")  # in the order of `Border` in _native/base/tensor.pxd
CONSTANT, REFLECT, SYMMETRIC, EDGE, WRAP = range(len(BORDERS))
PAD_MODES = dict(zip(("zeros", "reflect", "symmetric", "replicate", "circular"), BORDERS, strict=True))


class Padding(NamedTuple):
    """Cells before each axis (negative crops), `np.pad`'s name for what they hold, and the constant."""

    before: Sequence[int]
    mode: str = "constant"
    fill: float = 0.0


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
    for axis in reversed(range(rank)):
        part = inside[axis]
        for margin in (slice(0, part.start), slice(part.stop, counts[axis])):
            if margin.start == margin.stop:
                continue
            slab = [*inside[:axis], margin, *(slice(0, count) for count in counts[axis + 1 :])]
            if mode == "constant":
                target[..., *slab] = fill
                continue
            cells = (
                border_indices(np.arange(margin.start, margin.stop) + starts[axis], sizes[axis], mode) - starts[axis]
            )
            if part.start <= cells.min() and cells.max() < part.stop:
                # They are in the target already, with the later axes padded, and one index array is quicker than many.
                target[..., *slab] = target[..., *slab[:axis], cells, *slab[axis + 1 :]]
            else:
                indices = [
                    border_indices(np.arange(side.start + start, side.stop + start), size, mode)
                    for side, start, size in zip(slab, starts, sizes, strict=True)
                ]
                target[..., *slab] = source[..., *np.ix_(*indices)]
