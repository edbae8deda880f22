"""The operators that models are traced into. Each lowers to steps, and has a rule for its gradient.

Values are passed by position and have one dtype; attributes are passed by name and are hashable. Weights may be
constants, which are packed once, or tensors. Activations have shape (batch, channels, *spatial).
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import Activation
from fastconv._core.geometry import Shape
from fastconv._ops.resampling import SparseRows
from fastconv._pool.pooling import PoolSpec
from fastconv.graph import (
    convolutions,
    elementwise,
    gradients,
    movement,
    norms,
    products,
    statistics,
    tensors,
    weighted,
)
from fastconv.graph.elementwise import Map
from fastconv.graph.gradients import Gradients
from fastconv.graph.sweeps import Dropout, dense, step_of
from fastconv.graph.tensors import Function, Tensor, Value, channels_last, with_leading_ones

#: NumPy's functions whose results are truth values.
TESTS = frozenset(
    {np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal, np.isnan}
    | {np.logical_and, np.logical_or, np.logical_not}
)


class Operator:
    """Called on tensors and arrays it lowers to steps, and on a `Symbol` it records a node.

    Only its first output has a `gradient`, and none does if that is None.
    """

    def __init__(
        self, lower: Callable[..., Any], gradient: Callable[..., Gradients] | None, channels_last: bool = False
    ) -> None:
        self.lower, self.gradient, self.name, self.__doc__ = lower, gradient, lower.__name__, lower.__doc__
        #: It is fastest on a first input that has its channels last in memory.
        self.prefers_channels_last = channels_last

    def __call__(self, *values: Any, **attributes: Any) -> Any:
        for value in values:
            if hasattr(value, "_record"):
                return value._record(self, values, attributes)
        return self.lower(*values, **attributes)

    def __reduce__(self) -> str:
        return self.name

    def __repr__(self) -> str:
        return self.name


def _operator(gradient: Callable[..., Gradients] | None, channels_last: bool = False) -> Callable[..., Operator]:
    return lambda lower: Operator(lower, gradient, channels_last)


def _are_constant(*values: Value | None) -> bool:
    return not any(isinstance(value, Tensor) for value in values)


def _added(first: Any, second: Any) -> Value:
    """A product that was transposed for a sum, as a layer scale is, joins the sum's pass."""
    for view, other in ((first, second), (second, first)):
        step = step_of(view.parent) if isinstance(view, Tensor) and view.transposition else None
        if isinstance(step, Map) and step.is_linear and step.inputs[1] is not None and step.inputs[2] is None:
            factors: list[Any] = step.inputs[:2]
            factors = [movement.reshape(each, with_leading_ones(each.shape, view.ndim)) for each in factors]
            factors = [tensors.transpose(each, view.transposition) for each in factors]
            return elementwise.add(other, elementwise.multiply(*factors))
    return elementwise.add(first, second)


_ARITHMETIC = {np.add: _added, np.subtract: elementwise.subtract, np.multiply: elementwise.multiply}


@_operator(gradients.apply)
def apply(*values: Value, function: np.ufunc) -> Value:
    """One of NumPy's functions, element by element."""
    if function in _ARITHMETIC:
        return _ARITHMETIC[function](*values)
    return elementwise.apply(function, *values, dtype=np.dtype(bool) if function in TESTS else None)


@_operator(gradients.power)
def power(base: Value, *, exponent: float) -> Value:
    return elementwise.power(base, exponent)


@_operator(gradients.erf)
def erf(input: Value) -> Value:
    return elementwise.operate("erf", input)


@_operator(gradients.where)
def where(condition: Value, yes: Value, no: Value) -> Value:
    return elementwise.apply(elementwise.choose, condition, yes, no, dtype=elementwise.common_dtype(yes, no))


@_operator(gradients.activate)
def activate(input: Value, *, activation: Activation) -> Value:
    return elementwise.activate(input, activation=activation)


@_operator(gradients.leak)
def leak(input: Value, slopes: Value) -> Value:
    """Multiply the negative elements by `slopes`."""
    return elementwise.operate("leak", input, slopes)


@_operator(gradients.cast)
def cast(input: Value, *, dtype: np.dtype) -> Value:
    return elementwise.cast(input, dtype)


@_operator(None)
def detach(input: Value) -> Value:
    """The same value, through which no gradient goes back."""
    return input


@_operator(gradients.reshape)
def reshape(input: Value, *, shape: Shape) -> Value:
    return movement.reshape(input, shape)


@_operator(gradients.transpose)
def transpose(input: Value, *, order: Shape) -> Value:
    return tensors.transpose(input, order)


@_operator(gradients.broadcast)
def broadcast(input: Value, *, shape: Shape) -> Value:
    return tensors.broadcast(input, shape)


@_operator(gradients.concatenate)
def concatenate(*values: Value, axis: int) -> Value:
    return movement.concatenate(*values, axis=axis)


@_operator(gradients.cut)
def cut(input: Value, *, ranges: Sequence[range]) -> Value:
    """Keep a range of positions along each axis."""
    parts = {
        axis: slice(kept.start, None if kept.stop < 0 else kept.stop, kept.step) if kept else slice(0)
        for axis, (kept, length) in enumerate(zip(ranges, input.shape, strict=True))
        if kept != range(length)
    }
    return tensors.cut(input, parts) if parts else input


@_operator(gradients.pad)
def pad(input: Value, *, pairs: Sequence[tuple[int, int]], border: str, fill: float = 0) -> Value:
    return movement.pad(input, pairs, border, fill)


def _gather(array: np.ndarray, *indices: np.ndarray, axis: int, out: np.ndarray) -> None:
    index: Any = (*[slice(None)] * axis, *indices)
    out[...] = array[index]


@_operator(gradients.gather)
def gather(input: Value, *indices: Value, axis: int) -> Value:
    """Index the axes from `axis` on, each with an array of integers."""
    shape = (*input.shape[:axis], *tensors.broadcast_shape(indices), *input.shape[axis + len(indices) :])
    return Function(functools.partial(_gather, axis=axis), input, *indices, operation="gather").emit(shape, input.dtype)


class Resized(NamedTuple):
    """One axis of PyTorch's `interpolate`."""

    axis: int
    length: int
    step: float  #: between the new pixels, in old ones
    method: str  #: "nearest", or linear with aligned "centres" or "corners"

    def matrix(self, inputs: int, dtype: np.dtype) -> SparseRows:
        rows, step = np.arange(self.length), self.step
        if self.method == "nearest":
            # PyTorch finds the pixel in single precision.
            sources = (rows.astype(np.float32) * np.float32(step)).astype(np.intp)
            return SparseRows.picking(np.minimum(sources, inputs - 1), dtype)
        positions = rows * step if self.method == "corners" else np.maximum((rows + 0.5) * step - 0.5, 0)
        below = positions.astype(np.intp)
        weights = np.c_[1 - (positions - below), positions - below]
        return SparseRows.of_taps(np.minimum(np.c_[below, below + 1], inputs - 1), weights, dtype)


@_operator(gradients.resample, channels_last=True)
def resample(input: Value, *, axes: Sequence[Resized]) -> Value:
    return movement.resample(input, {each.axis: each.matrix(input.shape[each.axis], input.dtype) for each in axes})


@_operator(gradients.reduce)
def reduce(input: Value, *, name: str, axes: Shape) -> Value:
    """The "sum", "mean", "max" or "min" along some axes, which are kept."""
    return statistics.reduce(name, input, axes)


@_operator(gradients.softmax)
def softmax(input: Value, *, axis: int, logarithm: bool = False) -> Value:
    return statistics.softmax(input, axis=axis, logarithm=logarithm)


@_operator(gradients.matmul)
def matmul(left: Value, right: Value) -> Value:
    return products.matrix_product(left, right)


@_operator(gradients.linear)
def linear(input: Value, weight: Any, bias: Value | None = None) -> Value:
    """``input @ weight.T + bias``."""
    if not _are_constant(weight):
        return weighted.product(input, weight, bias, None)
    product = products.matrix_product(input, weight.T)
    return product if bias is None else elementwise.add(product, bias)


@_operator(gradients.convolution, channels_last=True)
def convolution(input: Value, weight: Any, bias: Any = None, *, spec: ConvSpec) -> Value:
    if _are_constant(weight, bias):
        return convolutions.convolution(input, weight, bias, spec)
    return weighted.product(input, weight, bias, spec)


@_operator(gradients.pool, channels_last=True)
def pool(input: Value, *, spec: PoolSpec) -> Value:
    result = statistics.pool(input, spec)
    fused = norms.pooled(input, spec, result.shape)
    return result if fused is None else fused


def _affine(input: Value, weight: Any, bias: Any) -> tuple[np.ndarray, np.ndarray]:
    ones = np.ones(input.shape[1:2], input.dtype)
    return ones if weight is None else weight, 0 * ones if bias is None else bias


@_operator(gradients.batch_norm, channels_last=True)
def batch_norm(input: Value, weight: Any, bias: Any, mean: Any, variance: Any, *, epsilon: float) -> Value:
    """With statistics that are given."""
    if _are_constant(weight, bias, mean, variance):
        return statistics.batch_norm(input, *_affine(input, weight, bias), mean, variance, epsilon=epsilon)
    return norms.given(input, weight, bias, mean, variance, epsilon)


@_operator(gradients.batch_norm_training, channels_last=True)
def batch_norm_training(input: Value, weight: Any, bias: Any, *, epsilon: float) -> tuple[Value, Value]:
    """With the batch's statistics. The second result has the means in one row, and the biased variances in another."""
    output = norms.measured(input, weight, bias, None, epsilon)
    return output, norms.moments(output)


@_operator(gradients.group_norm, channels_last=True)
def group_norm(input: Value, weight: Any, bias: Any, *, groups: int, epsilon: float) -> Value:
    if weight is not None and _are_constant(weight, bias):
        return statistics.group_norm(input, *_affine(input, weight, bias), groups=groups, epsilon=epsilon)
    return norms.measured(input, weight, bias, groups, epsilon)


@_operator(gradients.layer_norm)
def layer_norm(input: Value, weight: Any, bias: Any, *, rank: int, epsilon: float) -> Value:
    """Along the last `rank` axes."""
    shape = input.shape[input.ndim - rank :]
    if not 0 < rank <= input.ndim or any(each is not None and each.shape != shape for each in (weight, bias)):
        raise ValueError(f"a layer norm's weight and bias must have the last {rank} axes of shape {input.shape}")
    return statistics.normalize(input, range(input.ndim - rank, input.ndim), weight, bias, epsilon=epsilon)


def _drop_gradient(gradient: Value, output: Value, input: Value, seed: Value, **attributes: Any) -> Gradients:
    return dropout(gradient, seed, **attributes), None


@_operator(_drop_gradient, channels_last=True)
def dropout(input: Value, seed: Value, *, p: float, whole_channels: bool = False) -> Value:
    """Zero a share `p` of the elements, which a uint64 `seed` picks, and scale the others by ``1 / (1 - p)``."""
    elementwise.check_float(input.dtype)
    if whole_channels:
        ones = np.ones((*input.shape[:2], *[1] * (input.ndim - 2)), input.dtype)
        return elementwise.multiply(input, dropout(ones, seed, p=p))
    order = channels_last(input.ndim) if input.ndim > 1 else None
    return dense(Dropout(dense(input, order), seed, p).emit(input.shape, input.dtype, order), order)
