"""Threaded passes over activations.

An activation has PyTorch's shape, (batch, channels, *spatial). It is *dense* if its memory is channels-last with no
gaps, which is how the built-in layers hand it to one another.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._core import runtime
from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.arrays import FLOAT32, FLOAT64, is_native, working_dtype
from fastconv._core.caches import capped_cache
from fastconv._core.geometry import Shape, divide_up
from fastconv._ops import layer_kernels, reduction
from fastconv._ops.elementwise import Instruction, bind_copy, bind_pass
from fastconv._ops.operations import Operation, SweepKind
from fastconv.graph.tensors import memory_order
from fastconv.nn._context import allocate

_NUMBERS_IN_A_TASK = 1 << 15
_MOST_TASKS = 128
_SHORTEST_ROW = 256
_MOST_PLAIN_TERMS = 32


class Windows(NamedTuple):
    """Pooling windows that tile an activation, as in `Windows` of _native/ops/sweep.pxi."""

    origins: np.ndarray
    offsets: np.ndarray
    chosen: np.ndarray


@functools.cache
def _orders(axes: int) -> tuple[Shape, Shape]:
    return ((0, *range(2, axes), 1), (0, axes - 1, *range(1, axes - 1))) if axes > 1 else (tuple(range(axes)),) * 2


def channels_last(array: np.ndarray) -> np.ndarray:
    """A dense activation as a C-ordered array of shape (batch, *spatial, channels)."""
    moved = array.transpose(_orders(array.ndim)[0])
    # The stride of a single channel is arbitrary, but the convolutions read the memory order from it.
    return moved.reshape(-1).reshape(moved.shape) if moved.shape[-1] == 1 else moved


def channels_first(array: np.ndarray) -> np.ndarray:
    return array.transpose(_orders(array.ndim)[1])


def new_dense(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    return channels_first(allocate([shape[axis] for axis in _orders(len(shape))[0]], dtype))


def float_dtype(array: np.ndarray) -> np.dtype:
    return array.dtype if array.dtype in (FLOAT32, FLOAT64) else working_dtype(input=array.dtype)


def copy(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Copy between any two layouts, and return the target."""
    bind_copy(target, source)()
    return target


def dense(array: np.ndarray, dtype: np.dtype | None = None) -> np.ndarray:
    """The array as a dense activation of floats. Copies only if it is not one."""
    dtype = float_dtype(array) if dtype is None else dtype
    if array.dtype == dtype and array.flags.aligned and array.transpose(_orders(array.ndim)[0]).flags.c_contiguous:
        return array
    return copy(array, new_dense(array.shape, dtype))


def in_c_order(array: np.ndarray) -> np.ndarray:
    return array if array.flags.c_contiguous else copy(array, allocate(array.shape, float_dtype(array)))


@functools.lru_cache(maxsize=1024)
def _partition(count: int, channels: int, slab: int) -> tuple[int, int]:
    """The width of a row and the number of tasks. They fix the order of every sum, so they depend on shapes alone."""
    unit = channels if channels >= _SHORTEST_ROW else math.lcm(channels, 16)
    width = unit * divide_up(_SHORTEST_ROW, unit)
    return width, min(divide_up(count, max(_NUMBERS_IN_A_TASK, 32 * width, slab)), _MOST_TASKS)


def sweep(
    operation: SweepKind,
    values: np.ndarray,
    other: np.ndarray | None = None,
    out: np.ndarray | None = None,
    activation: Activation = IDENTITY,
    coefficients: np.ndarray | None = None,
    summing: bool = False,
    windows: Windows | None = None,
) -> Any:
    """Run an operation on dense activations. Returns `out`, or if `summing`, two float64 sums for each channel."""
    channels = values.shape[1] if summing or coefficients is not None else 1
    slab = 0 if windows is None else len(windows.origins) * len(windows.offsets) * channels
    width, tasks = _partition(values.size, channels, slab)
    totals = np.empty((tasks, 2, channels)) if summing else None
    layer_kernels(values.dtype).sweep(
        operation,
        values.ravel("K"),
        None if other is None else other.ravel("K"),
        None if out is None else out.ravel("K"),
        coefficients,
        activation,
        totals,
        None if windows is None else (windows.origins, windows.offsets, windows.chosen.ravel("K")),
        channels,
        width,
        tasks,
        runtime.threads_for(values.size / 2),
    )
    return out if totals is None else np.add.reduce(totals)


def long_sum(values: np.ndarray, axis: int) -> np.ndarray:
    """Sum along an axis, which is kept. NumPy's own error would grow with the length of all axes but the innermost."""
    if values.shape[axis] <= _MOST_PLAIN_TERMS or not (values.size and is_native(values, float_dtype(values))):
        return values.sum(axis, keepdims=True)
    axis %= values.ndim
    total = np.empty_like(values, shape=(*values.shape[:axis], 1, *values.shape[axis + 1 :]))
    reduction.bind_reduction(Operation.SUM, total, values, (axis,), memory_order(values))()
    return total


def mapped(opcode: str, *values: np.ndarray, activation: Activation = IDENTITY) -> np.ndarray:
    """One `Instruction` on arrays of one shape and any layout, into a new dense one."""
    out = new_dense(values[0].shape, float_dtype(values[0]))
    inputs = [
        array if array.dtype == out.dtype and array.flags.aligned else dense(array, out.dtype) for array in values
    ]
    if out.size:
        bind_pass(out, inputs, [Instruction(opcode, tuple(range(len(inputs))), activation)])()
    return out


def clamp_gradient(gradient: np.ndarray, values: np.ndarray, clamp: Activation) -> np.ndarray:
    """The gradient before a clamp, given its dense input or output."""
    return sweep(SweepKind.MASK, values, dense(gradient, values.dtype), new_dense(values.shape, values.dtype), clamp)


@capped_cache()
def _window_offsets(shape: Shape, kernel: Shape) -> tuple[np.ndarray, np.ndarray]:
    steps = np.array([math.prod(shape[axis + 1 :]) * shape[0] for axis in range(1, len(shape))], np.intp)
    counts = (1, *(length // size for length, size in zip(shape[2:], kernel[1:], strict=True)))
    origins, offsets = (np.indices(box, np.intp).reshape(len(box), -1) for box in (counts, kernel))
    return (steps * kernel) @ origins, steps @ offsets


def tiling_windows(values: np.ndarray, kernel: Shape) -> Windows:
    """Windows of a size that divides that of `values`."""
    size = [length // window for length, window in zip(values.shape[2:], kernel, strict=True)]
    return Windows(*_window_offsets(values.shape[1:], kernel), new_dense((*values.shape[:2], *size), values.dtype))
