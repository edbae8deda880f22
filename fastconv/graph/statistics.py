"""Pools, reductions, normalisations and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.arrays import FLOAT64, is_native
from fastconv._pool import pooling
from fastconv.graph import elementwise
from fastconv.graph.elementwise import Map, apply, check_float, is_float, multiply, number, subtract
from fastconv.graph.movement import reshape
from fastconv.graph.reductions import REDUCTIONS
from fastconv.graph.tensors import (
    Call,
    Function,
    Step,
    Value,
    channels_last,
    checked_axes,
    checked_axis,
    memory_order,
    transpose,
)

# A mean of more standard deviations than this is subtracted first, or the rounding of the shift would show.
_LARGEST_FOLDED_MEAN = 32
# A pool adds its partial sums one after another in float64, which shows only in long means of float64 data.
_MOST_POOLED_TERMS = 1 << 17


class Pool(Step):
    """`kind` and `window` are as for `fastconv._pool.pooling.Pooling`."""

    def __init__(self, input: Value, kind: str, window: tuple[Any, ...]) -> None:
        super().__init__(input)
        self.kind, self.window, self.operation = kind, window, f"{kind} pool"

    def plan(self, input: Value) -> pooling.Pooling:
        if not 3 <= input.ndim <= 5:
            raise ValueError(f"it needs a batch, channels and 1 to 3 spatial axes, got shape {input.shape}")
        arguments = (input.shape, input.strides, input.dtype, "channels_first", self.kind, self.window)
        return pooling.plan_pooling(input.ndim - 2, *arguments)

    def bind(self, out: np.ndarray, *inputs: Any) -> list[Call]:
        plan = self.plan(inputs[0])
        input, out = plan.frame.view(inputs[0]), plan.frame.view(out)
        if is_native(input, plan.dtype):
            return [plan.bind(input, out, None).as_work()]
        return [lambda: plan.run(input, out, None)]


def pool(input: Value, *, kind: str, window: tuple[Any, ...]) -> Value:
    step = Pool(input, kind, window)
    plan = step.plan(input)
    return step.emit(plan.shape, plan.result_dtype, memory_order(input))


def reduce(name: str, value: Value, axes: Sequence[int], keep: bool = True) -> Value:
    """Reduce by one of `REDUCTIONS`."""
    axes = tuple(sorted(checked_axes(axes, value.ndim)))
    kind = {"mean": "average", "max": "max"}.get(name)
    if name == "mean" and value.dtype == FLOAT64 and math.prod(value.shape[axis] for axis in axes) > _MOST_POOLED_TERMS:
        kind = None
    if kind and is_float(value.dtype) and value.size and axes and axes[0] >= 2 and value.ndim <= 5:
        sizes = tuple(1 if axis in axes else None for axis in range(2, value.ndim))
        result = pool(value, kind=kind, window=(sizes,))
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


def _power(value: Value, exponent: float) -> Value:
    return apply(np.power, value, number(exponent, value))


def moments(input: Value, axes: Sequence[int], epsilon: float) -> tuple[Value, Value, Value]:
    """The input less its mean, that mean, and one over the standard deviation."""
    mean = reduce("mean", input, axes)
    centred = subtract(input, mean)
    variance = elementwise.add(reduce("mean", multiply(centred, centred), axes), number(epsilon, input))
    return centred, mean, _power(variance, -0.5)


def instance_norm(input: Value, weight: np.ndarray, bias: np.ndarray, *, epsilon: float) -> Value:
    weight, bias = (number(vector, input) for vector in _per_channel(input, weight, bias))
    centred, _, factor = moments(input, range(2, input.ndim), epsilon)
    return Map(centred, multiply(factor, weight), bias).result()


def group_norm(input: Value, weight: np.ndarray, bias: np.ndarray, *, groups: int, epsilon: float) -> Value:
    weight, bias = (number(vector, input) for vector in _per_channel(input, weight, bias))
    if groups < 1 or input.shape[1] % groups:
        raise ValueError(f"{input.shape[1]} channels cannot be split into {groups} groups")
    grouped = reshape(input, (input.shape[0], groups, input.shape[1] // groups, *input.shape[2:]))
    centred, _, factor = moments(grouped, range(2, grouped.ndim), epsilon)
    return Map(reshape(multiply(centred, factor), input.shape), weight, bias).result()


def local_response_norm(input: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    """Divide by ``(bias + alpha * mean of squares) ** beta``, over `size` neighbouring channels."""
    checked_axis(1, input.ndim)
    order = channels_last(input.ndim)
    pixels = transpose(input, order)
    squares = reshape(multiply(pixels, pixels), (1, 1, -1, input.shape[1]))
    window = ((1, size), 1, (0, ((size - 1) // 2, size // 2)), 1, False, True, None)
    means = reshape(pool(squares, kind="average", window=window), pixels.shape)
    factors = _power(Map(means, number(alpha, input), number(bias, input)).result(), -beta)
    return multiply(input, transpose(factors, np.argsort(order).tolist()))


def softmax(input: Value, *, axis: int, logarithm: bool = False) -> Value:
    check_float(input.dtype)
    largest = reduce("max", input, [axis])
    shifted = subtract(input, largest)
    if not logarithm:
        exponentials = apply(np.exp, shifted)
        return apply(np.divide, exponentials, reduce("sum", exponentials, [axis]))
    step = Function(functools.partial(_other_exponentials, axis=axis), shifted, largest, operation="exp")
    others = step.emit(shifted.shape, shifted.dtype, memory_order(shifted))
    return subtract(shifted, apply(np.log1p, reduce("sum", others, [axis])))


def _other_exponentials(shifted: np.ndarray, largest: np.ndarray, axis: int, out: np.ndarray) -> None:
    """Leave out one maximum along `axis`: its exponential of 1 would swallow the small ones in their sum."""
    np.exp(shifted, out=out)
    is_maximum = shifted == 0
    if np.count_nonzero(is_maximum) == np.count_nonzero(np.isfinite(largest)):
        np.copyto(out, 0, where=is_maximum)
    elif out.size:
        first = is_maximum.argmax(axis, keepdims=True)
        np.put_along_axis(out, first, np.take_along_axis(out, first, axis) - np.isfinite(largest), axis)
