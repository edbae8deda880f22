"""How a kernel lies on an array, in the terms that the compiled stencil takes."""

import math
from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np

BORDERS = ("constant", "edge", "wrap", "reflect", "symmetric")  # np.pad's names
CONSTANT, EDGE, WRAP, REFLECT, SYMMETRIC = range(5)
KEEP, TRUNCATE, SATURATE = range(3)  # what becomes of a sum; saturation also rounds to the nearest integer
DONE, OVERFLOWED, DECLINED = range(3)

BLOCK_CELLS = 1 << 18


class Window(NamedTuple):
    """Where a kernel lies: output cell ``i`` sums the input from ``i - before`` on, along ascending axes."""

    axes: tuple[int, ...]
    before: tuple[int, ...]
    border: int = CONSTANT
    is_flipped: bool = False
    skips_zeros: bool = False  # a zero weight leaves out its cell, even a NaN
    skips_border: bool = False  # a border cell leaves out its weight, even a NaN
    allows_fft: bool = True


class Pass(NamedTuple):
    """One axis of a separable filter. Its constant border holds the fill value times `fill_gain`."""

    axis: int
    weights: np.ndarray
    before: int
    border: int
    divisor: float = 1.0
    fill_gain: float = 1.0
    skips_zeros: bool = False
    float32_weights: np.ndarray | None = None  # for sums in float32, where plain rounding is not the best


def blocks(shape: Sequence[int], overlaps: Sequence[int]) -> Iterator[tuple[slice, ...]]:
    """Cut an array into boxes of bounded size, yet far longer than the cells by which their inputs overlap."""
    sides = list(shape)
    shortest = [max(4 * overlap, 1) for overlap in overlaps]
    shortest[-1] = max(shortest[-1], 64)
    while math.prod(side + overlap for side, overlap in zip(sides, overlaps, strict=True)) > BLOCK_CELLS:
        slack, axis = max((side / shortest[axis], axis) for axis, side in enumerate(sides))
        if slack <= 1:
            break
        sides[axis] = (sides[axis] + 1) // 2
    cuts = (
        [slice(start, min(start + side, size)) for start in range(0, size, side)]
        for size, side in zip(shape, sides, strict=True)
    )
    return product(*cuts)
