"""Norms whose weights change between calls, and the gradients of norms.

A batch, group or instance norm is two sweeps forward and two backward. They take in the activation and the max pool
that follow it, and the scale for each sample's channels that squeeze-excite leaves in the gradient.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from fastconv._core.activation import IDENTITY, Activation
from fastconv._core.arrays import FLOAT64
from fastconv._core.geometry import Shape
from fastconv._ops.operations import Coefficient, SweepKind, SweepSum
from fastconv._pool.pooling import PoolSpec
from fastconv.graph.elementwise import Map, check_float, common_dtype
from fastconv.graph.gates import sole_opcode
from fastconv.graph.movement import reshape
from fastconv.graph.statistics import reduce
from fastconv.graph.sweeps import Cut, Sweep, dense, row_of, step_of
from fastconv.graph.tensors import Function, Tensor, Value, channels_last
from fastconv.graph.weighted import PoolGradient, tiling_window


def _checked(input: Value, *vectors: Value | None) -> list[Any]:
    """The input with its channels last, and the vectors, all dense."""
    given = [vector for vector in vectors if vector is not None]
    check_float(common_dtype(input, *given))
    if input.ndim < 2 or not input.size or any(vector.shape != input.shape[1:2] for vector in given):
        shapes = ", ".join(str(vector.shape) for vector in given)
        raise ValueError(f"a norm with parameters of shapes ({shapes}) cannot take an input of shape {input.shape}")
    return [dense(input, channels_last(input.ndim)), *(None if each is None else dense(each) for each in vectors)]


def measured(input: Value, weight: Value | None, bias: Value | None, groups: int | None, epsilon: float) -> Value:
    """Normalise each sample's groups of channels, or without `groups` each channel over the batch."""
    input, weight, bias = _checked(input, weight, bias)
    batch, channels = input.shape[:2]
    if groups is not None and (groups < 1 or channels % groups):
        raise ValueError(f"{channels} channels cannot be split into {groups} groups")
    cut = Cut.of(input.size, 1 if groups is None else batch, channels)
    step = Sweep(SweepKind.MOMENTS, cut, values=input, weight=weight, bias=bias)
    step.groups, step.pixels, step.epsilon = groups or channels, cut.numbers // channels, epsilon
    return Sweep(SweepKind.NORM, cut, values=input, coefficients=step.result()).result()


def _write_coefficients(*vectors: np.ndarray, epsilon: float, out: np.ndarray) -> None:
    weight, bias, mean, variance = vectors
    rows, inverse = out.reshape(Coefficient.COEFFICIENTS, -1), (variance.astype(FLOAT64) + epsilon) ** -0.5
    rows[Coefficient.CENTER], rows[Coefficient.INVERSE], rows[Coefficient.ROUNDING] = mean, inverse, 0
    rows[Coefficient.SCALE], rows[Coefficient.SHIFT] = inverse * weight, bias


def given(
    input: Value, weight: Value | None, bias: Value | None, mean: Value, variance: Value, epsilon: float
) -> Value:
    """Normalise each channel by statistics that are known."""
    input, weight, bias, mean, variance = _checked(input, weight, bias, mean, variance)
    affine = [np.array(neutral, input.dtype) if each is None else each for each, neutral in ((weight, 1), (bias, 0))]
    write = functools.partial(_write_coefficients, epsilon=epsilon)
    step = Function(write, *affine, mean, variance, operation="coefficients")
    coefficients = dense(step.emit([Coefficient.COEFFICIENTS * mean.size], input.dtype))
    return Sweep(SweepKind.NORM, Cut.of(input.size, 1, mean.size), values=input, coefficients=coefficients).result()


def coefficient(output: Value, row: int) -> Value:
    """Of the norm whose output this is, in shape (sets, channels)."""
    step = step_of(output)
    return row_of(step["coefficients"], row, step.cut.channels, Coefficient.COEFFICIENTS)


def moments(output: Value) -> Value:
    """The means and the variances that a batch norm has found, as two rows."""
    rows = row_of(step_of(output)["coefficients"], 0, 2 * output.shape[1], Coefficient.COEFFICIENTS // 2)
    return reshape(rows, (2, output.shape[1]))


def is_output(value: Value | None) -> bool:
    return isinstance(step := step_of(value), Sweep) and step.kind == SweepKind.NORM


def _before_activation(value: Value) -> tuple[Value, Activation]:
    step = step_of(value)
    if isinstance(step, Map) and step.inputs[1] is None and step.inputs[2] is None:
        return step.inputs[0], step.activation  # type: ignore[return-value]
    return value, IDENTITY


def pooled(value: Value, spec: PoolSpec, shape: Shape) -> Value | None:
    """A max pool of a norm's output, if the sweep for the statistics can pool too. Only the winners are normalised."""
    output, activation = _before_activation(value)
    if not (is_output(output) and activation.is_clamp and activation.slope >= 0 and output.shape == value.shape):
        return None
    norm, window = step_of(output), tiling_window(spec, value.shape)
    measuring = step_of(norm["coefficients"])
    if not (window and isinstance(measuring, Sweep) and not measuring.window and norm["values"] is measuring["values"]):
        return None
    chosen = measuring.add_output("chosen", Tensor.dense(shape, value.dtype, channels_last(value.ndim)))
    measuring.window = window
    cut = Cut.of(chosen.size, norm.cut.sets, norm.cut.channels)
    result = Sweep(SweepKind.NORM, cut, values=chosen, coefficients=norm["coefficients"]).result()
    return result if activation == IDENTITY else Map(result, activation=activation).result()


def _before_mask(gradient: Value, coefficients: Value) -> tuple[Value, Activation]:
    """If a gradient came through an activation of this norm's output: the one that came in, and that activation."""
    step = step_of(gradient)
    if sole_opcode(step) == "gradient":
        (incoming, values), activation = step.inputs, step.instructions[0].activation
        values, found = _before_activation(values) if activation.derivative_takes_output else (values, activation)
        if found == activation and is_output(values) and step_of(values)["coefficients"] is coefficients:
            return incoming, activation
    return gradient, IDENTITY


def _before_excitation(gradient: Value) -> tuple[Value, dict[str, Value | None]]:
    """Read a gradient as ``other * factors + terms``, with one of those for each channel of each sample."""
    shape, found = (*gradient.shape[:2], *[1] * (gradient.ndim - 2)), {}
    for role, place in (("terms", 2), ("factors", 1)):
        step = step_of(gradient)
        if isinstance(step, Map) and step.is_linear and step.inputs[3 - place] is None and shape != gradient.shape:
            value, vector = step_inputs = step.inputs[0], step.inputs[place]
            if [each is not None and each.shape for each in step_inputs] == [gradient.shape, shape]:
                gradient, found[role] = value, dense(vector)  # type: ignore[assignment, arg-type]
    return gradient, found  # type: ignore[return-value]


def gradients(gradient: Value, output: Value) -> tuple[Value, Value, Value]:
    """Those of the input, the weight and the bias of the norm that made `output`."""
    norm, window = step_of(output), ()
    input, coefficients, cut = norm["values"], norm["coefficients"], norm.cut
    measuring, unpooling, kept = step_of(coefficients), step_of(gradient), input
    groups = measuring.groups if isinstance(measuring, Sweep) else 0
    if groups and measuring.window and isinstance(unpooling, PoolGradient):
        is_own = unpooling.inputs[1] is not None and _before_activation(unpooling.inputs[1])[0] is output
        if is_own and tiling_window(unpooling.spec, input.shape) == measuring.window:
            gradient, window, kept = unpooling.inputs[0], measuring.window, measuring["chosen"]  # type: ignore[assignment]
    incoming, activation = _before_mask(gradient, coefficients)
    if window and not activation.is_clamp:
        incoming, activation = gradient, IDENTITY
    incoming, vectors = (incoming, {}) if window else _before_excitation(incoming)
    sets = input.shape[0] if vectors else cut.sets
    shared = {"other": dense(incoming, channels_last(input.ndim)), "coefficients": coefficients, **vectors}
    summing = Sweep(SweepKind.NORM_SUMS, Cut.of(kept.size, sets, cut.channels), activation, values=kept, **shared)
    summing.groups, summing.pixels, summing.shares_statistics = groups, cut.numbers // cut.channels, cut.sets == 1
    sums = summing.result()
    whole = Cut.of(input.size, sets, cut.channels, slab=math.prod((*window[:1], cut.channels, *input.shape[3:])))
    corrections, chosen = sums if groups else None, kept if window else None
    step = Sweep(SweepKind.NORM_GRADIENT, whole, activation, values=input, corrections=corrections, **shared)
    step.groups, step.shares_statistics, step.window = groups, cut.sets == 1, window
    if chosen is not None:
        step.add("chosen", chosen)
    return step.result(), *_vector_gradients(sums, cut.channels, [cut.channels])


def _vector_gradients(sums: Value, channels: int, shape: Sequence[int]) -> tuple[Value, Value]:
    rows = (row_of(sums, row, channels) for row in (SweepSum.MOMENT, SweepSum.TOTAL))
    weight, bias = (reshape(reduce("sum", row, [0]) if row.shape[0] > 1 else row, shape) for row in rows)
    return weight, bias


def cancels_bias(gradient: Value) -> bool:
    """Whether this is the input gradient of a norm that takes away each channel's mean, so that its sums are zero."""
    step = step_of(gradient)
    return isinstance(step, Sweep) and step.kind == SweepKind.NORM_GRADIENT and step.groups == step.cut.channels


def layer_norm_gradients(
    gradient: Value, input: Value, weight: Value | None, rank: int, epsilon: float
) -> tuple[Value, Value, Value]:
    """Those of the input, the weight and the bias, in one pass."""
    shape = input.shape[input.ndim - rank :]
    channels, weight = math.prod(shape), None if weight is None else dense(weight)
    cut = Cut.of(input.size, 1, channels, width=channels)
    values, other = (dense(each if each.ndim > 1 else reshape(each, (1, -1))) for each in (input, gradient))
    step = Sweep(SweepKind.ROW_NORM_GRADIENT, cut, values=values, other=other, weight=weight)
    step.epsilon = epsilon
    result = step.result()
    return result if input.ndim > 1 else reshape(result, shape), *_vector_gradients(step.sums(), channels, shape)
