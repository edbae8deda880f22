"""Reading past an array's edges in NumPy, with `np.pad`'s names for what lies there."""

# NumPy's stubs cannot type a subscript that unpacks a sequence.
# mypy: disable-error-code="index, arg-type"

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fastconv._core.shared import CONSTANT, EDGE, REFLECT, SYMMETRIC, WRAP, border_indices

# Each border by its name in `np.pad`, and as a convolution's `padding_mode`.
_NAMES = {CONSTANT: "constant", REFLECT: "reflect", SYMMETRIC: "symmetric", EDGE: "edge", WRAP: "wrap"}
BORDERS = tuple(_NAMES[border] for border in range(len(_NAMES)))
PADDING_MODES = {"zeros": CONSTANT, "reflect": REFLECT, "symmetric": SYMMETRIC, "replicate": EDGE, "circular": WRAP}
PADDING_MODE_OF = {_NAMES[border]: mode for mode, border in PADDING_MODES.items()}


class Margins(NamedTuple):
    """Elements before each axis (negative crops), `np.pad`'s name for what they hold, and the constant."""

    before: Sequence[int]
    mode: str = "constant"
    fill: float = 0.0


def read_padded(source: np.ndarray, starts: Sequence[int], target: np.ndarray, mode: str, fill: object) -> None:
    """Fill `target` with the part of the endlessly padded `source` that begins at `starts` on the last axes."""
    rank, border = len(starts), BORDERS.index(mode)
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
            start = starts[axis]
            sources = border_indices(margin.start + start, margin.stop + start, sizes[axis], border) - start
            if part.start <= sources.min() and sources.max() < part.stop:
                # They are in the target already, with the later axes padded, and one index array is quicker than many.
                target[..., *slab] = target[..., *slab[:axis], sources, *slab[axis + 1 :]]
            else:
                indices = [
                    border_indices(side.start + start, side.stop + start, size, border)
                    for side, start, size in zip(slab, starts, sizes, strict=True)
                ]
                target[..., *slab] = source[..., *np.ix_(*indices)]
