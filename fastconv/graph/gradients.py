"""The gradient of each operator, in terms of steps.

A rule takes the gradient of an operator's output, that output, and the operator's arguments. It returns a gradient for
each input, or None where that is zero. A gradient may be one that only broadcasts to its input's shape. Rules give them
all, because a step whose result nobody wants is never run.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from fastconv._conv.spec import ConvSpec
from fastconv._core.activation import Activation
from fastconv._core.arrays import working_dtype
from fastconv._core.borders import PADDING_MODES
from fastconv._core.geometry import Shape
from fastconv._core.shared import border_indices
from fastconv._ops.operations import Coefficient
from fastconv._ops.resampling import SparseRows
from fastconv._pool.pooling import PoolSpec
from fastconv.graph import elementwise, movement, norms, statistics, tensors, weighted
from fastconv.graph.elementwise import add, multiply, number, operate, scale, subtract
from fastconv.graph.products import matrix_product
from fastconv.graph.sweeps import activation_gradient, can_sweep, step_of, summed_to
from fastconv.graph.tensors import Function, Value

Gradients = Sequence[Value | None]


def _divide(first: Value, second: Value) -> Value:
    return elementwise.apply(np.divide, first, second)


def _plus(value: Value, term: float) -> Value:
    return add(value, number(term, value))


def _where(truths: Value, value: Value) -> Value:
    """The value where `truths` is not zero, and elsewhere zero, even in place of an infinity."""
    return operate("where", truths, value, number(0, value))


def _is_zero(value: Value) -> Value:
    return operate("equal", value, number(0, value))


def _sign(value: Value) -> Value:
    return subtract(operate("less", number(0, value), value), operate("less", value, number(0, value)))


def _share(gradient: Value, smaller: Value, larger: Value) -> Value:
    """What goes to the larger of two operands. They split it at a tie."""
    return multiply(gradient, add(operate("less", smaller, larger), scale(operate("equal", smaller, larger), 0.5)))


def _powers(gradient: Value, output: Value, base: Value, exponent: Value) -> Gradients:
    lowered = elementwise.apply(np.power, base, add(_plus(exponent, -1), _is_zero(exponent)))
    logarithm = operate("log", add(base, _is_zero(base)))
    return multiply(multiply(gradient, exponent), lowered), multiply(multiply(gradient, output), logarithm)


#: From the gradient `g` of the result `y`, and the operands.
UFUNCS: dict[np.ufunc, Callable[..., Gradients]] = {
    np.add: lambda g, y, a, b: (g, g),
    np.subtract: lambda g, y, a, b: (g, scale(g, -1)),
    np.multiply: lambda g, y, a, b: (summed_to(g, a.shape, b), summed_to(g, b.shape, a)),
    np.divide: lambda g, y, a, b: (_divide(g, b), scale(_divide(summed_to(g, b.shape, y), b), -1)),
    np.maximum: lambda g, y, a, b: (_share(g, b, a), _share(g, a, b)),
    np.minimum: lambda g, y, a, b: (_share(g, a, b), _share(g, b, a)),
    np.power: _powers,
    np.negative: lambda g, y, a: [scale(g, -1)],
    np.absolute: lambda g, y, a: [multiply(g, _sign(a))],
    np.sqrt: lambda g, y, a: [_divide(g, scale(y, 2))],
    np.exp: lambda g, y, a: [multiply(g, y)],
    np.expm1: lambda g, y, a: [multiply(g, operate("exp", a))],
    np.log: lambda g, y, a: [_divide(g, a)],
    np.log1p: lambda g, y, a: [_divide(g, _plus(a, 1))],
    np.sin: lambda g, y, a: [multiply(g, operate("cos", a))],
    np.cos: lambda g, y, a: [scale(multiply(g, operate("sin", a)), -1)],
    **dict.fromkeys((np.floor, np.ceil, np.rint, np.sign), lambda g, y, a: [None]),
}


def apply(gradient: Value, output: Value, *values: Value, function: np.ufunc) -> Gradients:
    if function not in UFUNCS:
        raise ValueError(f"the gradient of np.{function.__name__} is not known")
    found = zip(UFUNCS[function](gradient, output, *values), values, strict=True)
    return [None if each is None else summed_to(each, value.shape) for each, value in found]


def power(gradient: Value, output: Value, base: Value, *, exponent: float) -> Gradients:
    if exponent in (0, 1):
        return [gradient if exponent else None]
    return [scale(multiply(gradient, elementwise.power(base, exponent - 1)), exponent)]


def erf(gradient: Value, output: Value, input: Value) -> Gradients:
    return [scale(multiply(gradient, operate("exp", scale(multiply(input, input), -1))), 2 / math.sqrt(math.pi))]


def where(gradient: Value, output: Value, condition: Value, yes: Value, no: Value) -> Gradients:
    zero = number(0, gradient)
    parts = (
        elementwise.apply(elementwise.choose, condition, *pair, dtype=gradient.dtype)
        for pair in ((gradient, zero), (zero, gradient))
    )
    return None, *(summed_to(part, value.shape) for part, value in zip(parts, (yes, no), strict=True))


def activate(gradient: Value, output: Value, input: Value, *, activation: Activation) -> Gradients:
    if not can_sweep(activation):
        raise ValueError(f"the gradient of {activation} is not known")
    step = step_of(gradient)
    is_unpooled = isinstance(step, weighted.PoolGradient) and step.inputs[1] is output
    if is_unpooled and activation.is_clamp and activation.slope >= 0:
        # The winners alone get a gradient, so they alone are masked.
        masked = activation_gradient(step.inputs[0], step.pooled, activation)
        return [weighted.pool_gradient(masked, output, step.spec, step.pooled)]
    return [activation_gradient(gradient, output if activation.derivative_takes_output else input, activation)]


def leak(gradient: Value, output: Value, input: Value, slopes: Value) -> Gradients:
    zero = number(0, input)
    leaked = operate("where", operate("less", zero, input), gradient, multiply(gradient, slopes))
    return summed_to(leaked, input.shape), summed_to(gradient, slopes.shape, operate("minimum", input, zero))


def cast(gradient: Value, output: Value, input: Value, *, dtype: np.dtype) -> Gradients:
    return [elementwise.cast(gradient, working_dtype(input=input.dtype))]


def reshape(gradient: Value, output: Value, input: Value, *, shape: Shape) -> Gradients:
    return [movement.reshape(gradient, input.shape)]


def transpose(gradient: Value, output: Value, input: Value, *, order: Shape) -> Gradients:
    return [tensors.transpose(gradient, np.argsort(order).tolist())]


def broadcast(gradient: Value, output: Value, input: Value, *, shape: Shape) -> Gradients:
    return [summed_to(gradient, input.shape)]


def concatenate(gradient: Value, output: Value, *values: Value, axis: int) -> Gradients:
    axis %= output.ndim
    bounds = itertools.accumulate((value.shape[axis] for value in values), initial=0)
    return [tensors.cut(gradient, {axis: slice(*pair)}) for pair in itertools.pairwise(bounds)]


def _spread(gradient: Value, sources: np.ndarray, axis: int, length: int) -> Value:
    """Add each element along an axis to the place that it was taken from."""
    return movement.resample(gradient, {axis: SparseRows.picking(sources, gradient.dtype).transposed(length)})


def cut(gradient: Value, output: Value, input: Value, *, ranges: Sequence[range]) -> Gradients:
    if not output.size:
        return [None]
    pairs = []
    for axis, (kept, length) in enumerate(zip(ranges, input.shape, strict=True)):
        pairs.append((kept.start, length - kept.stop) if kept.step == 1 else (0, 0))
        if kept.step != 1:
            gradient = _spread(gradient, np.array(kept), axis, length)
    return [movement.pad(gradient, pairs, "zeros")]


def pad(
    gradient: Value, output: Value, input: Value, *, pairs: Sequence[tuple[int, int]], border: str, fill: float = 0
) -> Gradients:
    if border == "zeros":
        return [movement.pad(gradient, [(-before, -after) for before, after in pairs], "zeros")]
    for axis, ((before, after), length) in enumerate(zip(pairs, input.shape, strict=True)):
        if before or after:
            first, count = max(-before, 0), length + min(before, 0) + min(after, 0)
            sources = border_indices(-max(before, 0), count + max(after, 0), count, PADDING_MODES[border])
            gradient = _spread(gradient, first + np.asarray(sources), axis, length)
    return [gradient]


def _scatter(gradient: np.ndarray, *indices: np.ndarray, axis: int, out: np.ndarray) -> None:
    totals = np.zeros(out.shape)
    index: Any = (*[slice(None)] * axis, *indices)
    np.add.at(totals, index, gradient)
    out[...] = totals


def gather(gradient: Value, output: Value, input: Value, *indices: Value, axis: int) -> Gradients:
    step = Function(functools.partial(_scatter, axis=axis), gradient, *indices, operation="scatter")
    return step.emit(input.shape, gradient.dtype), *[None] * len(indices)


def resample(gradient: Value, output: Value, input: Value, *, axes: Sequence[Any]) -> Gradients:
    for resized in sorted(axes):
        length = input.shape[resized.axis]
        matrix = resized.matrix(length, input.dtype).transposed(length)
        gradient = movement.resample(gradient, {resized.axis: matrix})
    return [gradient]


def reduce(gradient: Value, output: Value, input: Value, *, name: str, axes: Shape) -> Gradients:
    if name in ("sum", "mean"):
        return [scale(gradient, output.size / max(input.size, 1) if name == "mean" else 1)]
    if name == "prod":
        raise ValueError("the gradient of a product along an axis is not known")
    winners = operate("equal", input, output)
    return [_where(winners, _divide(gradient, statistics.reduce("sum", winners, axes)))]


def softmax(gradient: Value, output: Value, input: Value, *, axis: int, logarithm: bool = False) -> Gradients:
    if logarithm:
        return [subtract(gradient, multiply(operate("exp", output), statistics.reduce("sum", gradient, [axis])))]
    return [multiply(subtract(gradient, statistics.reduce("sum", multiply(gradient, output), [axis])), output)]


def _flipped(matrices: Value) -> Value:
    return tensors.transpose(matrices, [*range(matrices.ndim - 2), matrices.ndim - 1, matrices.ndim - 2])


def matmul(gradient: Value, output: Value, left: Value, right: Value) -> Gradients:
    rows = left if left.ndim > 1 else movement.reshape(left, (1, -1))
    columns = right if right.ndim > 1 else movement.reshape(right, (-1, 1))
    stack = np.broadcast_shapes(rows.shape[:-2], columns.shape[:-2])
    gradient = movement.reshape(gradient, (*stack, rows.shape[-2], columns.shape[-1]))
    for_left = summed_to(matrix_product(gradient, _flipped(columns)), rows.shape)
    if columns.ndim == 2:  # one product, and no stack of them to add up
        rows, gradient = (movement.reshape(each, (-1, each.shape[-1])) for each in (rows, gradient))
    for_right = summed_to(matrix_product(_flipped(rows), gradient), columns.shape)
    return movement.reshape(for_left, left.shape), movement.reshape(for_right, right.shape)


def _channel_sums(gradient: Value) -> Value:
    channels, step = gradient.shape[1], step_of(gradient)
    if norms.cancels_bias(gradient):
        return np.zeros(channels, gradient.dtype)
    if isinstance(step, weighted.PoolGradient) and step.spec.kind == "max":
        return _channel_sums(step.inputs[0])  # type: ignore[arg-type]
    return movement.reshape(summed_to(gradient, (channels, *[1] * (gradient.ndim - 2))), [channels])


def convolution(
    gradient: Value, output: Value, input: Value, weight: Value, bias: Value | None = None, *, spec: ConvSpec
) -> Gradients:
    gradient = weighted.readable(gradient, spec)
    for_bias = None if bias is None else _channel_sums(gradient)
    return *weighted.product_gradients(gradient, output, input, weight, spec), for_bias


def linear(gradient: Value, output: Value, input: Value, weight: Value, bias: Value | None = None) -> Gradients:
    gradient, for_bias = weighted.readable(gradient, None), None
    if bias is not None:
        for_bias = _channel_sums(gradient) if gradient.ndim == 2 else summed_to(gradient, bias.shape)
    return *weighted.product_gradients(gradient, output, input, weight, None), for_bias


def pool(gradient: Value, output: Value, input: Value, *, spec: PoolSpec) -> Gradients:
    if spec.kind == "average" and spec.adaptive and math.prod(output.shape[2:]) == 1:
        return [scale(gradient, output.size / input.size)]
    return [weighted.pool_gradient(gradient, input, spec, output)]


def batch_norm(gradient: Value, output: Value, input: Value, *vectors: Any, epsilon: float) -> Gradients:
    output = output if norms.is_output(output) else norms.given(input, *vectors, epsilon)  # type: ignore[call-arg]
    for_input, for_weight, for_bias = norms.gradients(gradient, output)
    factors, inverses = (norms.coefficient(output, row) for row in (Coefficient.SCALE, Coefficient.INVERSE))
    for_mean = scale(multiply(for_bias, factors), -1)
    for_variance = scale(multiply(multiply(for_weight, factors), inverses), -0.5)
    return for_input, for_weight, for_bias, *(movement.reshape(each, [-1]) for each in (for_mean, for_variance))


def batch_norm_training(gradient: Value, output: Value, *inputs: Value | None, epsilon: float) -> Gradients:
    return norms.gradients(gradient, output)


def group_norm(
    gradient: Value, output: Value, input: Value, weight: Any, bias: Any, *, groups: int, epsilon: float
) -> Gradients:
    output = output if norms.is_output(output) else norms.measured(input, weight, bias, groups, epsilon)
    return norms.gradients(gradient, output)


def layer_norm(
    gradient: Value, output: Value, input: Value, weight: Any, bias: Any, *, rank: int, epsilon: float
) -> Gradients:
    return norms.layer_norm_gradients(gradient, input, weight, rank, epsilon)
