"""Sums, norms and softmax of floats, along any axes of an array in any memory order."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fastconv._core import runtime
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.geometry import Shape
from fastconv._ops import reduction_kernels
from fastconv._ops.operations import Operation

if TYPE_CHECKING:
    from fastconv._ops._reduction_kernels import BoundReduction

_LONGEST_ROW = 16384  # that stays in the cache between its passes
_LONGEST_RUN = 128
_SMALLEST_MATRIX = 256
_MANY_NUMBERS = 1024


def reduction_cycles(operation: Operation, array: np.ndarray) -> float:
    return array.nbytes * (0.5 if operation >= Operation.NORMALIZE else 0.1)


def bind_reduction(
    operation: Operation,
    out: np.ndarray,
    input: np.ndarray,
    axes: Shape,
    order: Sequence[int],
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    slopes: np.ndarray | None = None,
    addend: np.ndarray | None = None,
    *,
    epsilon: float = 0,
    centers: bool = True,
    activation: Activation = IDENTITY,
) -> "BoundReduction":
    """Work on an input that is not empty. `out` keeps all its axes, and may be the input itself.

    `order` lists the axes as they lie in memory, from the outermost. With the shape it fixes the order of each sum.
    A norm that does not `center` takes the mean for zero. `slopes` are those of a PReLU.
    """
    module = reduction_kernels(input.dtype)
    if weight is not None or bias is not None:
        weight = np.ones((), input.dtype) if weight is None else weight
        bias = np.full((), -0.0, input.dtype) if bias is None else bias
    # The exponentials of many short rows are quicker side by side, with a row in each lane.
    shortest_row = module.lanes * (2 if operation == Operation.SOFTMAX and input.size >= _MANY_NUMBERS else 1)
    grouped, run = _matrices(input.shape, input.strides, axes, tuple(order), shortest_row)
    threads = runtime.threads_for(reduction_cycles(operation, input))
    extras = (weight, bias, slopes, addend)
    return module.BoundReduction(operation, out, input, extras, grouped, run, epsilon, centers, activation, threads)


@functools.lru_cache(maxsize=1024)
def _matrices(shape: Shape, strides: Shape, axes: Shape, order: Shape, shortest_row: int) -> tuple[tuple, int | None]:
    """The `axes` and the `run` of `BoundReduction`."""

    def length(group: Sequence[int]) -> int:
        return math.prod([shape[axis] for axis in group])

    present = [axis for axis in order if shape[axis] > 1]
    reduced, kept = [axis for axis in present if axis in axes], [axis for axis in present if axis not in axes]
    run = list(itertools.takewhile(axes.__contains__, reversed(present)))[::-1]
    inner = list(itertools.takewhile(kept.__contains__, reversed(present[: len(present) - len(run)])))[::-1]
    terms, is_along = length(reduced), bool(run) and (run == reduced or length(run) > _LONGEST_RUN)
    if is_along and terms > _LONGEST_ROW:
        return (kept, reduced, []), 0
    if not is_along and length(inner) * terms >= _SMALLEST_MATRIX:
        return (kept[: len(kept) - len(inner)], reduced[: len(reduced) - len(run)], inner + run), len(run)
    # No sum depends on how the kept axes are grouped, so the gaps in memory may decide.
    stretches: list[list[int]] = [[]]
    for axis in kept:
        if stretches[-1] and strides[stretches[-1][-1]] != strides[axis] * shape[axis]:
            stretches.append([])
        stretches[-1].append(axis)
    longest = max(stretches, key=length)
    stack = [axis for axis in kept if axis not in longest]
    return ((stack, longest, reduced), None) if is_along and terms >= shortest_row else ((stack, reduced, longest), 0)
