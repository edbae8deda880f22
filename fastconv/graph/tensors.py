"""The steps that compute activations, and views of those."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from fastconv._core.activation import Activation
from fastconv._core.arrays import empty
from fastconv._core.geometry import Shape
from fastconv.graph.placeholders import Tensor as Tensor
from fastconv.graph.placeholders import broadcast_shape as broadcast_shape
from fastconv.graph.placeholders import common_order as common_order
from fastconv.graph.placeholders import cut as cut
from fastconv.graph.placeholders import memory_order as memory_order
from fastconv.graph.placeholders import reshaped_strides as reshaped_strides
from fastconv.graph.placeholders import same_layout as same_layout
from fastconv.graph.placeholders import tensors_among
from fastconv.graph.placeholders import transposed_tensor as transposed_tensor
from fastconv.graph.placeholders import view_of as view_of

MOST_CONSTANT_BYTES = 1 << 31
Call = Callable[[], Any]
_numbers = itertools.count()


Value = Tensor | np.ndarray


class Step:
    """One piece of work that writes one tensor. Steps run in the order of their numbers."""

    operation: str
    #: Whether the output may take the place of an input that has the same layout.
    in_place = False

    def __init__(self, *inputs: Value | None) -> None:
        self.inputs = list(inputs)
        self.number: float = next(_numbers)
        self.names: list[str] = []
        self.output: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_among(self.inputs)

    @property
    def arrays(self) -> list[np.ndarray]:
        """The constants that the step keeps alive."""
        return [value for value in self.inputs if isinstance(value, np.ndarray)]

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        """Functions without arguments that do the work on these very arrays."""
        raise NotImplementedError

    def use_precision(self, precision: str) -> None:
        """Take the graph's precision, before it is fused. Only products have a choice."""

    def shape_for(self, *inputs: Any) -> Shape | None:
        """The output's shape if a `copy` can do the same work on inputs of these lengths, and otherwise None.

        A step that has this method is fused once for a model, and not for each size. Its attributes must not depend on
        the lengths. The inputs keep their ranks, dtypes, memory orders and axes of length one.
        """
        return None

    def absorb(self, term: Value | None, activation: Activation) -> bool:
        """Add a tensor to the output and then activate it, as a part of its own work. False if it cannot."""
        return False

    def copy(self, inputs: list[Value | None]) -> Self:
        """A step like this one, which still needs an `output`."""
        step = object.__new__(type(self))
        step.__dict__ = self.__dict__.copy()
        step.inputs, step.number = inputs, next(_numbers)
        return step

    def emit(self, shape: Sequence[int], dtype: np.dtype, order: Sequence[int] | None = None) -> Value:
        """Record the step and return its output or, if all its inputs are constants, run it now."""
        self.output = output = Tensor.dense(shape, dtype, order)
        if self.tensors:
            output.step = self
            return output
        check_constant_size(output.shape, dtype)
        result = empty_with_layout(output)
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


def check_constant_size(shape: Sequence[int], dtype: np.dtype) -> None:
    if math.prod(shape) * dtype.itemsize > MOST_CONSTANT_BYTES:
        raise ValueError(f"a constant of shape {tuple(shape)} is past the limit of {MOST_CONSTANT_BYTES >> 30} GiB")


def check_indices(indices: Value) -> None:
    if indices.dtype.kind not in "iu":
        raise TypeError(f"indices must be integers, got {indices.dtype}")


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


def is_dense(value: Value, order: Sequence[int] | None = None) -> bool:
    return same_layout(value, Tensor.dense(value.shape, value.dtype, order))


def empty_with_layout(like: Value) -> np.ndarray:
    """A new array with the shape, the dtype and the strides of a dense value."""
    return np.ndarray(like.shape, like.dtype, empty([like.size], like.dtype), 0, like.strides)


def constant_key(array: np.ndarray) -> tuple[object, ...]:
    """A graph never changes its constants, so while one lives, its address and layout stand for its values."""
    return array.ctypes.data, array.shape, array.strides, array.dtype


def transpose(value: Value, order: Sequence[int]) -> Value:
    if sorted(order) != list(range(value.ndim)):
        raise ValueError(f"{tuple(order)} is not an order of the axes of shape {value.shape}")
    if isinstance(value, np.ndarray):
        return value.transpose(order)
    return transposed_tensor(value, order)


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


def with_leading_ones(shape: Shape, ndim: int) -> Shape:
    """The shape as broadcasting sees it beside one of so many axes."""
    return (1,) * (ndim - len(shape)) + shape
