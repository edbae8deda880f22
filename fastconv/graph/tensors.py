"""Placeholders for activations, the steps that compute them, and views of them."""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from fastconv._core.arrays import empty
from fastconv._core.geometry import Shape

MOST_AXES = 16
MOST_CONSTANT_BYTES = 1 << 31
Call = Callable[[], Any]
_numbers = itertools.count()


class Tensor:
    """An array that exists only while a network runs: a network's input, a step's output, or a view of `parent`."""

    step: "Step | None" = None
    parent: "Tensor | None" = None
    _ancestor: "Tensor | None" = None  # a short cut to the root, so `parent` is set at most once
    view: Callable[[np.ndarray], np.ndarray]
    #: The order of its parent's axes, if that is all that a view changes.
    transposition: Sequence[int] | None = None
    #: The axis and the range of its parent's positions, if it is a slice along one axis.
    section: tuple[int, range] | None = None
    #: Something relies on these very strides, so the tensor cannot be moved into a larger one.
    pinned = False
    #: What a later layer may read instead: the tensor before a reshape, or one before padding and that padding.
    unreshaped: "Tensor | None" = None
    unpadded: "tuple[Tensor, list[tuple[int, int]], str] | None" = None

    def __init__(self, shape: Sequence[int], dtype: np.dtype, strides: Shape) -> None:
        self.shape, self.dtype, self.strides, self.ndim = tuple(shape), dtype, strides, len(shape)
        if self.ndim > MOST_AXES:
            raise ValueError(f"a tensor of {self.ndim} axes is past the limit of {MOST_AXES}")
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize

    @classmethod
    def dense(cls, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> "Tensor":
        """A tensor without gaps, whose axes lie in memory in `order`, outermost first."""
        strides, stride = [0] * len(shape), dtype.itemsize
        for axis in reversed(range(len(shape)) if order is None else order):
            strides[axis] = stride
            stride *= shape[axis] or 1
            if stride < 0:
                raise ValueError(f"the result would have shape {tuple(shape)}")
        return cls(shape, dtype, tuple(strides))

    @property
    def root(self) -> "Tensor":
        """The tensor whose memory this one uses."""
        if self.parent is None:
            return self
        if self.parent.parent is None:
            return self.parent
        path, tensor = [], self
        while tensor.parent is not None:
            path.append(tensor)
            tensor = tensor._ancestor or tensor.parent
        for view in path:
            view._ancestor = tensor
        return tensor


Value = Tensor | np.ndarray


class Step:
    """One piece of work that writes one tensor. Steps run in the order of their numbers."""

    operation: str
    #: Whether the output may take the place of an input that has the same layout.
    in_place = False

    def __init__(self, *inputs: Value | None) -> None:
        self.inputs = list(inputs)
        self.number = next(_numbers)
        self.names: list[str] = []
        self.output: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in self.inputs if isinstance(value, Tensor)]

    @property
    def arrays(self) -> list[np.ndarray]:
        """The constants that the step keeps alive."""
        return [value for value in self.inputs if isinstance(value, np.ndarray)]

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        """Functions without arguments that do the work on these very arrays."""
        raise NotImplementedError

    def shape_for(self, *inputs: Any) -> Shape | None:
        """The output's shape if a `copy` can do the same work on inputs of these lengths, and otherwise None.

        A step that has this method is fused once for a model, and not for each size. Its attributes must not depend on
        the lengths. The inputs keep their ranks, dtypes, memory orders and axes of length one.
        """
        return None

    def copy(self, inputs: list[Value | None]) -> Self:
        """A step like this one, which still needs an `output`."""
        step = object.__new__(type(self))
        step.__dict__ = {**self.__dict__, "inputs": inputs, "number": next(_numbers)}
        return step

    def emit(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Value:
        """Record the step and return its output or, if all its inputs are constants, run it now."""
        self.output = output = Tensor.dense(shape, dtype, order)
        if self.tensors:
            output.step = self
            return output
        check_constant_size(output.shape, dtype)
        result = np.ndarray(output.shape, dtype, empty([output.size], dtype), 0, output.strides)
        for call in self.bind(result, *self.inputs) if result.size else ():
            call()
        return result


def release(steps: Iterable[Step]) -> None:
    """Without these cycles, packed weights are freed with their last plan and not at some later collection."""
    for step in steps:
        step.output.step = None


class Function(Step):
    """A call of ``function(*inputs, out=out)``."""

    is_elementwise = False

    def __init__(self, function: Callable[..., Any], *inputs: Value, operation: str = "") -> None:
        super().__init__(*inputs)
        self.function, self.operation = function, operation or function.__name__
        self.in_place = isinstance(function, np.ufunc) and function.signature is None

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        return [functools.partial(self.function, *inputs, out=out)]

    def shape_for(self, *inputs: Any) -> Shape | None:
        return broadcast_shape(inputs) if self.is_elementwise else None


def broadcast_shape(values: Iterable[Value | None]) -> Shape:
    """The shape that these values broadcast to."""
    result: Shape = ()
    for value in values:
        if value is not None and value.shape != result and value.shape:
            result = _broadcast_pair(result, value.shape) if result else value.shape
    return result


def _broadcast_pair(first: Shape, second: Shape) -> Shape:
    if len(first) < len(second):
        first, second = second, first
    lengths = list(first)
    for axis, length in enumerate(second, len(first) - len(second)):
        if lengths[axis] == 1:
            lengths[axis] = length
        elif length not in (1, lengths[axis]):
            raise ValueError(f"shapes {first} and {second} cannot be broadcast together")
    return tuple(lengths)


def check_constant_size(shape: Sequence[int], dtype: np.dtype) -> None:
    if math.prod(shape) * dtype.itemsize > MOST_CONSTANT_BYTES:
        raise ValueError(f"a constant of shape {tuple(shape)} is past the limit of {MOST_CONSTANT_BYTES >> 30} GiB")


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise ValueError(f"axis {axis} is out of range for {ndim} axes")
    return axis % ndim


def checked_axes(axes: Sequence[int], ndim: int) -> list[int]:
    found = [checked_axis(axis, ndim) for axis in axes]
    if len(set(found)) < len(found):
        raise ValueError(f"axes {tuple(axes)} name an axis twice")
    return found


@functools.cache
def channels_last(ndim: int) -> Shape:
    """The order of axes that moves axis 1 to the end."""
    return (0, *range(2, ndim), 1)


def memory_order(value: Value) -> list[int]:
    """The axes from the outermost to the innermost. Where unit axes leave a choice, the channels go inside."""
    return list(_order_of(value.strides))


@functools.lru_cache(maxsize=256)
def _order_of(strides: Shape) -> Shape:
    keys = [(-abs(stride) or -math.inf, axis == 1) for axis, stride in enumerate(strides)]
    return tuple(sorted(range(len(keys)), key=keys.__getitem__))


def common_order(values: Sequence[Value | None], ndim: int) -> list[int] | None:
    """The memory order of the largest activation among `values`."""
    tensors = [value for value in values if isinstance(value, Tensor) and value.ndim == ndim]
    return memory_order(max(tensors, key=lambda tensor: tensor.size)) if tensors else None


def same_layout(first: Value, second: Value) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first.strides == second.strides:
        return True
    return all(a == b or length == 1 for a, b, length in zip(first.strides, second.strides, first.shape, strict=True))


def view_of(value: Tensor, function: Callable[[np.ndarray], np.ndarray], shape: Shape, strides: Shape) -> Tensor:
    tensor = Tensor(shape, value.dtype, strides)
    tensor.parent, tensor.view = value, function
    return tensor


def transpose(value: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(value.ndim)):
        raise ValueError(f"{tuple(order)} is not an order of the axes of shape {value.shape}")
    if isinstance(value, np.ndarray):
        return value.transpose(order)
    return transposed_tensor(value, order)


def transposed_tensor(value: Tensor, order: Sequence[int]) -> Tensor:
    """`transpose`, without its checks."""
    shape, strides = tuple([value.shape[axis] for axis in order]), tuple([value.strides[axis] for axis in order])
    result = view_of(value, operator.methodcaller("transpose", order), shape, strides)
    result.transposition = order
    return result


def cut(value: Value, parts: dict[int, slice]) -> Value:
    """Slice the axes that `parts` names."""
    index: Any = (*(parts.get(axis, slice(None)) for axis in range(value.ndim)), ...)
    if isinstance(value, np.ndarray):
        return value[index]
    ranges = [range(length)[part] for length, part in zip(value.shape, index, strict=False)]
    strides = tuple(stride * kept.step for stride, kept in zip(value.strides, ranges, strict=True))
    result = view_of(value, lambda array: array[index], tuple(map(len, ranges)), strides)
    if len(parts) == 1:
        result.section = next((axis, ranges[axis]) for axis in parts)
    return result


def broadcast(value: Value, shape: Sequence[int]) -> Value:
    """Broadcast `value` and `shape` against each other."""
    shape = np.broadcast_shapes(value.shape, tuple(shape))
    if isinstance(value, np.ndarray):
        check_constant_size(shape, value.dtype)
        return np.broadcast_to(value, shape)
    strides = [stride * (length > 1) for stride, length in zip(value.strides, value.shape, strict=True)]
    return view_of(
        value, lambda array: np.broadcast_to(array, shape), shape, (*[0] * (len(shape) - value.ndim), *strides)
    )


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    lengths = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(length in (1, wanted) for length, wanted in lengths)


def reshaped_strides(tensor: Tensor, shape: Shape) -> Shape | None:
    """The strides of `tensor` in another shape, or None if that takes a copy."""
    if not tensor.size:
        return Tensor.dense(shape, tensor.dtype).strides
    runs: list[list[int]] = []  # evenly spaced elements, as length and stride, outermost first
    for length, stride in zip(tensor.shape, tensor.strides, strict=True):
        if length > 1 and runs and runs[-1][1] == length * stride:
            runs[-1] = [runs[-1][0] * length, stride]
        elif length > 1:
            runs.append([length, stride])
    strides: list[int] = []
    left, stride = 1, tensor.dtype.itemsize
    for length in reversed(shape):
        if left == 1 < length:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.insert(0, stride)
        left, stride = left // length, stride * length
    return tuple(strides)
