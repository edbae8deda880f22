"""How a kernel lies on an array, in the terms that the compiled stencil takes."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from fastconv._core.borders import CONSTANT
from fastconv._core.shared import (
    FASTEST,
    KEEP,
    PLAIN,
    REPLACE,
)

BLOCK_ELEMENTS = 1 << 18


class Window(NamedTuple):
    """Where a kernel lies: output ``i`` sums the input from ``i - before`` on, along ascending axes."""

    axes: tuple[int, ...]
    before: tuple[int, ...]
    border: int = CONSTANT
    is_flipped: bool = False
    skips_zeros: bool = False  # a zero weight leaves out its element, even a NaN
    skips_border: bool = False  # an element of the border leaves out its weight, even a NaN
    method: int = FASTEST
    is_laplacian: bool = False  # round the second difference along each axis, in any order


class AxisFilter(NamedTuple):
    """One axis of a separable filter. Its constant border holds the fill value times `fill_gain`."""

    axis: int
    weights: np.ndarray
    before: int
    border: int
    divisor: float = 1.0
    fill_gain: float = 1.0
    skips_zeros: bool = False


class Rules(NamedTuple):
    """How a filter reads its input and writes its output."""

    fill: Any = 0.0
    rounding: int = KEEP
    reading: int = PLAIN
    writing: int = REPLACE
    divisor: float = 1.0


def blocks(shape: Sequence[int], overlaps: Sequence[int], times: int = 1) -> Iterator[tuple[slice, ...]]:
    """Cut an array into boxes of bounded size, yet far longer than the elements by which their inputs overlap."""
    sides = list(shape)
    shortest = [max(4 * overlap, 1) for overlap in overlaps]
    shortest[-1] = max(shortest[-1], 64)
    while math.prod(side + overlap for side, overlap in zip(sides, overlaps, strict=True)) > times * BLOCK_ELEMENTS:
        slack, axis = max((side / shortest[axis], axis) for axis, side in enumerate(sides))
        if slack <= 1:
            break
        sides[axis] = (sides[axis] + 1) // 2
    cuts = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    )
    return product(*cuts)
