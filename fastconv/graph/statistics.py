"""Pools, reductions, normalisations and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core import runtime
from fastconv._core.activation import IDENTITY
from fastconv._core.arrays import FLOAT64, is_native
from fastconv._core.geometry import Shape
from fastconv._ops import quantized_kernels
from fastconv._ops.operations import Operation
from fastconv._ops.reduction import bind_reduction
from fastconv._pool.pooling import PoolPlan, PoolSpec, plan_pooling
from fastconv.graph import elementwise
from fastconv.graph.elementwise import Map, cast, check_float, common_dtype, is_float, multiply, number, subtract
from fastconv.graph.movement import reshape
from fastconv.graph.reductions import REDUCTIONS
from fastconv.graph.tensors import (
    Call,
    Function,
    Step,
    Tensor,
    Value,
    broadcast_shape,
    broadcasts_to,
    channels_last,
    checked_axes,
    checked_axis,
    memory_order,
    transpose,
    with_leading_ones,
)

# A mean of more standard deviations than this is subtracted first, or the rounding of the shift would show.
_LARGEST_FOLDED_MEAN = 32
_MOST_FLOAT32_FACTORS = 64  # each adds a rounding error, in whatever order
_OPERATIONS = {
    "sum": Operation.SUM,
    "mean": Operation.MEAN,
    "prod": Operation.PRODUCT,
    "max": Operation.MAXIMUM,
    "min": Operation.MINIMUM,
}


class Pooling(Step):
    def __init__(self, input: Value, spec: PoolSpec) -> None:
        super().__init__(input)
        self.spec, self.operation = spec, f"{spec.kind} pool"

    def plan(self, input: Value) -> PoolPlan:
        if not 3 <= input.ndim <= 5:
            raise ValueError(f"it needs a batch, channels and 1 to 3 spatial axes, got shape {input.shape}")
        # Without its gaps, an input shares one plan before and after it is placed.
        strides = Tensor.dense(input.shape, input.dtype, memory_order(input)).strides
        return plan_pooling(self.spec, input.shape, strides, input.dtype)

    def shape_for(self, *inputs: Any) -> Shape | None:
        return self.plan(inputs[0]).shape

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        plan = self.plan(inputs[0])
        input, out = plan.frame.view(inputs[0]), plan.frame.view(out)
        if is_native(input, plan.dtype):
            return [plan.bind(input, out, None).as_work()]
        if input.dtype == out.dtype == np.uint8 and input.strides[1] == out.strides[1] == 1 and not plan.adaptive:
            out, input = (array.transpose(channels_last(5)) for array in (out, input))
            return [quantized_kernels().BoundByteMaxPool(out, input, plan.axes, runtime.threads_for(plan.cycles / 4))]
        return [lambda: plan.run(input, out, None)]


def pool(input: Value, spec: PoolSpec) -> Value:
    step = Pooling(input, spec)
    plan = step.plan(input)
    return step.emit(plan.shape, plan.result_dtype, memory_order(input))


class Reduction(Step):
    """An `Operation` along `axes`. After the input, a norm may have a weight, a bias, PReLU's slopes and an addend.

    With `groups`, axis 1 counts as two axes, of which the first has that length.
    """

    def __init__(
        self, kind: Operation, axes: Sequence[int], *inputs: Value | None, groups: int = 0, **options: Any
    ) -> None:
        super().__init__(*inputs, *[None] * (5 - len(inputs)))
        self.activation = IDENTITY
        self.kind, self.axes, self.groups, self.options = kind, tuple(axes), groups, options
        self.operation = kind.name.lower().replace("_", " ")
        self.order: Sequence[int] = ()

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return not any(isinstance(value, Tensor) for value in self.inputs[1:])

    def result(self) -> Value:
        check_float(common_dtype(*(value for value in self.inputs if value is not None)))
        input: Any = self.inputs[0]
        # The strides may yet change, if the input is placed in a concatenation, but the order of the sums must not.
        self.order = memory_order(input)
        return self.emit(self._shape(input), input.dtype, self.order)

    def _shape(self, input: Value) -> Shape:
        reduced = self.axes if self.kind < Operation.NORMALIZE else ()
        return tuple([1 if axis in reduced else length for axis, length in enumerate(input.shape)])

    def shape_for(self, *inputs: Any) -> Shape | None:
        fits = self.kind != Operation.PRODUCT and broadcast_shape(inputs) == inputs[0].shape
        return self._shape(inputs[0]) if fits else None

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        order, arrays = self.order, [out, *inputs]
        if self.groups:
            arrays = [None if array is None else _in_groups(array, out.ndim, self.groups) for array in arrays]
            order = [new for axis in order for new in ((1, 2) if axis == 1 else (axis + (axis > 1),))]
        out, input, *extras = arrays
        options = {"activation": self.activation, **self.options}
        return [bind_reduction(self.kind, out, input, self.axes, order, *extras, **options)]


def _in_groups(array: np.ndarray, ndim: int, groups: int) -> np.ndarray:
    batch, channels, *size = with_leading_ones(array.shape, ndim)
    return array.reshape(batch, min(groups, channels), -1, *size)


def reduce(name: str, value: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """Reduce by one of `REDUCTIONS`."""
    axes = tuple(sorted(checked_axes(axes, value.ndim)))
    if is_float(value.dtype) and value.size:
        is_long = name == "prod" and math.prod(value.shape[axis] for axis in axes) > _MOST_FLOAT32_FACTORS
        terms = cast(value, FLOAT64) if is_long else value
        result = cast(Reduction(_OPERATIONS[name], axes, terms).result(), value.dtype)
    else:
        step = Function(functools.partial(REDUCTIONS[name], axes=axes), value, operation=name)
        shape = [1 if axis in axes else length for axis, length in enumerate(value.shape)]
        result = step.emit(shape, value.dtype, memory_order(value))
    return result if keep else reshape(result, [n for axis, n in enumerate(value.shape) if axis not in axes])


def _per_channel(input: Value, *vectors: np.ndarray) -> list[np.ndarray]:
    """Vectors in a shape that broadcasts along the channels."""
    if input.ndim < 2 or any(vector.shape != input.shape[1:2] for vector in vectors):
        shapes = ", ".join(str(vector.shape) for vector in vectors)
        raise ValueError(f"parameters of shapes {shapes} do not fit the channels of an input of shape {input.shape}")
    return [vector.astype(FLOAT64).reshape(len(vector), *[1] * (input.ndim - 2)) for vector in vectors]


def batch_norm(
    input: Value, weight: np.ndarray, bias: np.ndarray, mean: np.ndarray, variance: np.ndarray, *, epsilon: float
) -> Value:
    weight, bias, mean, variance = _per_channel(input, weight, bias, mean, variance)
    deviation = np.sqrt(variance + epsilon)
    if (np.abs(mean) > _LARGEST_FOLDED_MEAN * deviation).any():
        input, mean = subtract(input, number(mean, input)), mean - number(mean, input)
    return Map(input, number(weight / deviation, input), number(bias - mean * weight / deviation, input)).result()


def weighted(value: Value, weight: Value | None, bias: Value | None) -> Value:
    value = value if weight is None else multiply(value, weight)
    return value if bias is None else elementwise.add(value, bias)


def normalize(
    input: Value,
    axes: Sequence[int],
    weight: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float,
    centers: bool = True,
) -> Value:
    """A layer norm along any axes. One that does not `center` divides by the root mean square."""
    if all(value is None or broadcasts_to(value.shape, input.shape) for value in (weight, bias)):
        return Reduction(Operation.NORMALIZE, axes, input, weight, bias, epsilon=epsilon, centers=centers).result()
    return weighted(normalize(input, axes, epsilon=epsilon, centers=centers), weight, bias)


def inverse_deviation(input: Value, axes: Sequence[int], epsilon: float) -> Value:
    """What `normalize` multiplies by."""
    if not input.size:
        return reduce("mean", input, axes)
    return Reduction(Operation.INVERSE_DEVIATION, axes, input, epsilon=epsilon).result()


def instance_norm(input: Value, weight: np.ndarray, bias: np.ndarray, *, epsilon: float) -> Value:
    weight, bias = (number(vector, input) for vector in _per_channel(input, weight, bias))
    return normalize(input, range(2, input.ndim), weight, bias, epsilon=epsilon)


def group_norm(input: Value, weight: np.ndarray, bias: np.ndarray, *, groups: int, epsilon: float) -> Value:
    weight, bias = (number(vector, input) for vector in _per_channel(input, weight, bias))
    if groups < 1 or input.shape[1] % groups:
        raise ValueError(f"{input.shape[1]} channels cannot be split into {groups} groups")
    axes = range(2, input.ndim + 1)
    return Reduction(Operation.NORMALIZE, axes, input, weight, bias, groups=groups, epsilon=epsilon).result()


def local_response_norm(input: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Divide by ``(bias + alpha * mean of squares) ** beta``, over `size` neighbouring channels."""
    checked_axis(1, input.ndim)
    order = channels_last(input.ndim)
    pixels = transpose(input, order)
    squares = reshape(multiply(pixels, pixels), (1, 1, -1, input.shape[1]))
    spec = PoolSpec(2, "average", kernel_size=(1, size), stride=1, padding=(0, ((size - 1) // 2, size // 2)))
    means = reshape(pool(squares, spec), pixels.shape)
    factors = elementwise.power(Map(means, number(alpha, input), number(bias, input)).result(), -beta)
    return multiply(input, transpose(factors, np.argsort(order).tolist()))


def softmax(input: Value, *, axis: int, logarithm: bool = False) -> Value:
    kind = Operation.LOG_SOFTMAX if logarithm else Operation.SOFTMAX
    return Reduction(kind, [checked_axis(axis, input.ndim)], input).result()
