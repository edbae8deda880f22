"""ONNX's operators that pick, place, rank and accumulate elements."""

import functools
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from fastconv.graph import elementwise
from fastconv.graph.tensors import Function, Value, check_indices, checked_axis, transpose
from fastconv.onnx.registry import Flag, integers, operator

Index = Callable[[np.ndarray], tuple[np.ndarray, ...]]
ScatterReduction = Literal["none", "add", "mul", "max", "min", "mean"]
_REDUCTIONS = {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}
_INT64 = np.dtype(np.int64)


def _along(indices: np.ndarray, axis: int) -> tuple[np.ndarray, ...]:
    """The index that has `indices` along `axis`, and each one's own position along the other axes."""
    positions = np.indices(indices.shape, sparse=True)
    return (*positions[:axis], indices, *positions[axis + 1 :])


def _by_rows(indices: np.ndarray, batch_axes: int = 0) -> tuple[np.ndarray, ...]:
    """The index whose coordinates lie along the last axis of `indices`."""
    return (*np.indices(indices.shape[:-1], sparse=True)[:batch_axes], *np.moveaxis(indices, -1, 0))


def _elements_axis(input: Value, indices: Value, axis: int) -> int:
    check_indices(indices)
    axis = checked_axis(axis, input.ndim)
    others = (other for other in range(input.ndim) if other != axis)
    if indices.ndim != input.ndim or any(indices.shape[other] > input.shape[other] for other in others):
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {input.shape}")
    return axis


def _rows_shape(input: Value, indices: Value, batch_axes: int = 0) -> tuple[int, ...]:
    """The shape of what `_by_rows` picks."""
    check_indices(indices)
    fits = 0 <= batch_axes < indices.ndim and batch_axes + indices.shape[-1] <= input.ndim
    if not fits or indices.shape[:batch_axes] != input.shape[:batch_axes]:
        raise ValueError(f"indices of shape {indices.shape} do not fit data of shape {input.shape}")
    return (*indices.shape[:-1], *input.shape[batch_axes + indices.shape[-1] :])


def _gather(index: Index, input: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
    try:
        out[...] = input[index(indices)]
    except IndexError as error:
        raise ValueError(str(error)) from error


def _average_into(out: np.ndarray, index: tuple[np.ndarray, ...], updates: np.ndarray) -> None:
    """Python's integers cannot overflow. Their mean is rounded down."""
    is_float = out.dtype.kind == "f"
    totals, counts = out.astype(float if is_float else object), np.ones(out.shape, _INT64)
    np.add.at(totals, index, updates.astype(totals.dtype))
    np.add.at(counts, index, 1)
    out[...] = totals / counts if is_float else totals // counts.astype(object)


def _scatter(
    index: Index,
    reduction: ScatterReduction,
    input: np.ndarray,
    indices: np.ndarray,
    updates: np.ndarray,
    out: np.ndarray,
) -> None:
    out[...] = input
    try:
        if reduction == "none":
            out[index(indices)] = updates
        elif reduction == "mean":
            _average_into(out, index(indices), updates)
        else:
            _REDUCTIONS[reduction].at(out, index(indices), updates)
    except IndexError as error:
        raise ValueError(str(error)) from error


@operator("GatherElements")
def gather_elements(input: Value, indices: Value, *, axis: int = 0) -> Value:
    function = functools.partial(_gather, functools.partial(_along, axis=_elements_axis(input, indices, axis)))
    return Function(function, input, indices, operation="gather").emit(indices.shape, input.dtype)


@operator("GatherND")
def gather_nd(input: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    function = functools.partial(_gather, functools.partial(_by_rows, batch_axes=batch_dims))
    shape = _rows_shape(input, indices, batch_dims)
    return Function(function, input, indices, operation="gather").emit(shape, input.dtype)


def _scattered(index: Index, reduction: ScatterReduction, shape: tuple[int, ...], *inputs: Value) -> Value:
    input, _, updates = inputs
    if updates.shape != shape:
        raise ValueError(f"its updates must have shape {shape}, got {updates.shape}")
    step = Function(functools.partial(_scatter, index, reduction), *inputs, operation="scatter")
    return step.emit(input.shape, elementwise.common_dtype(input, updates))


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    input: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: ScatterReduction = "none"
) -> Value:
    index = functools.partial(_along, axis=_elements_axis(input, indices, axis))
    return _scattered(index, reduction, indices.shape, input, indices, updates)


@operator("ScatterND")
def scatter_nd(input: Value, indices: Value, updates: Value, *, reduction: ScatterReduction = "none") -> Value:
    return _scattered(_by_rows, reduction, _rows_shape(input, indices), input, indices, updates)


@operator("NonZero", eager=True)
def non_zero(input: np.ndarray) -> np.ndarray:
    return np.array(np.nonzero(input), _INT64) if input.ndim else np.empty((0, int(input != 0)), _INT64)


def _accumulate(axis: int, exclusive: int, reverse: int, input: np.ndarray, out: np.ndarray) -> None:
    input, out = (np.moveaxis(array, axis, 0)[:: -1 if reverse else 1] for array in (input, out))
    if exclusive:
        out[0], input, out = 0, input[:-1], out[1:]
    out[...] = np.cumsum(input, 0, np.float64 if input.dtype.kind == "f" else input.dtype)


@operator("CumSum")
def cumulative_sum(input: Value, axis: np.ndarray, *, exclusive: Flag = 0, reverse: Flag = 0) -> Value:
    function = functools.partial(_accumulate, checked_axis(axis.item(), input.ndim), exclusive, reverse)
    return Function(function, input, operation="cumulative sum").emit(input.shape, input.dtype)


def _ranking(largest: int, input: np.ndarray, out: np.ndarray) -> None:
    """The places of the first values in order along the last axis. Of equal ones, the earlier comes first."""
    count = out.shape[-1]
    if input.dtype.kind == "f":
        # Integers that sort as the floats do, with one zero, and NaN above all.
        bits = np.where(np.isnan(input), math.nan, input + 0).view(f"i{input.itemsize}")
        input = bits ^ ((bits >> (8 * input.itemsize - 1)) & np.iinfo(bits.dtype).max)
    keys = ~input if largest else input
    if keys.itemsize == 8 or keys.dtype == np.uint32 or keys.shape[-1] >= 1 << 32:
        out[...] = np.argsort(keys, kind="stable")[..., :count]
        return
    # With its place in the low half, each key differs from all others, and NumPy's vectorised sorts can be used.
    keys = keys.astype(_INT64, order="C") << 32 | np.arange(keys.shape[-1])
    keys.partition(count - 1)
    np.bitwise_and(np.sort(keys[..., :count]), (1 << 32) - 1, out=out)


@operator("TopK", outputs=2, moved=(10, ("k",)))
def top_k(input: Value, k: np.ndarray, *, axis: int = -1, largest: Flag = 1, sorted: Flag = 1) -> tuple[Value, Value]:
    axis, (count,) = checked_axis(axis, input.ndim), integers(k)
    if not 0 <= count <= input.shape[axis]:
        raise ValueError(f"k={count} does not fit axis {axis} of shape {input.shape}")
    order = list(range(input.ndim))
    order[axis], order[-1] = order[-1], order[axis]
    rows = transpose(input, order)
    step = Function(functools.partial(_ranking, largest), rows, operation="top k")
    indices = transpose(step.emit((*rows.shape[:-1], count), _INT64), order)
    return gather_elements(input, indices, axis=axis), indices
