"""Layers that move elements about: reshaping, joining, padding and resampling."""

import itertools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import Shape
from fastconv._core.shared import border_indices
from fastconv._ops.elementwise import bind_copy
from fastconv._ops.resampling import SparseRows, bind_resampling
from fastconv.graph.elementwise import Elementwise, check_float, common_dtype, is_float
from fastconv.graph.tensors import (
    Call,
    Function,
    Step,
    Tensor,
    Value,
    broadcast,
    channels_last,
    check_constant_size,
    check_indices,
    checked_axis,
    common_order,
    cut,
    is_dense,
    memory_order,
    reshaped_strides,
    transpose,
    view_of,
)

_MOST_COMPOSED_VIEWS = 8
_MOST_COMPOSED_AXES = 6  # that the compiled copy takes
_SHORTEST_LONG_AXIS = 8


class Reshape(Step):
    """A copy into an output that can be viewed in the input's shape."""

    operation = "reshape"

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        return [bind_copy(out.reshape(inputs[0].shape), inputs[0])]


def reshape(value: Value, shape: Sequence[int]) -> Value:
    """A view if the strides allow one. One length may be -1."""
    wanted = shape = tuple(shape)
    if wanted.count(-1) == 1 and (known := -math.prod(wanted)):
        shape = tuple([value.size // known if length == -1 else length for length in wanted])
    if math.prod(shape) != value.size or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape {value.shape} to {wanted}")
    if isinstance(value, np.ndarray):
        return value.reshape(shape)
    result: Any
    strides = reshaped_strides(value, shape)
    source = _before_copy(value) if isinstance(value.root.step, Reshape) else value
    # Tokens need their features innermost, and after a channel shuffle the next convolution needs its channels there.
    keeps_last = (strides is None or source is not value) and _innermost_stays_last(source, shape)
    if strides is None or (keeps_last and not is_dense(Tensor(shape, value.dtype, strides))):
        order = channels_last(len(shape)) if len(shape) > 2 and not keeps_last else None
        fits = reshaped_strides(Tensor.dense(shape, value.dtype, order), source.shape) is not None
        result = Reshape(source).emit(shape, value.dtype, order if fits else None)
        result.pinned = True
    else:
        result = _reshaped_view(value, shape, strides)
        value.root.pinned |= [n for n in shape if n != 1] != [n for n in value.shape if n != 1]
    result.unreshaped = value
    return result


def _reshaped_view(value: Tensor, shape: Shape, strides: Shape) -> Tensor:
    return view_of(value, lambda array: array.reshape(shape), shape, strides)


def _innermost_stays_last(source: Tensor, shape: Shape) -> bool:
    """Whether the long axis of `source` that lies innermost in memory is a part of the last axis of `shape`."""
    long = [axis for axis in memory_order(source) if source.shape[axis] >= _SHORTEST_LONG_AXIS]
    return bool(long and shape) and math.prod(source.shape[long[-1] :]) <= shape[-1]


def _before_copy(value: Tensor) -> Tensor:
    """For reshapes and transposes of a `Reshape`: the same elements in C order, as a view of what that one copies.

    So folding a map into patches or windows takes one copy, however many steps an exporter has made of it.
    """
    transposed, tensor = [], value
    for _ in range(_MOST_COMPOSED_VIEWS):
        if tensor.parent is None:
            break
        if tensor.transposition is not None:
            transposed.append(tensor)
        elif tensor.unreshaped is None:
            return value
        tensor = tensor.parent
    if tensor.step is None or not value.size:
        return value
    source: Any = tensor.step.inputs[0]
    for view in reversed(transposed):
        assert view.parent is not None and view.transposition is not None
        # Cut the source's axes wherever one of the view's begins. That needs no copy, whatever the strides.
        ends = list(itertools.accumulate(view.parent.shape, operator.mul, initial=1))
        cuts = sorted({*ends, *itertools.accumulate(source.shape, operator.mul)})
        if len(cuts) - 1 > _MOST_COMPOSED_AXES or any(later % earlier for earlier, later in itertools.pairwise(cuts)):
            return value
        shape = tuple(later // earlier for earlier, later in itertools.pairwise(cuts))
        places = [cuts.index(end) for end in ends]
        order = [part for axis in view.transposition for part in range(places[axis], places[axis + 1])]
        source = transpose(_reshaped_view(source, shape, reshaped_strides(source, shape) or ()), order)
    return source


class Concatenation(Step):
    """Copies its inputs side by side, but for those that were computed in their places."""

    operation = "concatenate"

    def __init__(self, values: Sequence[Value], axis: int) -> None:
        super().__init__(*values)
        self.axis = axis
        self.placed: frozenset[int] = frozenset()

    def shape_for(self, *inputs: Any) -> Shape | None:
        axis = self.axis
        if len({(value.ndim, value.shape[:axis], value.shape[axis + 1 :]) for value in inputs}) > 1:
            return None
        return _with_length(inputs[0], axis, sum([value.shape[axis] for value in inputs]))

    @property
    def places(self) -> list[tuple[slice, ...]]:
        lengths = [value.shape[self.axis] for value in self.inputs if value is not None]
        before = (slice(None),) * self.axis
        return [(*before, slice(*pair)) for pair in itertools.pairwise(itertools.accumulate(lengths, initial=0))]

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        copied = [index for index in range(len(inputs)) if index not in self.placed]
        places = self.places if copied else []
        return [bind_copy(out[places[index]], inputs[index]) for index in copied]


def _without_splits(values: Sequence[Value]) -> list[Value]:
    """Put back a tensor whose channels were split and now follow each other, so that it can be computed in place."""
    kept: list[Value] = []
    start = stop = 0
    for value in values:
        kept.append(value)
        if not (isinstance(value, Tensor) and value.parent and value.section and value.section[0] == 1):
            stop = 0
            continue
        whole, channels = value.parent, value.section[1]
        if not (stop and getattr(kept[start], "parent", None) is whole):
            start, stop = len(kept) - 1, 0
        stop = channels.stop if (channels.start, channels.step) == (stop, 1) else 0
        if stop == whole.shape[1] > 0:
            kept[start:], stop = [whole], 0
    return kept


def concatenate(*values: Value, axis: int) -> Value:
    axis = checked_axis(axis, values[0].ndim)
    step = Concatenation(_without_splits(values) if axis == 1 else values, axis)
    if (shape := step.shape_for(*values)) is None:
        raise ValueError(f"cannot join shapes {', '.join(str(value.shape) for value in values)} along axis {axis}")
    if not step.tensors:
        check_constant_size(shape, common_dtype(*values))
        return np.concatenate(values, axis, out=np.empty(shape, values[0].dtype))  # type: ignore[arg-type]
    return step.emit(shape, common_dtype(*values), common_order(values, len(shape)))


def _with_length(value: Value, axis: int, length: int) -> tuple[int, ...]:
    return (*value.shape[:axis], length, *value.shape[axis + 1 :])


def pad(value: Value, pairs: Sequence[tuple[int, int]], border: str, fill: Any = 0) -> Value:
    """Add elements before and after each axis, or remove them where a count is negative. "zeros" adds `fill`."""
    kept, added = {}, []
    for axis, (length, (before, after)) in enumerate(zip(value.shape, pairs, strict=True)):
        if before + length + after < 0:
            raise ValueError(f"pads {list(pairs)} remove more elements than shape {value.shape} has")
        if min(before, after) < 0:
            kept[axis] = slice(max(-before, 0), max(length + min(after, 0), 0))
        # Where more is removed than the axis has, the rest comes off the other end's padding.
        added.append((max(before + min(length + after, 0), 0), max(after + min(length + before, 0), 0)))
    result = value = cut(value, kept) if kept else value
    for axis, (before, after) in reversed(list(enumerate(added))):
        length = result.shape[axis]
        if not before + after:
            continue
        if border == "zeros":
            element = np.asarray(fill).astype(value.dtype)
            first, last = (broadcast(element, _with_length(result, axis, count)) for count in (before, after))
            result = concatenate(first, result, last, axis=axis)
        elif length:
            check_constant_size([before + length + after], np.dtype(np.intp))
            result = take(result, border_indices(-before, length + after, length, PADDING_MODES[border]), axis)
        else:
            raise ValueError(f"there is nothing to repeat along axis {axis} of shape {value.shape}")
    if isinstance(result, Tensor) and isinstance(value, Tensor) and result is not value and fill == 0:
        result.unpadded = (value, added, border)
    return result


class Resampling(Step):
    """Multiplies an axis by a sparse matrix."""

    operation = "resample"

    def __init__(self, value: Value, axis: int, matrix: SparseRows) -> None:
        super().__init__(value)
        self.axis, self.matrix = axis, matrix

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*super().arrays, *self.matrix]

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        return [bind_resampling(out, inputs[0], self.axis, self.matrix)]


def resample(value: Value, matrices: dict[int, SparseRows]) -> Value:
    """Multiply each of some axes by its matrix, whose sources lie inside the axis."""
    check_float(value.dtype)
    repeated = {}
    # Inner axes go first, which leaves the long rows for the last and largest pass.
    for axis, matrix in sorted(matrices.items(), reverse=True):
        if matrix.only_repeats(value.shape[axis]):
            repeated[axis] = matrix.outputs
        else:
            shape = _with_length(value, axis, matrix.outputs)
            value = Resampling(value, axis, matrix).emit(shape, value.dtype, memory_order(value))
    return repeat(value, repeated)


def repeat(value: Value, lengths: dict[int, int]) -> Value:
    """Stretch some axes to these multiples of their lengths, by giving each element several times in a row."""
    if not lengths:
        return value
    shape = tuple([lengths.get(axis, length) for axis, length in enumerate(value.shape)])
    return Elementwise([value], repeats=True).emit(shape, value.dtype, memory_order(value))


def take(value: Value, indices: Value, axis: int) -> Value:
    """Like `np.take`."""
    axis = checked_axis(axis, value.ndim)
    length = value.shape[axis]

    def checked(indices: np.ndarray) -> np.ndarray:
        if indices.size and not -length <= indices.min() <= indices.max() < length:
            raise ValueError(f"indices from {indices.min()} to {indices.max()} do not fit an axis of length {length}")
        return indices

    def gather(array: np.ndarray, indices: np.ndarray, out: np.ndarray) -> None:
        out[...] = array.take(checked(indices), axis)

    check_indices(indices)
    index = indices.item() if isinstance(indices, np.ndarray) and indices.size == 1 else length
    if isinstance(value, np.ndarray) and value.ndim == 1 and -length <= index < length:
        return np.array(value[index], ndmin=indices.ndim)
    shape = (*value.shape[:axis], *indices.shape, *value.shape[axis + 1 :])
    if isinstance(value, Tensor) and isinstance(indices, np.ndarray) and is_float(value.dtype):
        result = resample(value, {axis: SparseRows.picking(checked(indices).ravel() % max(length, 1), value.dtype)})
        return result if indices.ndim == 1 else reshape(result, shape)
    return Function(gather, value, indices).emit(shape, value.dtype)
